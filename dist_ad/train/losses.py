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


def structural_dissimilarity(images: Tensor, targets: Tensor, window: int = 7) -> Tensor:
    """One minus the mean SSIM over every whole window, for values from 0 to 1."""
    with torch.autocast(images.device.type, enabled=False):
        moments = torch.stack([images, targets, images.square() + targets.square(), images * targets])
        # Each product with a band of ones averages along the first axis that is left, and moves it to the end.
        for side in images.shape[2:]:
            band = torch.ones(side, side - window + 1, device=images.device).tril().triu(1 - window) / window
            moments = moments.movedim(3, -1) @ band
    first, second, squares, product = moments
    cross, power = first * second, first.square() + second.square()
    similarity = (2 * cross + 0.01**2) * (2 * (product - cross) + 0.03**2)
    return 1 - (similarity / ((power + 0.01**2) * (squares - power + 0.03**2))).flatten(1).mean(1)
