"""Moving voxels from one grid to another."""

import numpy as np
from scipy import ndimage

from dist_ad.imaging.volume import Grid, Volume

#: Offsets under this share of a voxel are rounding in the affines.
ROUNDING = 1e-3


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


def resample(volume: Volume, grid: Grid, outside: float = 0) -> np.ndarray:
    """Interpolate onto `grid` as float32, averaging where its voxels are larger."""
    volume = volume.aligned_with(grid.affine[:3, :3])
    if volume.grid.matches(grid):
        return np.array(volume.voxels, np.float32, order="C")
    to_source = np.linalg.inv(volume.affine) @ grid.affine
    matrix, start = to_source[:3, :3], to_source[:3, 3]
    voxels = np.subtract(volume.voxels, outside, dtype=np.float32, order="C")
    if is_parallel(volume.grid, grid):
        # Parallel axes make three matrix products, many times faster than the general case.
        for axis in range(3):
            weights = _axis_weights(voxels.shape[0], grid.shape[axis], matrix[axis, axis], start[axis])
            voxels = np.tensordot(voxels, weights, (0, 1))
    else:
        shrink = np.linalg.norm(matrix, axis=1)
        smooth = ndimage.gaussian_filter(voxels, np.sqrt((shrink**2 - 1).clip(min=0) / 12))
        voxels = ndimage.affine_transform(smooth, matrix, start, grid.shape, order=1, mode="nearest")
        inside = np.ones(smooth.shape, np.uint8)
        voxels *= ndimage.affine_transform(inside, matrix, start, grid.shape, order=0, mode="grid-constant")
    voxels += outside
    return voxels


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
    return resample_mask(Volume(np.ones(source.shape, np.float32), source.affine), grid)
