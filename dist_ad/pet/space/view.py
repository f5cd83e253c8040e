"""Takes a scan to the model's field of view, and maps back to the scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_ad.imaging.resample import coarser, is_parallel, resample
from dist_ad.imaging.volume import Grid, Volume, transform
from dist_ad.ops.warp import warp
from dist_ad.pet.scan import AIR_HU, BODY_SUV, Scan
from dist_ad.pet.settings import FieldOfView
from dist_ad.pet.space.registration import STEP_MM, Fit, Sketch, sketch
from dist_ad.pet.space.template import Template

#: A plane with less body than this fraction of the fullest one's is noise, or a line to the injection site.
LEAST_PLANE_FRACTION = 0.02
#: Sideways they hold the arms, and below a tumour that crosses the field's end.
WIDEST_MARGINS_MM = np.array([200, 200, 90])
CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class View:
    """A scan as the model sees it."""

    grid: Grid
    suv: Tensor
    ct: Tensor | None
    warnings: list[str]
    #: Its registration to the template, if the model has one.
    placed: tuple[Sketch, Fit] | None


def _centred(suv: Volume, field: FieldOfView) -> Grid:
    """Centred on the body's mass, then moved as far as needed to take in as much of the body as fits."""
    suv = suv.as_ras()
    body = suv.voxels > BODY_SUV
    shape, spacing = np.array(field.shape), np.array(field.spacing_mm)
    centre = np.zeros(3)
    for axis, width in enumerate(shape * spacing / suv.grid.spacing_mm):
        profile = np.count_nonzero(body, axis=tuple({0, 1, 2} - {axis}))
        first, last = np.flatnonzero(profile >= LEAST_PLANE_FRACTION * profile.max())[[0, -1]]
        middle, slack = (first + last) / 2, abs(last + 1 - first - width) / 2
        centre[axis] = np.clip(np.average(np.arange(len(profile)), weights=profile), middle - slack, middle + slack)
    corner = transform(np.linalg.inv(suv.affine), transform(suv.affine, centre) - (shape - 1) / 2 * spacing)
    affine = np.diag([*spacing, 1.0])
    # Starting on a voxel's centre spares a scan of the model's spacing from interpolation. The offset breaks ties.
    affine[:3, 3] = transform(suv.affine, np.floor(corner + 0.501))
    return Grid(field.shape, affine)


def onto(volume: Volume, grid: Grid, outside: float, place: torch.device = CPU) -> Tensor:
    volume = volume.as_ras()
    if is_parallel(volume.grid, grid):
        return torch.from_numpy(resample(volume, grid, outside)).to(place)
    # Interpolation alone would skip most of a much finer scan's voxels.
    if (grid.spacing_mm > 1.3 * volume.grid.spacing_mm).any():
        averaged = coarser(volume.grid, grid.spacing_mm)
        volume = Volume(resample(volume, averaged), averaged.affine)
    voxels = torch.from_numpy(np.subtract(volume.voxels, outside, dtype=np.float32, order="C")).to(place)
    return warp(voxels[None], np.linalg.inv(volume.affine) @ grid.affine, grid.shape)[0][0] + outside


def _moved(grid: Grid, first: Sequence[int], shape: Sequence[int]) -> Grid:
    shift = np.eye(4)
    shift[:3, 3] = first
    return Grid(tuple(shape), grid.affine @ shift)


def _widened(grid: Grid, body_mm: np.ndarray, step: int) -> Grid:
    """By multiples of `step`, until it holds the body: equally on both sides, in front and behind, and below.

    Not above, where a network that has never seen a head would take that for a tumour.
    """
    shape, points = np.array(grid.shape), transform(np.linalg.inv(grid.affine), body_mm)
    beyond, widest = abs(points - (shape - 1) / 2) - shape / 2, WIDEST_MARGINS_MM / grid.spacing_mm
    is_near = (beyond[:, 2] <= widest[2]) & (points[:, 2] < shape[2] - 0.5)
    beyond[:, 2] = -0.5 - points[:, 2]
    needed = beyond[is_near].max(0, initial=-np.inf) + STEP_MM / 2 / grid.spacing_mm
    margins = np.ceil(needed.clip(0, widest) / step).astype(int) * step
    return _moved(grid, (-margins).tolist(), (shape + margins * [2, 2, 1]).tolist())


def field_box(widened: Sequence[int], field: Sequence[int]) -> tuple[slice, ...]:
    """Where the field of view lies in a view that may have been widened."""
    first = np.subtract(widened, field) // [2, 2, 1]
    return tuple(map(slice, first.tolist(), (first + field).tolist()))


def view(
    scan: Scan, field: FieldOfView, template: Template | None, place: torch.device = CPU, margin_step: int = 0
) -> View:
    """Without a template, the field is centred on the body. With a `margin_step`, it is widened to the body's edge."""
    warnings, placed = [], None
    if template is None:
        grid = _centred(scan.suv, field)
    else:
        grid, fit = template.place(own := sketch(scan, template.use_ct), field.shape)
        placed = own, fit
        if not fit.is_sound:
            warnings.append(
                f"Its anatomy is too short or too unlike the training scans' to be registered (agreement "
                f"{fit.agreement:.2f}). Check its coverage and orientation."
            )
    if margin_step:
        own = placed[0] if placed else sketch(scan, use_ct=False)
        grid = _widened(grid, own.points_mm(own.body), margin_step)
    ct = None if scan.ct is None else onto(Volume(scan.ct, scan.suv.affine), grid, AIR_HU, place)
    return View(grid, onto(scan.suv, grid, 0, place).clamp(min=0), ct, warnings, placed)


def to_scan(maps: Tensor, seen: Grid, scan: Grid, planes: slice = slice(0, None)) -> tuple[np.ndarray, np.ndarray]:
    """These `planes` of `maps` (channel, *seen.shape) on the scan's own grid, and which of its voxels they cover."""
    maps = maps[..., planes]
    seen = _moved(seen, (0, 0, planes.start), maps.shape[1:])
    values, covered = warp(maps.float(), np.linalg.inv(seen.affine) @ scan.affine, scan.shape)
    return values.cpu().numpy(), covered.cpu().numpy()
