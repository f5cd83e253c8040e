"""From a map to a mask of lesions, and their figures."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage

from dist_ad.evaluation.calibration import LADDER
from dist_ad.evaluation.metrics import dice
from dist_ad.imaging.volume import Volume, transform
from dist_ad.pet.settings import Growing

if TYPE_CHECKING:
    from torch import Tensor

TOUCHING = np.ones((3, 3, 3), bool)
#: The radius of SUVpeak's sphere of 1 ml.
PEAK_RADIUS_MM = (3000 / (4 * np.pi)) ** (1 / 3)
#: A threshold that gives a scan more detections than this to grow is of no use, and nor is any lower one.
MOST_DETECTIONS = 500
#: Nor is one at which a mask that keeps large detections whole has this much more than thrice the true volume.
MOST_EXCESS_ML = 2000
#: A detection is sure if some voxel has these odds of being lesion.
SURE_ODDS = 20
COLUMNS = ("lesion", "suv_max", "suv_mean", "suv_peak", "volume_ml", "tlg", "x_mm", "y_mm", "z_mm", "score")

Box = tuple[slice, ...]


def widen(box: Box, margins: Sequence[int]) -> Box:
    return tuple(slice(max(0, part.start - by), part.stop + by) for part, by in zip(box, margins, strict=True))


def as_peaks[Array: (np.ndarray, "Tensor")](uptake: Array, growing: Growing) -> Array:
    """How high a lesion reaches whose top lies in each voxel.

    Along each axis, averaging over a voxel takes 1/24 of the second difference from a smooth top, and lying off the
    voxel's centre takes as much again on average. So the highest voxel is too low, and the contour too wide.
    """
    if growing.peak == "voxel":
        return uptake
    uptake = uptake.clip(min=0)
    peaks = uptake + 0
    for axis in range(3):
        along = uptake.swapaxes(0, axis)
        peaks.swapaxes(0, axis)[1:-1] += (2 * along[1:-1] - along[:-2] - along[2:]) / 12
    return peaks


def crossing(log_odds: np.ndarray, planes: slice, even_odds: float) -> np.ndarray:
    """The detections that are sure within `planes` and reach below them, each with a rim for its outline."""
    parts, _ = ndimage.label(log_odds > even_odds)
    sure = parts[..., planes][log_odds[..., planes] > even_odds + math.log(SURE_ODDS)]
    below = parts[..., : planes.start]
    chosen = np.isin(parts, np.intersect1d(sure, below[below > 0]))
    chosen = ndimage.maximum_filter(chosen, 7) if chosen.any() else chosen
    chosen[..., planes.stop :] = False
    return chosen


def _whole(seed: np.ndarray, unusual: np.ndarray, spacing_mm: np.ndarray, diameter_mm: float) -> np.ndarray:
    """A detection with its hollows, if a ball fits into that, and otherwise nothing.

    A necrotic core is a hollow that the detection encloses in two of the three planes, or an unusual one that is too
    narrow for the ball to enter.
    """
    depth_mm, radius_mm = partial(ndimage.distance_transform_edt, sampling=spacing_mm), diameter_mm / 2
    rims = np.ceil(radius_mm / spacing_mm).astype(int) + 1
    closed = depth_mm(depth_mm(~np.pad(seed, [(rim, rim) for rim in rims])) <= radius_mm) > radius_mm
    seed = seed | (closed[*map(slice, rims, -rims)] & unusual)
    planes = (np.take(ndimage.generate_binary_structure(3, 1), [1], axis) for axis in range(3))
    filled = np.sum([ndimage.binary_fill_holes(seed, plane) for plane in planes], axis=0) >= 2
    return filled & (2 * depth_mm(np.pad(filled, 1)).max() - spacing_mm.min() >= diameter_mm)


def _grow(
    detections: np.ndarray, score: np.ndarray, threshold: float, suv: Volume, healed: np.ndarray, growing: Growing
) -> np.ndarray:
    if growing.basis == "none":
        return detections > 0
    mask = np.zeros(detections.shape, bool)
    spacing_mm, least = suv.grid.spacing_mm, growing.share_of_threshold * threshold
    reach = np.ceil(growing.reach_mm / spacing_mm - 1e-3).astype(int).tolist()
    for number, tight in enumerate(ndimage.find_objects(detections), 1):
        # A fraction of the peak would keep only the hottest part of a large, uneven tumour.
        if growing.whole_from_mm and (spacing_mm * mask[tight].shape).min() >= growing.whole_from_mm:
            mask[tight] |= _whole(detections[tight] == number, score[tight] >= least, spacing_mm, growing.whole_from_mm)
        box = widen(tight, reach)
        seed = detections[box] == number
        uptake = suv.voxels[box] - healed[box] if growing.basis == "excess" else suv.voxels[box]
        peak = uptake[seed].max()
        if peak <= 0:
            mask[box] |= seed
            continue
        level = min(peak, growing.share_of_peak * as_peaks(uptake, growing)[seed].max())
        regions, count = ndimage.label((uptake >= level) & (score[box] >= least))
        reached = np.zeros(count + 1, bool)
        reached[regions[seed]] = True
        reached[0] = False
        mask[box] |= reached[regions]
    return mask


def segment(score: np.ndarray, threshold: float, suv: Volume, healed: np.ndarray, growing: Growing) -> np.ndarray:
    """Each detection becomes the connected voxels around it that reach a fraction of its peak."""
    return _grow(ndimage.label(score > threshold, TOUCHING)[0], score, threshold, suv, healed, growing)


def dice_by_threshold(
    score: np.ndarray, suv: Volume, healed: np.ndarray, growing: Growing, truth: np.ndarray
) -> np.ndarray:
    """The final mask's Dice at each rung of LADDER, for a scan with lesions."""
    if growing.basis == "none":
        relevant = truth | (score > float(LADDER[0]))
        score, truth = score[relevant], truth[relevant]
        return np.array([dice(score > level, truth) for level in LADDER.tolist()])
    values = np.zeros(len(LADDER))
    for rung in np.flatnonzero(score.max() > LADDER)[::-1]:
        detections, count = ndimage.label(score > float(LADDER[rung]), TOUCHING)
        if count > MOST_DETECTIONS:
            break
        values[rung] = dice(mask := _grow(detections, score, float(LADDER[rung]), suv, healed, growing), truth)
        if growing.whole_from_mm and (mask.sum() - 3 * truth.sum()) * suv.grid.voxel_ml > MOST_EXCESS_ML:
            break
    return values


