"""Stacks a DICOM series' slices, or a multi-frame file's frames, into a volume."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset
from scipy import ndimage

from dist_ad.errors import UserError, reading
from dist_ad.imaging.dicom import frame_headers, read_dataset
from dist_ad.imaging.volume import LPS_TO_RAS, Volume, check_size, transform

#: How far a slice may lie from an even stack, as a fraction of the slice spacing.
SPACING_TOLERANCE = 0.1
#: An uneven series is not interpolated over more than this.
MOST_GAP_MM = 20


def _frames(path: Path, files: int) -> Iterator[tuple[Dataset, np.ndarray]]:
    dataset = read_dataset(path)
    count = int(dataset.get("NumberOfFrames") or 1)
    check_size((dataset.Columns, dataset.Rows, files * count), path, bytes_each=8)
    stored = dataset.pixel_array.reshape(count, dataset.Rows, dataset.Columns)
    del dataset.PixelData
    dataset.pixel_array_options()  # Lets go of the decoded copy.
    if "PerFrameFunctionalGroupsSequence" in dataset:
        return zip(frame_headers(dataset), stored, strict=True)
    if count > 1:
        raise UserError(f"{path} holds many frames, and does not say where each lies.")
    return iter([(dataset, stored[0])])


def _scaling(header: Dataset) -> tuple[float, float]:
    # Only an Enhanced file's frame has the first pair, which leads to the units that it states.
    prefix = "RealWorldValue" if "RealWorldValueSlope" in header and "Units" not in header else "Rescale"
    slope, intercept = header.get(f"{prefix}Slope"), header.get(f"{prefix}Intercept")
    return 1.0 if slope is None else float(slope), float(intercept or 0)


class _Slice(NamedTuple):
    position: np.ndarray
    #: The steps from one column to the next and from one row to the next, in millimetres: (3, 2).
    steps: np.ndarray
    stored: np.ndarray
    header: Dataset
    slope: float
    intercept: float

    def fill(self, target: np.ndarray) -> np.ndarray:
        np.multiply(self.stored, np.float32(self.slope), out=target, dtype=np.float32)
        target += np.float32(self.intercept)
        return target

    def is_like(self, other: "_Slice") -> bool:
        tolerance = 1e-3 * np.linalg.norm(other.steps, axis=0).max()
        return self.stored.shape == other.stored.shape and abs(self.steps - other.steps).max() <= tolerance


def _normal(one: _Slice) -> np.ndarray:
    return (normal := np.cross(*one.steps.T)) / np.linalg.norm(normal)


def _slices(files: Sequence[Path]) -> Iterator[_Slice]:
    for path in files:
        with reading(path, "DICOM image"):
            for header, stored in _frames(path, len(files)):
                directions = np.array(header.ImageOrientationPatient, float).reshape(2, 3).T
                steps = directions * np.array(header.PixelSpacing, float)[::-1]
                if not np.linalg.norm(np.cross(*steps.T)) > 1e-6:
                    raise UserError(f"{path} states no usable PixelSpacing or ImageOrientationPatient.")
                yield _Slice(np.array(header.ImagePositionPatient, float), steps, stored, header, *_scaling(header))


def _placed(slices: Sequence[_Slice], heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An even stack at the finer of their usual spacings and on the widest plane, with its affine."""
    widest = max(slices, key=lambda one: np.linalg.norm(np.cross(*one.steps.T)) * one.stored.size)
    count = round(np.ptp(heights) / max(0.5, np.quantile(np.diff(heights), 0.1))) + 1
    check_size((*widest.stored.shape, count), "The series, once evenly spaced,", bytes_each=8)
    normal, levels = _normal(widest), np.linspace(heights[0], heights[-1], count)
    corner = widest.position + (heights[0] - widest.position @ normal) * normal
    voxels = np.zeros((count, *widest.stored.shape), np.float32)
    for number, one in enumerate(slices):
        values, to_own = one.fill(np.empty(one.stored.shape, np.float32)), np.linalg.pinv(one.steps)[::-1]
        offset = to_own @ (corner - one.position)
        if not one.is_like(widest) or abs(offset).max() > 0.01:
            matrix = to_own @ widest.steps[:, ::-1]
            values = ndimage.affine_transform(values, matrix, offset, voxels.shape[1:], order=1, cval=values.min())
        weights = np.interp(levels, heights, np.arange(len(slices)) == number)
        for level in np.flatnonzero(weights):
            voxels[level] += np.float32(weights[level]) * values
    return voxels, np.column_stack([widest.steps, normal * (levels[1] - levels[0]), corner])


def read_series(files: Sequence[Path], may_be_uneven: bool = False) -> tuple[Volume, list[Dataset]]:
    """The rescaled voxels as (column, row, slice), and each slice's header, ordered by position.

    A series that is only to be resampled `may_be_uneven`. Its images across the main direction are then left out.
    """
    slices, folder = list(_slices(files)), files[0].parent
    if may_be_uneven:
        main = Counter(tuple(_normal(one).round(2)) for one in slices).most_common(1)[0][0]
        slices = [one for one in slices if abs(_normal(one) @ main) > 0.99 * np.linalg.norm(main)]
    if len(slices) < 2:
        raise UserError(f"The series in {folder} has one slice, and a volume is needed.")
    if not (are_alike := all(one.is_like(slices[0]) for one in slices)) and not may_be_uneven:
        raise UserError(f"The slices in {folder} differ in size, spacing or direction.")
    normal = _normal(slices[0])
    slices.sort(key=lambda one: float(one.position @ normal))
    positions = np.array([one.position for one in slices])
    is_new = np.diff(heights := positions @ normal, prepend=-np.inf) > 0.01
    if (copies := len(slices) / is_new.sum()) > 1 and not may_be_uneven and copies.is_integer():
        raise UserError(
            f"The series in {folder} is dynamic or gated, with {copies:.0f} images at each position, and one static "
            "volume is needed. Export one late frame, or a sum of such frames."
        )
    step, affine = (positions[-1] - positions[0]) / (len(slices) - 1), np.eye(4)
    drift = positions - positions[0] - np.arange(len(slices))[:, None] * step
    if are_alike and abs(drift).max() < SPACING_TOLERANCE * float(step @ normal):
        affine[:3] = np.column_stack([slices[0].steps, step, positions[0]])
        voxels = np.empty((len(slices), *slices[0].stored.shape), np.float32)
        for one, target in zip(slices, voxels, strict=True):
            one.fill(target)
    elif may_be_uneven and is_new.sum() > 1 and np.diff(heights).max() <= MOST_GAP_MM:
        slices = [one for one, new in zip(slices, is_new, strict=True) if new]
        voxels, affine[:3] = _placed(slices, heights[is_new])
    else:
        apart = f"{np.diff(heights).min():.2f} to {np.diff(heights).max():.2f} mm apart"
        raise UserError(f"The slices in {folder} lie {apart}: one is missing or repeated.")
    return Volume(voxels.transpose(2, 1, 0), LPS_TO_RAS @ affine), [one.header for one in slices]


def planes_of(volume: Volume, headers: Sequence[Dataset]) -> np.ndarray:
    """Where each slice really lies along the volume's last axis, in voxels."""
    positions = np.array([header.ImagePositionPatient for header in headers], float)
    return transform(np.linalg.inv(volume.affine) @ LPS_TO_RAS, positions)[:, 2]
