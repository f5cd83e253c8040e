"""Trilinear resampling under any affine, on the device. `imaging.resample` is its reference."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

#: Coordinates are made for about this many voxels at a time.
SLAB_VOXELS = 1 << 21


def sample(volumes: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """(channel, *grid) at `indices` (parts, a, b, 3). Returns (channel, parts, a, b), and which points lie inside."""
    size = indices.new_tensor(volumes.shape[1:])
    unit = (2 * indices + 1) / size - 1
    # A CPU works on each member of a batch in a thread of its own.
    batch = volumes[None].expand(len(unit), -1, -1, -1, -1)
    values = F.grid_sample(batch, unit.flip(-1)[:, None], padding_mode="border", align_corners=False)
    return values[:, :, 0].transpose(0, 1), unit.abs().amax(-1) <= 1 + 1e-6


def warp(volumes: Tensor, to_source: np.ndarray, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`volumes` (channel, *grid) on a grid of `shape`, with 0 outside them, and which voxels lie inside them."""
    result, inside = volumes.new_zeros(len(volumes), *shape), volumes.new_zeros(*shape, dtype=torch.bool)
    corners = np.stack(np.meshgrid(*[(-0.5, side - 0.5) for side in volumes.shape[1:]], [1]), -1).reshape(-1, 4)
    reach = corners @ np.linalg.inv(to_source)[:3].T
    first, last = (np.clip(ends, 0, shape).astype(int) for ends in (np.floor(reach.min(0)), np.ceil(reach.max(0)) + 1))
    if (first >= last).any():
        return result, inside
    matrix = torch.tensor(to_source[:3].T, dtype=torch.float32, device=volumes.device)
    x, y, z = (torch.arange(first[a], last[a], device=volumes.device)[:, None] * matrix[a] for a in range(3))
    plane = y[:, None] + z + matrix[3]
    thickness = max(2, SLAB_VOXELS // plane[..., 0].numel())
    for start in range(0, len(x), thickness):
        values, within = sample(volumes, x[start : start + thickness, None, None] + plane)
        rows = slice(first[0] + start, first[0] + start + len(within))
        box = rows, slice(first[1], last[1]), slice(first[2], last[2])
        result[:, *box], inside[box] = values * within, within
    return result, inside
