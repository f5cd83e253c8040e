"""Affine registration of a scan to a template, by its anatomy at low resolution. It needs no common coverage."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from dist_ad.imaging.resample import coarser, resample
from dist_ad.imaging.volume import Grid, Volume, transform
from dist_ad.ops.warp import sample
from dist_ad.pet.scan import BODY_SUV, Scan

STEP_MM = 15
#: The template's grid holds anyone from head to toe, and is centred on the origin.
TEMPLATE = Grid((48, 36, 160), np.diag([STEP_MM] * 3 + [1.0]))
TEMPLATE.affine[:3, 3] = -(np.array(TEMPLATE.shape) - 1) / 2 * STEP_MM
#: Uptake above this says nothing about where an organ is, and may be a lesion.
HIGHEST_SUV = 3
#: A difference in the sketch that counts half as much as the largest can.
TOLERANCE = 0.35
#: A shorter stretch of body cannot fix a scale or a tilt.
LEAST_LENGTH_MM = 250
LEAST_AGREEMENT = 0.6
SCALES = (0.5, 1.6)


@dataclass(frozen=True, eq=False)
class Sketch:
    """A scan's anatomy in coarse voxels: uptake, and density if there is a CT."""

    #: (channel, *grid)
    values: np.ndarray
    affine: np.ndarray
    body: np.ndarray

    def points_mm(self, chosen: np.ndarray) -> np.ndarray:
        return transform(self.affine, np.argwhere(chosen))

    @property
    def length_mm(self) -> float:
        return float(np.ptp(self.points_mm(self.body)[:, 2]))


@dataclass(frozen=True, eq=False)
class Fit:
    #: From the scan's millimetres to the template's.
    to_template: np.ndarray
    #: Their correlation where they overlap.
    agreement: float
    is_sound: bool


def sketch(scan: Scan, use_ct: bool) -> Sketch:
    suv = scan.suv.as_ras()
    grid = coarser(suv.grid, np.full(3, STEP_MM))
    uptake = resample(Volume(suv.voxels.clip(0, 2 * HIGHEST_SUV), suv.affine), grid)
    body = uptake > min(BODY_SUV, uptake.max() / 2)
    channels = [np.log1p(uptake.clip(max=HIGHEST_SUV))]
    if use_ct and scan.ct is not None:
        density = (resample(Volume(scan.ct, scan.suv.affine), grid) / 1000 + 1).clip(0, 1.3)
        # Without the couch.
        channels.append(density * ndimage.binary_dilation(body))
    smooth = ndimage.gaussian_filter(np.stack(channels), (0, 0.6, 0.6, 0.6), mode="nearest")
    return Sketch(smooth.astype(np.float32), grid.affine, body)


def at_template(volumes: Tensor, points_mm: Tensor) -> Tensor:
    indices = (points_mm - points_mm.new_tensor(TEMPLATE.affine[:3, 3])) / STEP_MM
    values, inside = sample(volumes, indices.view(-1, 1, *indices.shape[-2:]))
    return (values * inside).view(len(volumes), *points_mm.shape[:-1])


def _mismatch(differences: Tensor) -> Tensor:
    squares = differences.square().mean(0)
    return squares / (squares + TOLERANCE**2)


