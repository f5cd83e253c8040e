"""Voxels that never travel without their place in the patient."""

import itertools
import math
import resource
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil

from dist_ad.errors import UserError

MAX_VOXELS = 2**30
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@cache
def _machines_memory() -> int:
    """Or less, where a control group says so, as under SLURM and in containers."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, StopIteration):
        groups = Path("/proc/self/cgroup").read_text().splitlines()
        group = Path(next(line for line in groups if line.startswith("0::")).removeprefix("0::/"))
        files = (Path("/sys/fs/cgroup", own, "memory.max") for own in (group, *group.parents))
        limits += [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdecimal()]
    return min(limits)


def memory_limit() -> int:
    """In bytes."""
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([_machines_memory(), *(cap for cap in caps if cap != resource.RLIM_INFINITY)])


def check_size(shape: Sequence[int], origin: object, bytes_each: int = 0) -> None:
    """`bytes_each` is the least memory that a voxel takes while it is read and used."""
    claim, count = f"{origin} claims {' x '.join(map(str, shape))} voxels", math.prod(map(int, shape))
    if not 0 < count <= MAX_VOXELS:
        raise UserError(f"{claim}; the limit is {MAX_VOXELS:,} in all.")
    if bytes_each and count * bytes_each > (limit := memory_limit()):
        raise UserError(
            f"{claim}, which need {count * bytes_each / 1e9:.1f} GB of memory or more, and this process may use "
            f"{limit / 1e9:.1f}. Give it more, or crop or resample the image."
        )


def transform(affine: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ affine[:3, :3].T + affine[:3, 3]


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    #: From voxel indices to millimetres toward the patient's right, front and head (RAS, as in NIfTI).
    affine: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def corners_mm(self) -> np.ndarray:
        return transform(self.affine, np.array(list(itertools.product(*[(0, side - 1) for side in self.shape]))))

    def matches(self, other: "Grid") -> bool:
        tolerance_mm = 1e-3 * self.spacing_mm.min()
        return self.shape == other.shape and np.allclose(self.corners_mm, other.corners_mm, rtol=0, atol=tolerance_mm)


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray
    affine: np.ndarray
    #: Where else its file says that it lies, as a NIfTI does whose qform and sform disagree.
    other_affine: np.ndarray | None = None

    @property
    def grid(self) -> Grid:
        return Grid(self.voxels.shape, self.affine)

    def aligned_with(self, directions: np.ndarray) -> "Volume":
        """The same voxels, flipped and transposed so that their axes lie nearest to the columns of `directions`."""
        cosines = (directions / np.linalg.norm(directions, axis=0)).T @ (self.affine[:3, :3] / self.grid.spacing_mm)
        order = max(itertools.permutations(range(3)), key=lambda axes: abs(cosines[range(3), axes]).sum())
        voxels, affine = self.voxels.transpose(order), self.affine[:, [*order, 3]].astype(float)
        for axis in np.flatnonzero(cosines[range(3), order] < 0):
            voxels = np.flip(voxels, int(axis))
            affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
            affine[:, axis] *= -1
        return Volume(voxels, affine)

    def as_ras(self) -> "Volume":
        return self.aligned_with(np.eye(3))
