"""Training the Performer on token sequences."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.data.tar_shards import TarShards
from dist_ad.data.volume_store import VolumeStore
from dist_ad.networks.weights import load_weights
from dist_ad.pet.space.intensity import to_suv
from dist_ad.pet.space.volumes import VIEWS, Masks, watched
from dist_ad.stage import StageContext
from dist_ad.train.task import LOSS, Batch, Task
from . import TrainPerformer
from .transformer import Performer
from .vqgan import Vqgan3d

WATCHING_PASSES = 2
#: TensorBoard's Dice is that of the voxels from which healing takes more than this.
WATCHED_EXCESS_SUV = 2


class Sequences:
    def __init__(self, *folders: Path) -> None:
        """The folders hold different grids of the same sequences, in the same order."""
        self._shards = [TarShards(folder) for folder in folders]

    def __len__(self) -> int:
        return len(self._shards[0])

    def draw(self, draw: Draw) -> Batch:
        grids = (item for shards in self._shards for item in shards[draw.index].items())
        return {name: torch.from_numpy(grid).long().flatten() for name, grid in grids}


class SequencesWithMasks(Sequences):
    """Those of the validation scans, with lesions first."""

    def __init__(self, stage: TrainPerformer, context: StageContext) -> None:
        super().__init__(context.inputs["tokenise/val"])
        names = VolumeStore(context.inputs["resample/val"], VIEWS).names()
        self.masks = Masks(context, names, [side * stage.vqgan.stride for side in stage.grid])

    def draw(self, draw: Draw) -> Batch:
        index = self.masks.with_lesions_first[draw.index]
        return super().draw(Draw(index, draw.seed)) | {"outline": self.masks[index]}


class PerformerTask(Task):
    network: Performer

    def __init__(self, stage: TrainPerformer, vqgan_weights: Path | None = None) -> None:
        super().__init__()
        self.stage, self.vqgan_weights = stage, vqgan_weights
        self.network = Performer(stage.network, stage.grid, *stage.codes)

    def _watch_healing(self, batch: Batch, marked: Tensor, logits: Tensor, weights: Path) -> dict[str, Tensor]:
        """A quick form of it: every marked token becomes its likeliest value at once, a few times over."""
        tokens = batch["pet"]
        for _ in range(WATCHING_PASSES):
            logits = self.network(logits.argmax(-1).where(marked, tokens), batch.get("ct"))
        # Built here, so that it stays out of the optimiser and the checkpoints.
        load_weights(vqgan := Vqgan3d(self.stage.vqgan), weights)
        both = torch.cat([tokens, logits.argmax(-1).where(marked, tokens)]).unflatten(1, self.stage.grid)
        suv, healed = to_suv(vqgan.to(tokens.device).decode(both), self.stage.intensity)
        return watched(suv, healed, suv - healed > WATCHED_EXCESS_SUV, batch["outline"] > 0)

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
        if "outline" in batch and self.vqgan_weights:
            measures |= self._watch_healing(batch, marked, logits, self.vqgan_weights)
        return {LOSS: surprise.mean(1)} | measures