def at_heights(template: Tensor, points: Tensor, values: Tensor, heights: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """At each height, how many of up to `most` points overlap the template, and the sum of their mismatches."""
    few = slice(None, None, len(points) // most + 1)
    known, *expected = at_template(template, points[few] + heights[:, None, None] * torch.tensor([0, 0, 1]))
    theirs, ours = torch.stack(expected), values[:, None, few]
    counted = known * (torch.maximum(theirs[0], ours[0]) > BODY_SUV)
    return counted.sum(1), (counted * _mismatch(theirs - ours)).sum(1)


def _slide(template: Tensor, points: Tensor, values: Tensor) -> float:
    """The height at which most of the body matches. What falls beyond the template's coverage counts for nothing."""
    heights = torch.arange(-1500.0, 1501, STEP_MM)
    overlap, mismatch = at_heights(template, points, values, heights, 2500)
    # Some wide overlap must pass the bar, or an unusual scan would do best beside the template, and go unassessed.
    best_wide = (mismatch / overlap.clamp(min=1))[overlap >= overlap.max() / 2].min()
    bar = max(0.3, float(best_wide) + 0.05)
    return float(heights[(bar * overlap - mismatch).argmax()])


def _refine(template: Tensor, points: Tensor, values: Tensor, matrix: Tensor, stiffness: float) -> Tensor:
    """Gauss-Newton with robust weights, on `matrix` (3, 4). `stiffness` holds its linear part near the identity."""
    channels = len(values)
    slopes = torch.stack(torch.gradient(template[1:], spacing=STEP_MM, dim=(1, 2, 3)), 1).flatten(0, 1)
    stacked, identity = torch.cat([template, slopes]), torch.eye(3, 4)
    lever = torch.cat([points, torch.ones(len(points), 1)], 1)
    prior = torch.tensor([stiffness] * 3 + [0.0]).repeat(3).double() * len(points)
    for _ in range(30):
        known, expected, gradients = at_template(stacked, lever @ matrix.T).split([1, channels, 3 * channels])
        weights = known[0] * (1 - _mismatch(expected - values)).square()
        # A patient's overall uptake is not a matter of position.
        gain = (weights * expected[0] * values[0]).sum() / (weights * values[0].square()).sum().clamp(min=1e-6)
        errors = expected - torch.cat([values[:1] * gain.clamp(0.6, 1.6), values[1:]])
        jacobian = (gradients.view(channels, 3, -1).mT[..., None] * lever[:, None]).flatten(2).flatten(0, 1)
        weighted = jacobian.T * weights.repeat(channels)
        curvature = (weighted @ jacobian).double() + torch.diag(prior + 1e-6)
        pull = (weighted @ errors.flatten()).double() + prior * (matrix - identity).flatten()
        step = torch.linalg.solve(curvature, pull).view(3, 4).float()
        matrix = matrix - step
        if (lever[::50] @ step.T).abs().max() < 0.1:
            break
    return matrix


@torch.no_grad()
def register(scan: Sketch, template: Tensor, affine: bool = True) -> Fit:
    """`template` is (1 + channel, *TEMPLATE.shape): where it is known, then its sketch. Otherwise it only shifts."""
    channels = min(len(scan.values), len(template) - 1)
    near, centre = ndimage.binary_dilation(scan.body, iterations=2), scan.points_mm(scan.body).mean(0)
    # Every other voxel, like one colour of a chessboard.
    near &= (np.indices(near.shape).sum(0) % 2 == 0) | (near.sum() < 4000)
    points, values = torch.tensor(scan.points_mm(near) - centre).float(), torch.from_numpy(scan.values[:channels, near])
    template, start = template[: 1 + channels].float().cpu(), torch.eye(3, 4)
    start[2, 3] = _slide(template, points, values)
    is_long = scan.length_mm >= LEAST_LENGTH_MM
    matrix = _refine(template, points, values, start, 0.02 if affine and is_long else 1e4)
    scales = torch.linalg.svdvals(matrix[:, :3].nan_to_num())
    if not (is_plausible := bool(SCALES[0] < scales.min() and scales.max() < SCALES[1] and matrix[:, :3].det() > 0)):
        matrix = start
    known, *expected = at_template(template, points @ matrix[:, :3].T + matrix[:, 3])
    pair = torch.stack([torch.stack(expected), values])[..., known > 0.5].flatten(1)
    agreement = float(torch.corrcoef(pair)[0, 1].nan_to_num()) if pair.shape[1] > 2 else 0.0
    to_template = np.vstack([matrix.double().numpy(), [0, 0, 0, 1]])
    to_template[:3, 3] -= to_template[:3, :3] @ centre
    return Fit(to_template, agreement, is_long and is_plausible and agreement >= LEAST_AGREEMENT)