def _sphere(spacing_mm: np.ndarray, subdivisions: int = 7) -> np.ndarray:
    """The fraction of each voxel that lies in 1 ml around the middle one's centre."""
    halves = np.ceil(PEAK_RADIUS_MM / spacing_mm - 0.5).astype(int)
    within = (np.arange(subdivisions) + 0.5) / subdivisions - 0.5
    axes = [(np.arange(-h, h + 1)[:, None] + within).ravel() * mm for h, mm in zip(halves, spacing_mm, strict=True)]
    x, y, z = np.ix_(*axes)
    inside = x**2 + y**2 + z**2 <= PEAK_RADIUS_MM**2
    return inside.reshape([n for half in halves for n in (2 * half + 1, subdivisions)]).mean((1, 3, 5))


def numbered(mask: np.ndarray, score: np.ndarray) -> np.ndarray:
    """The connected parts of `mask`, from 1 for that with the highest score."""
    parts, count = ndimage.label(mask, TOUCHING)
    peaks = np.zeros(count)
    np.maximum.at(peaks, parts[mask] - 1, score[mask])
    return np.append(0, 1 + (-peaks).argsort(kind="stable").argsort()).astype(parts.dtype)[parts]


def measure(mask: np.ndarray, suv: Volume, score: np.ndarray) -> list[dict[str, float]]:
    """A row of COLUMNS for each connected part of `mask`, the highest score first."""
    lesions = numbered(mask, score)
    sphere, rows = _sphere(suv.grid.spacing_mm), []
    for number, tight in enumerate(ndimage.find_objects(lesions), 1):
        box = widen(tight, [side // 2 for side in sphere.shape])
        inside, uptake = lesions[box] == number, suv.voxels[box].astype(float)
        sums, weights = (ndimage.correlate(x, sphere, mode="constant")[inside] for x in (uptake, np.ones_like(uptake)))
        volume_ml, mean = inside.sum() * suv.grid.voxel_ml, uptake[inside].mean()
        centre = transform(suv.affine, np.argwhere(inside).mean(0) + [part.start for part in box])
        figures = (uptake[inside].max(), mean, (sums / weights).max(), volume_ml, mean * volume_ml, *centre)
        values = (*figures, score[box][inside].max())
        rows.append({name: round(float(value), 4) for name, value in zip(COLUMNS[1:], values, strict=True)})
    return [{"lesion": n} | row for n, row in enumerate(rows, 1)]


def as_edited(mask: Volume, table: Sequence[dict[str, Any]]) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The rows for a mask that may have been edited since `table` was measured, and each row's voxels, from 1.

    A lesion keeps its number. One that has changed keeps only the figures that need no SUV, and a new one comes last.
    """
    parts, count = ndimage.label(mask.voxels, TOUCHING)
    place = ("volume_ml", "x_mm", "y_mm", "z_mm")
    unclaimed, rows, changed = list(table), {}, {}
    for part, box in enumerate(ndimage.find_objects(parts), 1):
        points = transform(mask.affine, np.argwhere(parts[box] == part) + np.array([side.start for side in box]))
        figures = np.array([len(points) * mask.grid.voxel_ml, *points.mean(0)])
        same = [row for row in unclaimed if np.allclose([row[key] for key in place], figures, 1e-5, 2e-3)]
        if same:
            rows[part] = unclaimed.pop(unclaimed.index(same[0]))
        else:
            changed[part] = points, dict(zip(place, figures.round(4).tolist(), strict=True))
    new_numbers = itertools.count(max((row["lesion"] for row in table), default=0) + 1)
    for part, (points, measured) in sorted(changed.items(), key=lambda item: -len(item[1][0])):
        # It is an earlier lesion if it comes within that one's radius of its centre.
        reach = [(np.linalg.norm(points - [row[key] for key in place[1:]], axis=1).min(), row) for row in unclaimed]
        near = [(mm, row) for mm, row in reach if mm <= PEAK_RADIUS_MM * row["volume_ml"] ** (1 / 3)]
        earlier = unclaimed.pop(unclaimed.index(min(near, key=lambda pair: pair[0])[1])) if near else None
        number = earlier["lesion"] if earlier else next(new_numbers)
        rows[part] = dict.fromkeys(COLUMNS) | measured | {"lesion": number, "added": not earlier}
    order = sorted(rows, key=lambda part: rows[part]["lesion"])
    ranks = np.zeros(count + 1, parts.dtype)
    ranks[order] = range(1, count + 1)
    return ranks[parts], [rows[part] for part in order]


def match(mask: np.ndarray, truth: np.ndarray, suv: Volume) -> tuple[list[dict[str, float]], int]:
    """The true lesions, each found if `mask` meets it, and the number of parts of `mask` that meet none."""
    (lesions, _), (parts, count) = ndimage.label(truth, TOUCHING), ndimage.label(mask, TOUCHING)
    rows = []
    for number, box in enumerate(ndimage.find_objects(lesions), 1):
        inside = lesions[box] == number
        figures = {"volume_ml": inside.sum() * suv.grid.voxel_ml, "suv_max": max(0, suv.voxels[box][inside].max())}
        rows.append({key: round(float(x), 4) for key, x in figures.items()} | {"found": int(mask[box][inside].any())})
    return rows, int(count) - len(np.unique(parts[mask & truth]))
