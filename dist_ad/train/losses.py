"""Reconstruction and adversarial losses. Each gives one value a sample."""

import torch
from torch import Tensor


def mean_square(difference: Tensor) -> Tensor:
    return difference.float().square().flatten(1).mean(1)


def spectral_loss(images: Tensor, targets: Tensor) -> Tensor:
    """The mean squared difference of orthonormal FFT magnitudes."""
    axes = tuple(range(2, images.ndim))
    # abs() has gradient 0 at 0, where a square root's would be NaN.
    first, second = (torch.fft.rfftn(x.float(), dim=axes, norm="ortho").abs() for x in (images, targets))
    # The half spectrum stands for the whole: all but its self-conjugate planes count twice.
    counts = torch.ones(first.shape[-1], device=images.device)
    counts[1 : (images.shape[-1] + 1) // 2] = 2
    return ((first - second).square() * counts).flatten(1).sum(1) / images[0].numel()
