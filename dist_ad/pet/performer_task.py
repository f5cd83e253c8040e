"""Training the Performer on token sequences."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from dist_ad.config.pet import PetJob
from dist_ad.data.order import Draw
from dist_ad.models.performer import Performer
from dist_ad.pet.detector import build_performer
from dist_ad.train.task import LOSS, Batch, Task


class PerformerTask(Task):
    network: Performer

    def __init__(self, job: PetJob) -> None:
        super().__init__()
        self.job = job
        self.network = build_performer(job.detector)

    def start_step(self, step: int) -> None:
        every = self.network.settings.redraw_every_steps
        if every and step and step % every == 0:
            self.network.redraw_features(self.job.seed, step)

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        tokens = batch["pet"]
        logits = self.network(tokens, batch.get("ct"))
        surprise = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens)
        marked = (-surprise.detach()).exp() < self.job.sampling.mark_below
        measures = {"tokens/marked_share": marked.float().mean(1)}
        if "suspect" in batch:
            # They stay in the input, so the model also learns that normal tissue follows a lesion.
            surprise = surprise * (1 - batch["suspect"])
            measures["tokens/suspect_share"] = batch["suspect"].float().mean(1)
        return {LOSS: surprise.mean(1)} | measures
