"""The 3D VQ-GAN's generator. Images are (batch, 1, x, y, z); everything between is channels-last."""

import math
from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.networks.quantiser import Quantiser
from dist_ad.networks.runtime import Block, Fusable
from dist_ad.ops import edge_convolutions
from .settings import VqganNetwork

RELU_GAIN = math.sqrt(2)


def _scaled[C: (nn.Conv3d, nn.ConvTranspose3d)](convolution: C, gain: float) -> C:
    """Start with outputs `gain` times the size of the inputs. There is no normalisation, and under PyTorch's default
    the signal fades beneath the biases, so that the encoder can collapse to a constant."""
    taps = 8 if convolution.transposed else math.prod(convolution.kernel_size)
    nn.init.normal_(convolution.weight, std=gain * (convolution.in_channels * taps) ** -0.5)
    nn.init.zeros_(cast(Tensor, convolution.bias))
    return convolution


class ImageInput(nn.Conv3d):
    def __init__(self, width: int) -> None:
        super().__init__(1, width, 4, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        return edge_convolutions.from_image(image, self.weight, self.bias)


class ImageOutput(nn.ConvTranspose3d):
    bias: nn.Parameter

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, 4, 2, 1)

    def forward(self, features: Tensor, channel_masks: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return edge_convolutions.to_images(features, self.weight, self.bias, channel_masks)


@torch.compiler.disable
def _fused_residual(x: Tensor, spatial: nn.Conv3d, pointwise: nn.Conv3d) -> Tensor:
    """cuDNN adds the bias and the shortcut, and rectifies, before it writes a convolution's result."""
    layout, ones = torch.channels_last_3d, (1, 1, 1)
    first, second = (layer.weight.to(x.dtype, memory_format=layout) for layer in (spatial, pointwise))
    first_bias, second_bias = (cast(Tensor, layer.bias).to(x.dtype) for layer in (spatial, pointwise))
    x = x.contiguous(memory_format=layout)
    inner = torch.cudnn_convolution_relu(x, first, first_bias, ones, ones, ones, 1)
    return torch.cudnn_convolution_add_relu(inner, second, x, 1, second_bias, ones, (0, 0, 0), ones, 1)


class Residual(Block, Fusable):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.spatial = _scaled(nn.Conv3d(width, width, 3, padding=1), RELU_GAIN)
        self.pointwise = _scaled(nn.Conv3d(width, width, 1), 0.1)

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and x.is_cuda and not torch.is_grad_enabled():
            return _fused_residual(x, self.spatial, self.pointwise)
        return F.relu_(self.pointwise(F.relu_(self.spatial(x))).add_(x))


class Resize(Block):
    def __init__[C: (nn.Conv3d, nn.ConvTranspose3d)](self, convolution: C) -> None:
        super().__init__()
        self.convolution: nn.Module = _scaled(convolution, RELU_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu_(self.convolution(x))


class Vqgan3d(nn.Module):
    def __init__(self, settings: VqganNetwork) -> None:
        super().__init__()
        self.settings = settings
        widths, dimension = settings.widths, settings.codebook.dimension

        def residuals(width: int) -> list[nn.Module]:
            return [Residual(width) for _ in range(settings.residual_blocks)]

        self.encoder = nn.Sequential(Resize(ImageInput(widths[0])), *residuals(widths[0]))
        for fine, coarse in pairwise(widths):
            self.encoder.extend([Resize(nn.Conv3d(fine, coarse, 4, 2, 1)), *residuals(coarse)])
        self.encoder.append(_scaled(nn.Conv3d(widths[-1], dimension, 3, padding=1), 0.3))
        self.quantiser = Quantiser(settings.codebook)
        #: The decoder up to its only dropout.
        self.trunk = nn.Sequential(_scaled(nn.Conv3d(dimension, widths[-1], 3, padding=1), 1), *residuals(widths[-1]))
        for coarse, fine in pairwise(reversed(widths)):
            self.trunk.extend([Resize(nn.ConvTranspose3d(coarse, fine, 4, 2, 1)), *residuals(fine)])
        self.output = ImageOutput(widths[0])
        _scaled(self.output, 0.3)

    def dropout_masks(self, count: int, seed: int) -> Tensor:
        """(count, channels), on the CPU so that every device draws the same."""
        keep = 1 - self.settings.dropout
        noise = torch.rand(count, self.settings.widths[0], generator=torch.Generator().manual_seed(seed))
        return (noise < keep) / keep

    def tokenise(self, images: Tensor) -> Tensor:
        return self.quantiser.nearest(self.encoder(images))

    def decode(self, tokens: Tensor, channel_masks: Tensor | None = None) -> Tensor:
        """(batch, masks, x, y, z): one image for each dropout mask, all from one pass of the trunk."""
        return self.output(self.trunk(self.quantiser.lookup(tokens)), channel_masks)

    def forward(self, images: Tensor, channel_masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reconstructions under one mask for each image, the encoder's vectors and their tokens."""
        latents = self.encoder(images).float()
        tokens = self.quantiser.nearest(latents)
        features = self.trunk(latents + (self.quantiser.lookup(tokens) - latents).detach())
        return self.output(features * channel_masks.to(features.dtype)[..., None, None, None]), latents, tokens
