"""How much each place takes up across the training scans.

Bowel, heart and urinary tract light up in the same places in many patients, and lesions do not. The Performer must
guess which of them are lit in one scan; the atlas knows where a wrong guess means little.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed import stop
from dist_ad.files import digest
from dist_ad.networks.weights import save_weights
from dist_ad.pet.scan import BODY_SUV
from dist_ad.pet.settings import Intensity
from dist_ad.pet.space.volumes import VIEWS
from dist_ad.stage import WEIGHTS, StageContext

MOST_SCANS = 128
#: Lesions may lie on one voxel in up to one training scan of twenty.
UPPER_QUANTILE = 0.95
#: Added to each voxel's spread: so much SUV, and this fraction of its median.
LEAST_SPREAD_SUV, LEAST_SPREAD_FRACTION = 0.1, 0.1


def excess(suv: Tensor, median: Tensor, spread: Tensor, scale: Tensor | float = 1) -> Tensor:
    return ((suv - scale * median) / (LEAST_SPREAD_SUV + scale * (spread + LEAST_SPREAD_FRACTION * median))).relu()


class Atlas(nn.Module):
    median: Tensor
    spread: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        for name in ("median", "spread"):
            self.register_buffer(name, torch.zeros(*shape, dtype=torch.float16))

    def learn(self, volumes: Sequence[np.ndarray]) -> None:
        """From SUV that has been clipped at the ceiling."""
        for plane in range(len(self.median)):
            ranked = np.sort(np.stack([volume[plane] for volume in volumes], -1).astype(np.float32))
            median, upper = (ranked[..., round(q * (len(volumes) - 1))] for q in (0.5, UPPER_QUANTILE))
            self.median[plane], self.spread[plane] = torch.from_numpy(median), torch.from_numpy(upper - median)

    def forward(self, suv: Tensor) -> Tensor:
        """The excess over the median in units of the spread, once the atlas is scaled to this scan's overall uptake."""
        median, spread = self.median.float(), self.spread.float()
        ratios = (suv / median).where((median > 2 * BODY_SUV) & (suv > BODY_SUV), torch.nan)
        scale = ratios.flatten()[::7].nanmedian().nan_to_num(1).clamp(0.5, 2)
        return excess(suv, median, spread, scale)


def learn_atlas(context: StageContext, shape: Sequence[int], intensity: Intensity) -> None:
    views, atlas = VolumeStore(context.inputs["resample/train"], VIEWS), Atlas(shape)
    chosen = sorted(views.names(), key=digest)[:MOST_SCANS]
    atlas.learn([views.read(name, "pet").clip(max=intensity.suv_ceiling) for name in stop.between(chosen)])
    save_weights(context.out / WEIGHTS, atlas.state_dict())
