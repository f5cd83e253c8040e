"""Random values for a batch of images. Each image's come from its own seed, whatever batch it is in."""

from collections.abc import Sequence
from functools import cache, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.files import seed_from

NOISE_TABLE = 48


def sample_at(images: Tensor, rows: Tensor, columns: Tensor, padding: str = "border") -> Tensor:
    """Bilinear. `rows` and `columns` are in pixels, and broadcast to (batch, 1, height, width)."""
    height, width = images.shape[2:]
    grid = torch.broadcast_tensors((2 * columns + 1) / width - 1, (2 * rows + 1) / height - 1)
    return F.grid_sample(images, torch.stack(grid, -1)[:, 0], padding_mode=padding, align_corners=False)


def box_blur(images: Tensor, rows: int, columns: int) -> Tensor:
    """The mean over an odd-sided box. As sums of shifted views, which a CPU does far faster than pooling."""
    padded = F.pad(images, (columns // 2, columns // 2, rows // 2, rows // 2), "replicate")
    for axis, side in ((2, rows), (3, columns)):
        padded = reduce(torch.add, (padded.narrow(axis, first, images.shape[axis]) for first in range(side)))
    return padded / (rows * columns)


@cache
def _tripling(place: torch.device) -> Tensor:
    """Cubic interpolation to three times as many values, as a matrix."""
    return F.interpolate(torch.eye(NOISE_TABLE, device=place)[None, None], scale_factor=(3, 1), mode="bicubic")[0, 0]


class Randomness:
    def __init__(self, seeds: Sequence[int], purpose: str, like: Tensor) -> None:
        self._generators = [np.random.default_rng(seed_from(seed, purpose)) for seed in seeds]
        self._place = like.device
        self.rows = torch.arange(like.shape[2], device=like.device, dtype=torch.float32).view(1, 1, -1, 1)
        self.columns = torch.arange(like.shape[3], device=like.device, dtype=torch.float32).view(1, 1, 1, -1)

    def _tensor(self, values: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(values)[:, None]).to(self._place, non_blocking=True)

    def uniform(self, low: float, high: float, shape: tuple[int, int] = (1, 1)) -> Tensor:
        return low + (high - low) * self._tensor([rng.random(shape, np.float32) for rng in self._generators])

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(np.log(low), np.log(high)).exp()

    def happens(self, probability: float) -> Tensor:
        return self.uniform(0, 1) < probability

    def normal(self, shape: Sequence[int]) -> Tensor:
        return self._tensor([rng.standard_normal(shape, np.float32) for rng in self._generators])

    def clouds(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Smooth noise of about unit spread, which changes over one unit of `rows` and of `columns`."""
        table = _tripling(self._place) @ self.normal((NOISE_TABLE, NOISE_TABLE)) @ _tripling(self._place).T
        return sample_at(table, 3 * rows + NOISE_TABLE, 3 * columns + NOISE_TABLE, "reflection")
