"""A small 3D U-Net. Its convolutions start at half resolution, and only its last layers see single voxels."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.networks.runtime import Block, lowered
from .features import INPUTS
from .settings import UnetNetwork

HEAD_WIDTH = 16
#: Few voxels are lesion, and most tissue has an SUV near 0.7. The first steps need not find that out.
FIRST_OUTPUTS = (-5, 0.5)


class Residual(Block):
    """Without normalisation, whose statistics would differ between a crop and a whole scan."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv3d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convolution(F.silu(x))


class Unet(nn.Module):
    def __init__(self, settings: UnetNetwork) -> None:
        super().__init__()
        self.stride = settings.stride
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (narrow, wide) in enumerate(pairwise([INPUTS, *settings.widths])):
            residuals = (Residual(wide) for _ in range(settings.residual_blocks if level else 1))
            self.down.append(nn.Sequential(nn.Conv3d(narrow, wide, 2, stride=2), *residuals))
            self.up.append(nn.Linear(wide, 8 * (narrow if level else HEAD_WIDTH)))
            self.merge.append(Residual(narrow) if level else nn.Identity())
        self.voxel, self.head = nn.Linear(INPUTS, HEAD_WIDTH), nn.Linear(HEAD_WIDTH, 2)
        self.head.bias.data = torch.tensor(FIRST_OUTPUTS)

    def _enlarged(self, level: int, x: Tensor) -> Tensor:
        blocks = self.up[level](F.silu(x).movedim(1, -1)).unflatten(-1, (2, 2, 2, -1))
        return blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2).movedim(-1, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, x, y, z, INPUTS): each voxel's log odds of a lesion, and log(1 + SUV) beneath one."""
        sides = features.shape[1:4]
        padding = [end for side in reversed(sides) for end in (0, -side % self.stride)]
        features = F.pad(lowered(features), [0, 0, *padding])
        levels = [features.movedim(-1, 1)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for level in reversed(range(1, len(self.down))):
            x = self.merge[level](levels.pop() + self._enlarged(level, x))
        outputs = self.head(F.relu(self._enlarged(0, x).movedim(1, -1) + self.voxel(features))).float()
        logits, beneath = outputs[:, *map(slice, sides)].movedim(-1, 0).contiguous()
        return logits, beneath
