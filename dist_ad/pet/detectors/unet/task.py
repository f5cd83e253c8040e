"""Training the U-Net."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.ops.peaks import nearby_peak
from dist_ad.pet.space.atlas import excess
from dist_ad.pet.space.volumes import watched
from dist_ad.train.task import LOSS, Batch, Task
from . import TrainUnet
from .features import AROUND_MM, features, in_voxels
from .network import Unet
from .predictor import healed

#: Lesions fill few voxels, so means over all of them are small beside the Dice loss.
WEIGHTS = {"outline": 30, "dice": 1, "beneath": 10}
#: Keeps the Dice loss of a crop without lesions finite and mild.
SMOOTHING_VOXELS = 10
#: After this fraction of the steps, suspects count for little. Their excess is in units of the atlas's spread.
SPARING_FROM, SUSPECT_EXCESS, SUSPECT_WEIGHT = 0.25, 6, 0.1
VOXELS = (1, 2, 3)


class UnetTask(Task):
    network: Unet

    def __init__(self, stage: TrainUnet, spacing_mm: Sequence[float], total_steps: int) -> None:
        super().__init__()
        self.network, self.spacing_mm = Unet(stage.network), spacing_mm
        self.first_sparing_step, self.spares = SPARING_FROM * total_steps if stage.lesions else math.inf, False

    def start_step(self, step: int) -> None:
        self.spares = step >= self.first_sparing_step

    def _suspects(self, batch: Batch, logits: Tensor) -> Tensor:
        """Where the network and the atlas agree that a scan has a lesion of its own. Either alone spares too much."""
        usual, high = batch["guide"][..., :2].expm1().unbind(-1)
        is_high = excess(batch["beneath"], usual, high - usual) > SUSPECT_EXCESS
        found = is_high & (logits > 0) & ~batch["around"]
        return nearby_peak(found.float(), in_voxels(AROUND_MM, self.spacing_mm)) * (1 - batch["outline"])

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        suv, truth, weight = batch["pet"], batch["outline"], batch["weight"]
        logits, beneath = self.network(features(suv, batch["ct"], batch["has_ct"], batch["guide"], self.spacing_mm))
        if not self.training:
            return watched(suv, healed(suv, logits, beneath, self.spacing_mm), logits > 0, truth > 0)
        if self.spares:
            weight = weight * (1 - (1 - SUSPECT_WEIGHT) * self._suspects(batch, logits))
        probability = logits.sigmoid()
        shared, total = ((x * weight).sum(VOXELS) for x in (probability * truth, probability + truth))
        losses = {
            "outline": F.binary_cross_entropy_with_logits(logits, truth, weight, reduction="none").mean(VOXELS),
            "dice": 1 - (2 * shared + SMOOTHING_VOXELS) / (total + SMOOTHING_VOXELS),
            "beneath": ((beneath - batch["beneath"].log1p()).abs() * batch["around"]).mean(VOXELS),
        }
        loss = torch.stack([WEIGHTS[name] * value for name, value in losses.items()]).sum(0)
        return {f"loss/{name}": value for name, value in losses.items()} | {LOSS: loss}
