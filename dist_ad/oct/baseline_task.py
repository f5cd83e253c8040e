"""Training a baseline on normal B-scans."""

from collections.abc import Sequence

from torch import Tensor

from dist_ad.config.oct import BaselineJob
from dist_ad.data.order import Draw
from dist_ad.train.baseline_task import BaselineTask
from dist_ad.train.task import Batch


class Task(BaselineTask):
    def __init__(self, job: BaselineJob, total_steps: int) -> None:
        super().__init__(job.method, job.baseline, (job.side, job.side), 1, total_steps)

    def images(self, batch: Batch, draws: Sequence[Draw]) -> Tensor:
        return batch["image"] / 255
