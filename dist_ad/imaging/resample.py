"""Moving voxels from one grid to another."""

import numpy as np
from scipy import ndimage

from dist_ad.imaging.volume import Grid, Volume

#: Offsets under this fraction of a voxel are rounding in the affines.
ROUNDING = 1e-3
BLOCK = 16
SLAB_VOXELS = 1 << 19


def _axis_weights(source: int, target: int, step: float, start: float) -> np.ndarray:
    """(target, source): how much of each target voxel each source voxel covers. Linear when enlarging."""
    centres = start + step * np.arange(target)
    centres = np.where(abs(centres - centres.round()) < ROUNDING, centres.round(), centres)
    width = step if step > 1 + ROUNDING else 1
    weights = np.clip((width + 1) / 2 - abs(centres[:, None] - np.arange(source)), 0, 1)
    weights[abs(centres - (source - 1) / 2) > source / 2 + ROUNDING] = 0
    return (weights / weights.sum(1, keepdims=True).clip(min=1e-12)).astype(np.float32)


def is_parallel(source: Grid, grid: Grid) -> bool:
    matrix = (np.linalg.inv(source.affine) @ grid.affine)[:3, :3]
    return bool((abs(matrix - np.diag(matrix.diagonal())) @ grid.shape).max() < ROUNDING)


def _along(weights: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
    """`weights` applied to the last axis (-1) or the one before (-2), in blocks that skip most of its zeros."""
    shape = list(values.shape)
    shape[axis] = len(weights)
    result = np.zeros(shape, np.float32)
    for first in range(0, len(weights), BLOCK):
        rows = slice(first, first + BLOCK)
        if len(used := np.flatnonzero(weights[rows].any(0))):
            span = slice(used[0], used[-1] + 1)
            if axis == -1:
                result[..., rows] = values[..., span] @ weights[rows, span].T
            else:
                result[..., rows, :] = weights[rows, span] @ values[..., span, :]
    return result


def _weights_by_axis(source: Grid, grid: Grid) -> list[np.ndarray]:
    to_source = np.linalg.inv(source.affine) @ grid.affine
    return [_axis_weights(source.shape[a], grid.shape[a], to_source[a, a], to_source[a, 3]) for a in range(3)]


def _resample_parallel(volume: Volume, grid: Grid, outside: float) -> np.ndarray:
    """Three matrix products, in the order that the voxels lie in memory and on slabs that fit the cache."""
    voxels, weights = volume.voxels, _weights_by_axis(volume.grid, grid)
    for axis in np.flatnonzero(np.array(voxels.strides) < 0).tolist():
        voxels, weights[axis] = np.flip(voxels, axis), weights[axis][:, ::-1].copy()
    order = np.argsort(voxels.strides, kind="stable")[::-1].tolist()
    voxels, (slow, middle, fast) = voxels.transpose(order), (weights[axis] for axis in order)
    planes = np.empty((len(voxels), len(middle), len(fast)), np.float32)
    thickness = max(1, SLAB_VOXELS // voxels[0].size)
    for first in range(0, len(voxels), thickness):
        slab = np.subtract(voxels[first : first + thickness], outside, dtype=np.float32, order="C")
        planes[first : first + thickness] = _along(fast, _along(middle, slab, -2), -1)
    result = _along(slow, planes.reshape(len(planes), -1), -2).reshape(-1, *planes.shape[1:])
    return np.add(result.transpose(*np.argsort(order)), outside, dtype=np.float32, order="C")


def resample(volume: Volume, grid: Grid, outside: float = 0) -> np.ndarray:
    """Interpolate onto `grid` as float32, averaging where its voxels are larger."""
    volume = volume.aligned_with(grid.affine[:3, :3])
    if volume.grid.matches(grid):
        return np.array(volume.voxels, np.float32, order="C")
    if is_parallel(volume.grid, grid):
        return _resample_parallel(volume, grid, outside)
    to_source = np.linalg.inv(volume.affine) @ grid.affine
    matrix, start = to_source[:3, :3], to_source[:3, 3]
    voxels, shrink = np.subtract(volume.voxels, outside, dtype=np.float32, order="C"), np.linalg.norm(matrix, axis=1)
    smooth = ndimage.gaussian_filter(voxels, np.sqrt((shrink**2 - 1).clip(min=0) / 12))
    voxels = ndimage.affine_transform(smooth, matrix, start, grid.shape, order=1, mode="nearest")
    inside = np.ones(smooth.shape, np.uint8)
    voxels *= ndimage.affine_transform(inside, matrix, start, grid.shape, order=0, mode="grid-constant")
    return voxels + np.float32(outside)


def coarser(grid: Grid, spacing_mm: np.ndarray) -> Grid:
    """The same box in voxels of about this size, or in its own where those are larger."""
    shape = np.minimum((grid.shape * grid.spacing_mm / spacing_mm).round().clip(min=1), grid.shape).astype(int)
    scaling = np.diag([*(grid.shape / shape), 1.0])
    scaling[:3, 3] = (grid.shape / shape - 1) / 2
    return Grid(tuple(shape.tolist()), grid.affine @ scaling)


def resample_mask(mask: Volume, grid: Grid) -> np.ndarray:
    return resample(mask, grid) >= 0.5


def coverage(source: Grid, grid: Grid) -> np.ndarray:
    """Which voxels of `grid` lie inside `source`."""
    whole = Volume(np.broadcast_to(True, source.shape), source.affine).aligned_with(grid.affine[:3, :3])
    if not is_parallel(whole.grid, grid):
        return resample_mask(whole, grid)
    x, y, z = (weights.sum(1) > 0 for weights in _weights_by_axis(whole.grid, grid))
    return x[:, None, None] & y[:, None] & z
