"""Training the segmentation network on negatives that are made from normal scans."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.oct.synthesis.perturb import perturb
from dist_ad.oct.synthesis.scanners import degrade, reframe
from dist_ad.train.task import LOSS, PICTURE, Batch, Task
from .networks import FrozenResNet, Segmenter
from .settings import Segmentation

#: The frame's mask ends just below the epithelium.
EPITHELIUM_DEPTH = 0.95


class SegmenterTask(Task):
    network: Segmenter

    def __init__(self, settings: Segmentation, backbone_name: str, backbone: FrozenResNet) -> None:
        super().__init__()
        self.settings = settings
        self.network = Segmenter(backbone_name, settings.network)
        # In a tuple, so that the frozen network stays out of the optimiser and the checkpoints.
        self._backbone = (backbone,)

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        seeds, spare = [draw.seed for draw in draws], self.settings.normal_share * self.training
        with torch.autocast(batch["image"].device.type, enabled=False):
            normal, inside = reframe(batch["image"].float(), batch["inside"], seeds, self.settings.window)
            negative = perturb(normal, inside, seeds, EPITHELIUM_DEPTH, deposits=True, spare=spare)
            frames = degrade(negative.image, negative.retina, seeds)
        truth = torch.cat([negative.fluid, torch.maximum(negative.fluid, negative.altered)], 1)
        logits = self.network(self._backbone[0](frames))
        # Small lesions weigh more, or the large ones would be all that is learned.
        weights = 1 + 3 * truth * (300 / (truth.sum((2, 3), keepdim=True) + 100)).clamp(max=2)
        losses = 5 * (weights * F.binary_cross_entropy_with_logits(logits, truth, reduction="none")).mean((2, 3))
        measures = {"loss/fluid": losses[:, 0], "loss/abnormal": losses[:, 1], LOSS: losses.sum(1)}
        if not self.training:
            shown = normal[0, 0], frames[0, 0], truth[0].mean(0), logits[0].sigmoid().mean(0)
            measures[f"{PICTURE}normal_negative_truth_found"] = torch.cat(shown, 1)
        return measures
