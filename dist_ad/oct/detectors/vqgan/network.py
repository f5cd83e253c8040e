"""The 2D VQ-GAN of Esser et al. (2021), with a codebook that is learned by gradient."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.networks.quantiser import nearest_code
from dist_ad.networks.runtime import Block
from .settings import Vqgan2dNetwork


def _norm(width: int, groups: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(groups, width), width, eps=1e-6)


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


class Activate(Block):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = _norm(width, groups)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(x)).to(x.dtype)


class Residual(Block):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        first = _norm(inputs, groups), nn.SiLU(), _conv(inputs, outputs)
        self.path = nn.Sequential(*first, _norm(outputs, groups), nn.SiLU(), _conv(outputs, outputs))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.path(x)


class Attention(Block):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm, self.project, self.out = _norm(width, groups), nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(self.norm(x).flatten(2).mT)[:, None].chunk(3, -1)
        return x + self.out(F.scaled_dot_product_attention(q, k, v))[:, 0].mT.unflatten(2, x.shape[2:])


class Upsample(Block):
    """Nearest-neighbour doubling and a 3x3 convolution, as the one transposed convolution that they amount to.

    It takes four ninths of the arithmetic, and the doubled image is never stored.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        conv = _conv(width, width)
        self.weight, self.bias = conv.weight, conv.bias

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(self.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
        rows = padded[:, :, 1:] + padded[:, :, :-1]
        return F.conv_transpose2d(x, rows[..., 1:] + rows[..., :-1], self.bias, stride=2, padding=1)


def _level(inputs: int, width: int, blocks: int, attends: bool, groups: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for block in range(blocks):
        layers.append(Residual(width if block else inputs, width, groups))
        layers += [Attention(width, groups)] if attends else []
    return layers


def _middle(width: int, groups: int) -> list[nn.Module]:
    return [Residual(width, width, groups), Attention(width, groups), Residual(width, width, groups)]


class Vqgan2d(nn.Module):
    """Images are (batch, 1, side, side), from 0 to 1."""

    def __init__(self, settings: Vqgan2dNetwork) -> None:
        super().__init__()
        widths, blocks, last = settings.widths, settings.residual_blocks, len(settings.widths) - 1
        dimension, groups = settings.dimension, settings.norm_groups
        down: list[nn.Module] = [_conv(1, widths[0])]
        up: list[nn.Module] = [nn.Conv2d(dimension, dimension, 1), _conv(dimension, widths[-1])]
        up += _middle(widths[-1], groups)
        for level, width in enumerate(widths):
            down += _level(widths[max(level - 1, 0)], width, blocks, level == last, groups)
            down += [_conv(width, width, stride=2)] if level < last else _middle(width, groups)
        for level, width in reversed(list(enumerate(widths))):
            up += _level(widths[min(level + 1, last)], width, blocks + 1, level == last, groups)
            up += [Upsample(width) if level else Activate(width, groups)]
        down += [Activate(widths[-1], groups), _conv(widths[-1], dimension)]
        self.encoder = nn.Sequential(*down, nn.Conv2d(dimension, dimension, 1))
        self.codes = nn.Parameter(torch.randn(settings.codes, dimension) / math.sqrt(dimension))
        #: All of the decoder but its last layer.
        self.trunk, self.last = nn.Sequential(*up), _conv(widths[0], 1)

    def encode(self, images: Tensor) -> Tensor:
        # With one channel, only `to` sets the strides from which a convolution takes its layout.
        return self.encoder((2 * images - 1).to(memory_format=torch.channels_last)).float()

    def quantise(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The nearest codes, and their numbers."""
        tokens = nearest_code(latents, self.codes.detach())
        return F.embedding(tokens, self.codes).movedim(-1, 1), tokens

    def to_image(self, features: Tensor) -> Tensor:
        return (self.last(features).float() + 1) / 2

    def forward(self, images: Tensor) -> Tensor:
        return self.to_image(self.trunk(self.quantise(self.encode(images))[0]))
