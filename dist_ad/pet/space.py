"""Places the model's field of view on a scan's body."""

from dataclasses import dataclass

import numpy as np

from dist_ad.config.pet import FieldOfView
from dist_ad.imaging.resample import resample
from dist_ad.imaging.volume import Grid, Volume, transform
from dist_ad.pet.scan import AIR_HU, BODY_SUV, Scan

#: A plane with less body than this share of the fullest one's is noise, or a line to the injection site.
LEAST_PLANE_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class View:
    """A scan as the model sees it."""

    grid: Grid
    suv: np.ndarray
    ct: np.ndarray | None


def place(suv: Volume, field: FieldOfView) -> Grid:
    """Centred on the body's mass, then moved as far as needed to take in as much of the body as fits."""
    suv = suv.as_ras()
    body = suv.voxels > BODY_SUV
    shape, spacing = np.array(field.shape), np.array(field.spacing_mm)
    centre = np.zeros(3)
    for axis, width in enumerate(shape * spacing / suv.grid.spacing_mm):
        profile = np.count_nonzero(body, axis=tuple({0, 1, 2} - {axis}))
        first, last = np.flatnonzero(profile >= LEAST_PLANE_SHARE * profile.max())[[0, -1]]
        middle, slack = (first + last) / 2, abs(last + 1 - first - width) / 2
        centre[axis] = np.clip(np.average(np.arange(len(profile)), weights=profile), middle - slack, middle + slack)
    corner = transform(np.linalg.inv(suv.affine), transform(suv.affine, centre) - (shape - 1) / 2 * spacing)
    affine = np.diag([*spacing, 1.0])
    # Starting on a voxel's centre spares a scan of the model's spacing from interpolation. The offset breaks ties.
    affine[:3, 3] = transform(suv.affine, np.floor(corner + 0.501))
    return Grid(field.shape, affine)


def view(scan: Scan, field: FieldOfView) -> View:
    grid = place(scan.suv, field)
    ct = None if scan.ct is None else resample(Volume(scan.ct, scan.suv.affine), grid, outside=AIR_HU)
    return View(grid, resample(scan.suv, grid).clip(min=0), ct)
