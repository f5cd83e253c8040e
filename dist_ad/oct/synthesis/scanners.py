"""Shows a normal retina as other scanners would: at another scale, sharpness, contrast and noise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_ad.oct.anatomy.retina import ABOVE, VITREOUS
from dist_ad.oct.synthesis.randomness import Randomness, box_blur, sample_at


def reframe(images: Tensor, inside: Tensor, seeds: Sequence[int], width: int) -> tuple[Tensor, Tensor]:
    """A window of `width` columns, perhaps mirrored, magnified, and flattened less well."""
    random = Randomness(seeds, "reframe", images[..., :width])
    zoom = random.log_uniform(0.8, 1.9).clamp(min=width / images.shape[3])
    start = (images.shape[3] - width / zoom) * random.uniform(-0.1, 1.1).clamp(0, 1)
    columns = start + torch.where(random.happens(0.5), random.columns, width - 1 - random.columns) / zoom
    wobble = random.uniform(0, 1.5) * random.clouds(torch.zeros_like(zoom), random.columns / 60)
    rows = ABOVE + (random.rows - ABOVE) / random.log_uniform(0.85, 1.2) + wobble
    images, inside = sample_at(torch.cat([images, inside.float()], 1), rows, columns).split(1, 1)
    return images, inside > 0.5


def degrade(images: Tensor, inside: Tensor, seeds: Sequence[int]) -> Tensor:
    random = Randomness(seeds, "degrade", images)
    blurred = box_blur(images, 3, 3)
    signal = images.lerp(blurred, random.uniform(-0.5, 1.5).clamp(0, 1)) - VITREOUS

    # Vessels cast narrow shadows from inside the retina; floaters and the pupil dim whole stretches.
    level = torch.zeros_like(signal[:, :, :1, :1])
    narrow = random.clouds(level, random.columns / random.uniform(3, 8))
    beneath = (inside.cumsum(2) / 12 - random.uniform(0.3, 1.2)).clamp(0, 1)
    signal = signal * (1 - (narrow - 1.3).clamp(0, 0.8) * beneath * random.happens(0.4))
    signal = signal * (1 + random.uniform(0, 0.2) * random.clouds(level, random.columns / random.uniform(20, 120)))
    signal = signal * (1 + (random.rows - ABOVE + 20) * random.uniform(-0.006, 0.006))
    signal = signal.sign() * 0.4 * (signal.abs() / 0.4) ** random.log_uniform(0.75, 1.35) * random.uniform(0.85, 1.15)

    fine = random.normal(images.shape[2:])
    speckle = fine.lerp(3 * box_blur(fine, 3, 3), random.uniform(0, 0.6))
    strength = random.uniform(-0.05, 0.11).clamp(min=0)
    level = VITREOUS + random.uniform(-0.04, 0.04)
    return level + signal + strength * speckle * (0.7 + signal * random.uniform(0, 1.5))
