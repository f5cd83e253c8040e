"""The three parts of the feature detector: a frozen backbone, a segmentation network and a memory of normal patches."""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from dist_ad.errors import UserError
from dist_ad.networks.runtime import Device
from dist_ad.networks.weights import load_weights
from dist_ad.oct.anatomy.retina import ABOVE, BELOW
from dist_ad.stage import StageContext
from . import BACKBONE_WEIGHTS
from .settings import Memory, SegmenterNetwork

#: The side of a patch, in the frame's pixels.
PATCH = 8
DEPTHS = (ABOVE + BELOW) // PATCH


def feature_widths(backbone: str) -> tuple[int, ...]:
    return (64, 64, 128, 256) if backbone.startswith("resnet18") else (64, 256, 512, 1024)


class _MaxPool(nn.Module):
    """3x3 at stride 2, for even sides. PyTorch's also finds each maximum's place, at thrice the cost."""

    def forward(self, x: Tensor) -> Tensor:
        rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        rows[:, :, 1:].clamp_(min=x[:, :, 1:-1:2])
        pooled = torch.maximum(rows[..., ::2], rows[..., 1::2])
        pooled[..., 1:].clamp_(min=rows[..., 1:-1:2])
        return pooled


class FrozenResNet(nn.Module):
    """A ResNet's first stages, for grey images, with each batch norm folded into its convolution."""

    def __init__(self, name: str, pretrained: Path | None = None) -> None:
        import timm

        super().__init__()
        self.net = timm.create_model(name, features_only=True, out_indices=(0, 1, 2, 3), in_chans=1).eval()
        if pretrained:
            try:
                found = load_file(pretrained)
                found["conv1.weight"] = found["conv1.weight"].sum(1, keepdim=True)
                self.net.load_state_dict({key: found[key] for key in self.net.state_dict()})
            except (KeyError, RuntimeError, SafetensorError) as error:
                raise UserError(f"{pretrained} is not a safetensors file of timm's {name}.") from error
        for module in list(self.net.modules()):
            children = list(module.named_children())
            for (conv_name, conv), (norm_name, norm) in itertools.pairwise(children):
                if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                    setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())
        self.net.maxpool = _MaxPool()
        self.requires_grad_(False).to(memory_format=torch.channels_last)

    @torch.no_grad()
    def forward(self, frames: Tensor) -> list[Tensor]:
        """Features at 1/2, 1/4, 1/8 and 1/16 of the resolution."""
        return self.net(((frames - 0.45) / 0.225).to(memory_format=torch.channels_last))


def open_backbone(name: str, context: StageContext) -> FrozenResNet:
    # Its first weights are replaced at once, and must not use up a training's random numbers.
    with torch.random.fork_rng([]):
        load_weights(network := FrozenResNet(name), context.inputs[BACKBONE_WEIGHTS])
    return Device.choose(context.execution.runtime).prepare(network)


class _Level(nn.Module):
    def __init__(self, features: int, width: int, coarser: int | None, rows: int) -> None:
        super().__init__()
        self.read, self.lift = nn.Conv2d(features, width, 1), nn.Conv2d(coarser, width, 1) if coarser else None
        self.depth = nn.Parameter(torch.zeros(1, width, rows, 1))
        self.mix = nn.Sequential(nn.GELU(), nn.Conv2d(width, width, 3, padding=1), nn.GELU())

    def forward(self, features: Tensor, coarser: Tensor | None) -> Tensor:
        x = self.read(features)
        x = x + self.depth.to(x.dtype)
        if self.lift:
            x = x + F.interpolate(self.lift(coarser), scale_factor=2.0)
        return x + self.mix(x)


class Segmenter(nn.Module):
    """From the backbone's features to two logits a pixel: fluid, and anything abnormal."""

    def __init__(self, backbone: str, settings: SegmenterNetwork) -> None:
        super().__init__()
        sizes = zip(feature_widths(backbone), settings.widths, (*settings.widths[1:], None), strict=True)
        self.levels = nn.ModuleList(_Level(*size, (ABOVE + BELOW) >> level) for level, size in enumerate(sizes, 1))
        self.out = nn.Conv2d(settings.widths[0], 2, 3, padding=1)
        nn.init.constant_(self.out.get_parameter("bias"), -4)

    def forward(self, features: list[Tensor]) -> Tensor:
        x = None
        for level, own in zip(reversed(self.levels), reversed(features), strict=True):
            x = level(own, x)
        return F.interpolate(self.out(x).float().contiguous(), scale_factor=2.0, mode="bilinear")


def patch_features(features: list[Tensor]) -> Tensor:
    """(batch, depth, column, width): the two coarsest levels, each averaged over its neighbours."""
    fine, coarse = (F.avg_pool2d(x, 3, 1, 1) for x in features[2:])
    return torch.cat([fine, F.interpolate(coarse, fine.shape[2:], mode="bilinear")], 1).permute(0, 2, 3, 1)


def patches_inside(inside: Tensor) -> Tensor:
    return F.avg_pool2d(inside.float(), PATCH)[:, 0] > 0.4


class PatchMemory(nn.Module):
    """Normal patches for each depth in the retina. Distances are in units of a typical normal patch's."""

    mean: Tensor
    basis: Tensor
    patches: Tensor

    def __init__(self, backbone: str, settings: Memory) -> None:
        super().__init__()
        width = sum(feature_widths(backbone)[2:])
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("basis", torch.zeros(width, settings.dimension))
        self.register_buffer("patches", torch.zeros(DEPTHS, settings.patches, settings.dimension, dtype=torch.bfloat16))

    def project(self, features: Tensor) -> Tensor:
        return (features - self.mean.to(features.dtype)) @ self.basis

    def forward(self, features: Tensor, wanted: Tensor) -> Tensor:
        """The distance to the nearest patch of a like depth, where `wanted`, and else 0."""
        queries, distances = self.project(features), torch.zeros(wanted.shape, device=wanted.device)
        for depth, chosen in enumerate(wanted.unbind(1)):
            if len(own := queries[:, depth][chosen]):
                patches = self.patches[depth].to(own.dtype)
                nearest = torch.addmm(patches.float().square().sum(1) / -2, own, patches.T).max(1).indices
                distances[:, depth][chosen] = (own.float() - patches[nearest]).norm(dim=1)
        return distances
