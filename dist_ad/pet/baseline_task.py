"""Training a PET baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_ad.config.pet import BaselineJob
from dist_ad.data.order import Draw
from dist_ad.pet.augment import augment
from dist_ad.pet.vqgan_task import coronal
from dist_ad.train.baseline_task import BaselineTask
from dist_ad.train.task import Batch


class Task(BaselineTask):
    def __init__(self, job: BaselineJob, total_steps: int) -> None:
        super().__init__(job.method, job.baseline, job.field_of_view.shape, len(job.modalities), total_steps)
        self.job = job

    def images(self, batch: Batch, draws: Sequence[Draw]) -> Tensor:
        def seen(volume: Tensor, modality: str, draw: Draw) -> Tensor:
            options = self.job.augmentation, self.job.field_of_view.known_spacing_mm
            return augment(volume, modality, draw.seed, *options) if self.training else volume.float()

        samples = [[seen(batch[name][n], name, draw) for name in self.job.modalities] for n, draw in enumerate(draws)]
        return torch.stack([torch.stack(channels) for channels in samples])

    def picture(self, image: Tensor) -> Tensor:
        return coronal(image)
