"""The highest value nearby. Axis by axis, it is many times as fast on a CPU as `max_pool3d`."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor


def nearby_peak(values: Tensor, radii: Sequence[int]) -> Tensor:
    """Over the last three axes, of values that are not negative."""
    for axis, radius in enumerate(radii, -3):
        padded = F.pad(values, [0, 0] * (-1 - axis) + [radius, radius])
        values = reduce(torch.maximum, (padded.narrow(axis, n, values.shape[axis]) for n in range(2 * radius + 1)))
    return values
