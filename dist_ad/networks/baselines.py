"""The papers' baselines, for 2D and 3D alike. Each maps (batch, channels, *shape) to its reconstruction."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.config.networks import BaselineNetwork

LEAK = 0.2


def _initialised(layer: nn.Module, inputs: int, gain: float = math.sqrt(2)) -> nn.Module:
    """Without normalisation, PyTorch's default lets the signal fade."""
    weight, bias = layer.parameters()
    nn.init.normal_(weight, std=gain * inputs**-0.5)
    nn.init.zeros_(bias)
    return layer


def _linear(inputs: int, outputs: int) -> nn.Module:
    return _initialised(nn.Linear(inputs, outputs), inputs, gain=1)


def _coarse(settings: BaselineNetwork, shape: Sequence[int]) -> list[int]:
    return [-(-side // settings.stride) for side in shape]


class Encoder(nn.Module):
    """To (batch, *coarse grid, bottleneck_width)."""

    def __init__(self, settings: BaselineNetwork, shape: Sequence[int], channels: int) -> None:
        super().__init__()
        convolution, self.layers = nn.Conv2d if len(shape) == 2 else nn.Conv3d, nn.Sequential()
        for fine, coarse in pairwise((channels, *settings.widths)):
            halving = _initialised(convolution(fine, coarse, 4, 2, 1), fine * 4 ** len(shape))
            self.layers.extend([halving, nn.LeakyReLU(LEAK, inplace=True)])
        self.narrow = _linear(settings.widths[-1], settings.bottleneck_width)
        self.padding = [amount for side in reversed(shape) for amount in (0, -side % settings.stride)]
        self.values = math.prod(_coarse(settings, shape)) * settings.bottleneck_width

    def forward(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if images.ndim == 4 else torch.channels_last_3d
        return self.narrow(self.layers(F.pad(images, self.padding).to(memory_format=layout)).movedim(1, -1))


class Decoder(nn.Module):
    def __init__(self, settings: BaselineNetwork, shape: Sequence[int], channels: int) -> None:
        super().__init__()
        self.shape, self.coarse, axes = shape, _coarse(settings, shape), len(shape)
        doubling, self.layers = nn.ConvTranspose2d if axes == 2 else nn.ConvTranspose3d, nn.Sequential()
        self.widen = _linear(settings.bottleneck_width, settings.widths[-1])
        for coarse, fine in pairwise(reversed(settings.widths)):
            self.layers.extend([nn.LeakyReLU(LEAK), _initialised(doubling(coarse, fine, 4, 2, 1), coarse * 2**axes)])
        last = _initialised(doubling(settings.widths[0], channels, 4, 2, 1), settings.widths[0] * 2**axes, gain=0.1)
        self.layers.extend([nn.LeakyReLU(LEAK), last])

    def forward(self, latents: Tensor) -> Tensor:
        images = self.layers(self.widen(latents.reshape(len(latents), *self.coarse, -1)).movedim(-1, 1))
        return images[..., *map(slice, self.shape)].float()


def _to_vector(settings: BaselineNetwork, shape: Sequence[int], channels: int, size: int) -> nn.Sequential:
    encoder = Encoder(settings, shape, channels)
    return nn.Sequential(encoder, nn.Flatten(), _linear(encoder.values, size))


def _from_vector(settings: BaselineNetwork, shape: Sequence[int], channels: int) -> nn.Sequential:
    values = math.prod(_coarse(settings, shape)) * settings.bottleneck_width
    return nn.Sequential(_linear(settings.latent_size, values), Decoder(settings, shape, channels))


class Vae(nn.Module):
    def __init__(self, settings: BaselineNetwork, shape: Sequence[int], channels: int) -> None:
        super().__init__()
        self.encoder = _to_vector(settings, shape, channels, 2 * settings.latent_size)
        self.decoder = _from_vector(settings, shape, channels)

    def posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the log variance. It starts narrow, so that the decoder first learns to use it."""
        mean, log_variance = self.encoder(images).float().chunk(2, 1)
        return mean, log_variance.clamp(max=12) - 4

    def forward(self, images: Tensor) -> Tensor:
        return self.decoder(self.posterior(images)[0])


class FAnoGan(nn.Module):
    """Schlegl et al. (2019). The critic serves training alone, and belongs to the task."""

    def __init__(self, settings: BaselineNetwork, shape: Sequence[int], channels: int) -> None:
        super().__init__()
        self.encoder = _to_vector(settings, shape, channels, settings.latent_size).append(nn.Tanh())
        self.generator = _from_vector(settings, shape, channels)

    def forward(self, images: Tensor) -> Tensor:
        return self.generator(self.encoder(images))


class Critic(nn.Module):
    def __init__(self, settings: BaselineNetwork, shape: Sequence[int], channels: int) -> None:
        super().__init__()
        self.layers = _to_vector(settings, shape, channels, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's worth, and the features from which that comes."""
        features = self.layers[:-1](images)
        return self.layers[-1](features)[:, 0].float(), features


class LinearDecoding(nn.Module):
    """An untrained timm encoder, each of whose places is projected to its own patch of a square image."""

    def __init__(self, name: str, side: int) -> None:
        import timm

        super().__init__()
        self.is_vit = name.startswith("vit")
        options: dict[str, Any] = {"img_size": side, "class_token": False} if self.is_vit else {}
        self.encoder = timm.create_model(name, in_chans=1, num_classes=0, global_pool="", **options)
        self.patch = 16 if self.is_vit else 32
        self.project = nn.Linear(cast(int, self.encoder.num_features), self.patch**2)

    def forward(self, images: Tensor) -> Tensor:
        features = self.encoder(2 * images - 1)
        patches = self.project(features if self.is_vit else features.flatten(2).mT).float()
        return (F.fold(patches.mT, images.shape[2:], self.patch, stride=self.patch) + 1) / 2


def build_baseline(method: str, settings: BaselineNetwork, shape: Sequence[int], channels: int = 1) -> nn.Module:
    arguments = settings, shape, channels
    match method:
        case "dense_ae":
            return nn.Sequential(_to_vector(*arguments, settings.latent_size), _from_vector(*arguments))
        case "spatial_ae" | "ssim_ae":
            return nn.Sequential(Encoder(*arguments), Decoder(*arguments))
        case "vae":
            return Vae(*arguments)
        case "f_anogan":
            return FAnoGan(*arguments)
    return LinearDecoding({"vit": settings.vit, "convnext": settings.convnext}[method], shape[0])
