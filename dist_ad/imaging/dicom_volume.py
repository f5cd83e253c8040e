"""Stacks a DICOM series' slices, or a multi-frame file's frames, into a volume."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from dist_ad.errors import UserError, reading
from dist_ad.imaging.dicom import frame_headers, read_dataset
from dist_ad.imaging.volume import Volume, check_size

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: How far a slice may lie from an even stack, as a fraction of the slice spacing.
SPACING_TOLERANCE = 0.1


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


def read_series(files: Sequence[Path]) -> tuple[Volume, list[Dataset]]:
    """The rescaled voxels as (column, row, slice), and each slice's header, ordered by position."""
    slices = []
    for path in files:
        with reading(path, "DICOM image"):
            for header, stored in _frames(path, len(files)):
                plane = np.array([*header.ImageOrientationPatient, *header.PixelSpacing, *stored.shape], float)
                slices.append((np.array(header.ImagePositionPatient, float), plane, stored, header, _scaling(header)))

    folder, plane_of_first = files[0].parent, slices[0][1]
    if len(slices) < 2:
        raise UserError(f"The series in {folder} has one slice, and a volume is needed.")
    if not all(np.allclose(item[1], plane_of_first, atol=1e-3) for item in slices):
        raise UserError(f"The slices in {folder} differ in size, spacing or direction.")
    along_row, along_column, (row_mm, column_mm) = plane_of_first[:3], plane_of_first[3:6], plane_of_first[6:8]
    normal = np.cross(along_row, along_column)
    if not min(row_mm, column_mm, np.linalg.norm(normal)) > 1e-3:
        raise UserError(f"The slices in {folder} state no usable PixelSpacing or ImageOrientationPatient.")
    slices.sort(key=lambda item: float(item[0] @ normal))

    positions = np.array([item[0] for item in slices])
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    drift = positions - positions[0] - np.arange(len(slices))[:, None] * step
    if not abs(drift).max() < SPACING_TOLERANCE * float(step @ normal):
        gaps = np.diff(positions @ normal)
        apart = f"{gaps.min():.2f} to {gaps.max():.2f} mm apart"
        raise UserError(f"The slices in {folder} lie {apart}: one is missing or repeated.")
    affine = np.eye(4)
    affine[:3] = np.column_stack([along_row * column_mm, along_column * row_mm, step, positions[0]])
    voxels = np.empty((len(slices), *slices[0][2].shape), np.float32)
    for target, (_, _, stored, _, (slope, intercept)) in zip(voxels, slices, strict=True):
        np.multiply(stored, np.float32(slope), out=target, dtype=np.float32)
        target += np.float32(intercept)
    return Volume(voxels.transpose(2, 1, 0), LPS_TO_RAS @ affine), [item[3] for item in slices]
