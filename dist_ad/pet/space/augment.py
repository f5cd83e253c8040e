"""Augmentation on the volume's own device. Everything follows from the seed."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.files import seed_from
from dist_ad.pet.settings import Augmentation, TrainingImages

#: The distance between the control points of the elastic warp.
ELASTIC_SPACING_MM = 90
#: Noise and shifts fade out below this value, so that air stays air.
AIR_LEVEL = 0.05


def _on_device(values: object, like: Tensor) -> Tensor:
    return torch.as_tensor(np.asarray(values, np.float32)).to(like.device, non_blocking=True)


def _corner(rng: np.random.Generator, whole: np.ndarray, shape: np.ndarray) -> np.ndarray:
    # Drawn a little beyond the ends, or crops would seldom reach the faces of the volume.
    return rng.integers(-(shape // 4), whole - shape + shape // 4, endpoint=True).clip(0, whole - shape)


def crop_box(seed: int, whole: Sequence[int], crop: Sequence[int]) -> tuple[slice, ...]:
    """Where `warp` takes its crop under this seed, before any bending."""
    corner = _corner(np.random.default_rng(seed_from(seed, "warp")), np.array(whole), np.array(crop))
    return tuple(map(slice, corner, corner + crop))


def warp(
    volume: Tensor, seed: int, settings: Augmentation, spacing_mm: Sequence[float], crop: Sequence[int] | None
) -> Tensor:
    """A random crop of (x, y, z), perhaps shifted, zoomed and bent. One seed gives PET and CT the same warp."""
    rng = np.random.default_rng(seed_from(seed, "warp"))
    whole, shape, spacing = np.array(volume.shape), np.array(crop or volume.shape), np.array(spacing_mm)
    corner = _corner(rng, whole, shape)
    if rng.random() >= settings.probability:
        return volume[tuple(map(slice, corner, corner + shape))].float()

    zoom = 1 + rng.uniform(-1, 1, 3) * settings.zoom
    centre = corner + (shape - 1) / 2 + rng.uniform(-1, 1, 3) * settings.shift_mm / spacing
    # Linear interpolation between control points is exact for the shift and zoom, so one step makes the whole grid.
    counts = np.ceil(shape * spacing / ELASTIC_SPACING_MM).astype(int) + 1
    axes = [np.linspace(-half, half, count) for half, count in zip((shape - 1) / 2, counts, strict=True)]
    points = centre + np.stack(np.meshgrid(*axes, indexing="ij"), -1) * zoom
    points += rng.uniform(-1, 1, points.shape) * settings.elastic_mm / spacing
    control = _on_device((2 * points / (whole - 1) - 1)[..., ::-1].copy(), volume).movedim(-1, 0)
    grid = F.interpolate(control[None], shape.tolist(), mode="trilinear", align_corners=True).movedim(1, -1)
    return F.grid_sample(volume[None, None].float(), grid, padding_mode="border", align_corners=True)[0, 0]


def _blur(volume: Tensor, sigma: float) -> Tensor:
    side = min(sigma**2 / 2, 1 / 3)
    for axis, length in enumerate(volume.shape):
        padded = torch.cat([volume.narrow(axis, 0, 1), volume, volume.narrow(axis, length - 1, 1)], axis)
        volume = (1 - 2 * side) * volume + side * (padded.narrow(axis, 0, length) + padded.narrow(axis, 2, length))
    return volume


def change_intensity(volume: Tensor, seed: int, settings: Augmentation) -> Tensor:
    rng = np.random.default_rng(seed)
    blur, contrast, shift, noise = rng.random(4) < settings.probability
    if blur:
        volume = _blur(volume, rng.uniform(0, settings.blur_voxels))
    if contrast:
        volume = volume.clamp(min=0) ** (1 + rng.uniform(-1, 1) * settings.contrast)
    tissue = (volume / AIR_LEVEL).clamp(max=1)
    if shift:
        volume = volume + tissue * (rng.uniform(-1, 1) * settings.intensity_shift)
    if noise:
        generator = torch.Generator(volume.device).manual_seed(seed)
        grain = torch.randn(volume.shape, generator=generator, device=volume.device)
        volume = volume + tissue * grain * rng.uniform(0, settings.noise)
    return volume.clamp(0, 1)


def augment(
    volume: Tensor, channel: str, seed: int, images: TrainingImages, crop: Sequence[int] | None = None
) -> Tensor:
    with torch.autocast(volume.device.type, enabled=False):
        warped = warp(volume, seed, images.augmentation, images.field_of_view.known_spacing_mm, crop)
        return change_intensity(warped, seed_from(seed, channel), images.augmentation)
