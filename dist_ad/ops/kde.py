"""Scores of an observed value against samples of what is normal there. Samples are (count, voxels)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

#: The density given to a value that a compact kernel does not reach; it scores 27.6.
DENSITY_FLOOR = 1e-12
#: Sample values handled at once: within the cache on a CPU, enough to fill a GPU.
BLOCK_VALUES = {"cpu": 1 << 19, "cuda": 1 << 26}

#: Each kernel's value at 0, and its shape as a function of |distance| / bandwidth: the logarithm for the two
#: kernels without an end, whose far tails would underflow.
KERNEL_PEAKS = {
    "exponential": 0.5,
    "gaussian": 1 / math.sqrt(2 * math.pi),
    "tophat": 0.5,
    "epanechnikov": 0.75,
    "linear": 1.0,
    "cosine": math.pi / 4,
}
_LOG_SHAPES: dict[str, Callable[[Tensor], Tensor]] = {"exponential": lambda u: -u, "gaussian": lambda u: -0.5 * u * u}
_COMPACT_SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "tophat": torch.ones_like,
    "epanechnikov": lambda u: 1 - u * u,
    "linear": lambda u: 1 - u,
    "cosine": lambda u: torch.cos(math.pi / 2 * u),
}
#: exp() is slow where its result is denormal, and such terms add nothing.
_LEAST_EXPONENT = -80.0


def block_width(count: int, device: torch.device) -> int:
    """How many voxels of `count` samples to score at once, which bounds the memory that scoring takes."""
    return max(1, BLOCK_VALUES.get(device.type, BLOCK_VALUES["cuda"]) // count)


def kde_score(samples: Tensor, observed: Tensor, kernel: str, epsilon: float) -> Tensor:
    """Minus the log density at `observed`, with bandwidth 1.06 sd n^(-1/5) + epsilon."""
    count = len(samples)
    deviation = ((samples - samples.mean(0)).square().sum(0) / max(count - 1, 1)).sqrt()
    bandwidth = 1.06 * count**-0.2 * deviation + epsilon
    distance = (samples - observed).abs() / bandwidth
    scale = KERNEL_PEAKS[kernel] / bandwidth
    if kernel in _LOG_SHAPES:
        logs = _LOG_SHAPES[kernel](distance)
        top = logs.amax(0)
        return -top - ((logs - top).clamp(min=_LEAST_EXPONENT).exp().mean(0) * scale).log()
    density = torch.where(distance < 1, _COMPACT_SHAPES[kernel](distance), 0).mean(0) * scale
    return -density.clamp(min=DENSITY_FLOOR).log()


def tail_score(samples: Tensor, observed: Tensor, base: float, slope: float) -> Tensor:
    """Minus the log probability of `observed` or more: -log mean sigmoid((r - x) / (base + slope r)), for r >= 0."""
    z = (samples - observed) / (base + slope * samples)
    # The largest term is taken out of the mean, so that the score has no upper cap.
    top = z.amax(0).clamp(max=0)
    return -top - (top.exp() + (top - z).clamp(_LEAST_EXPONENT, -_LEAST_EXPONENT).exp()).reciprocal().mean(0).log()
