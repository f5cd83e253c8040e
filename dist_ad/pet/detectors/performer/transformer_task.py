"""Training the Performer on token sequences."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.data.tar_shards import TarShards
from dist_ad.train.task import LOSS, Batch, Task
from . import TrainPerformer
from .transformer import Performer


class Sequences:
    def __init__(self, *folders: Path) -> None:
        """The folders hold different grids of the same sequences, in the same order."""
        self._shards = [TarShards(folder) for folder in folders]

    def __len__(self) -> int:
        return len(self._shards[0])

    def draw(self, draw: Draw) -> Batch:
        grids = (item for shards in self._shards for item in shards[draw.index].items())
        return {name: torch.from_numpy(grid).long().flatten() for name, grid in grids}


class PerformerTask(Task):
    network: Performer

    def __init__(self, stage: TrainPerformer) -> None:
        super().__init__()
        self.stage = stage
        self.network = Performer(stage.network, stage.grid, *stage.codes)

    def start_step(self, step: int) -> None:
        every = self.network.settings.redraw_every_steps
        if every and step and step % every == 0:
            self.network.redraw_features(self.stage.start.seed, step)

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        tokens = batch["pet"]
        logits = self.network(tokens, batch.get("ct"))
        surprise = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none").view_as(tokens)
        marked = (-surprise.detach()).exp() < self.stage.mark_below
        measures = {"tokens/marked_fraction": marked.float().mean(1)}
        if "suspect" in batch:
            # They stay in the input, so the model also learns that normal tissue follows a lesion.
            surprise = surprise * (1 - batch["suspect"])
            measures["tokens/suspect_fraction"] = batch["suspect"].float().mean(1)
        return {LOSS: surprise.mean(1)} | measures
