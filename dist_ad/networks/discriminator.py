"""A 2D or 3D PatchGAN. It normalises each sample alone, so a rank's part of the batch changes nothing."""

import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.config.networks import DiscriminatorNetwork
from dist_ad.networks.runtime import Block
from dist_ad.ops import edge_convolutions


class Layer(Block):
    def __init__(self, inputs: int, outputs: int, stride: int, axes: int) -> None:
        super().__init__()
        self.stride = stride
        self.weight = nn.Parameter(nn.init.normal_(Tensor(outputs, inputs, *[4] * axes), std=0.02))
        self.is_first, self.is_last = inputs == 1, outputs == 1
        self.bias = nn.Parameter(nn.init.zeros_(Tensor(outputs))) if self.is_first or self.is_last else None

    def forward(self, x: Tensor, frozen: bool) -> Tensor:
        weight = self.weight.detach() if frozen else self.weight
        bias = self.bias.detach() if frozen and self.bias is not None else self.bias
        if self.is_first and x.ndim == 5:
            x = edge_convolutions.from_image(x, weight, bias)
        else:
            x = (F.conv3d if x.ndim == 5 else F.conv2d)(x, weight, bias, self.stride, padding=1)
        return x if self.is_last else F.leaky_relu(x if self.is_first else F.group_norm(x, x.shape[1]), 0.2)


class PatchDiscriminator(nn.Module):
    def __init__(self, settings: DiscriminatorNetwork, axes: int = 3) -> None:
        super().__init__()
        widths = [1, *(settings.width * 2**level for level in range(settings.layers + 1)), 1]
        self.layers = nn.ModuleList(
            Layer(widths[level], widths[level + 1], 2 if level < settings.layers else 1, axes)
            for level in range(len(widths) - 1)
        )

    def forward(self, images: Tensor, frozen: bool = False) -> Tensor:
        """`frozen` passes gradients to the images alone, so that both players' losses can share one backward pass."""
        for layer in self.layers:
            images = layer(images, frozen)
        return images.float()
