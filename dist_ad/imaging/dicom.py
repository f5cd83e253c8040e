"""Finding DICOM image series, and stacking their slices into a volume."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom
from pydicom.dataset import Dataset
from pydicom.misc import is_dicom

from dist_ad.errors import UserError, reading
from dist_ad.imaging.volume import Volume, check_size

log = logging.getLogger(__name__)
# pydicom quotes odd values in its warnings, and those may be names or birth dates.
warnings.filterwarnings("ignore", module="pydicom")

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: How far a slice may lie from an even stack, as a share of the slice spacing.
SPACING_TOLERANCE = 0.1
_SERIES_TAGS = [
    *("SeriesInstanceUID", "StudyInstanceUID", "SOPInstanceUID", "PatientID", "SeriesDate", "StudyDate"),
    *("Modality", "ImageType", "CorrectedImage", "Units"),
]


@dataclass
class Series:
    #: The identifying tags of the first file.
    header: Dataset
    files: list[Path] = field(default_factory=list)


def read_header(path: Path, tags: Sequence[str]) -> Dataset | None:
    """None for a file that is not DICOM, and is not named as if it were."""
    if is_dicom(path):
        return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(tags))
    if path.suffix.lower() in (".dcm", ".ima"):
        raise UserError(f"{path} is empty, or is not DICOM")
    return None


def read_dataset(path: Path) -> Dataset:
    return pydicom.dcmread(path)


def frame_headers(dataset: Dataset) -> Iterator[Dataset]:
    """Each frame's facts under the keywords of a single-frame image, out of a multi-frame file's functional groups."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    for own in dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]:
        header = Dataset({tag: dataset[tag] for tag in dataset.keys() if tag.group < 0x5200})  # noqa: SIM118
        for group in (element for item in (*shared, own) for element in item if element.VR == "SQ" and element.value):
            header.update(group.value[0])
        yield header


def find_series(files: Iterable[Path]) -> list[Series]:
    """Group the PET and CT images among `files` by series. Other files, and second copies of an image, are left out."""
    found: dict[str, Series] = {}
    seen = set()
    for path in files:
        try:
            with reading(path, "DICOM image"):
                header = read_header(path, _SERIES_TAGS)
                if (
                    not header
                    or header.get("Modality") not in ("PT", "CT")
                    or "LOCALIZER" in (header.get("ImageType") or ())
                ):
                    continue
                series, image = header.SeriesInstanceUID, header.get("SOPInstanceUID") or path
        except UserError as error:
            log.warning(f"{error}; it is left out.")
            continue
        if (series, image) not in seen:
            seen.add((series, image))
            found.setdefault(series, Series(header)).files.append(path)
    return list(found.values())


def read_series(files: Sequence[Path]) -> tuple[Volume, list[Dataset]]:
    """The rescaled voxels as (column, row, slice), and each slice's header, ordered by position."""
    slices = []
    for path in files:
        with reading(path, "DICOM image"):
            header = pydicom.dcmread(path)
            if int(header.get("NumberOfFrames") or 1) > 1:
                raise UserError(f"{path} holds many frames. Export the series as one file a slice, or as NIfTI.")
            check_size((header.Columns, header.Rows, len(files)), path)
            plane = [*header.ImageOrientationPatient, *header.PixelSpacing, header.Rows, header.Columns]
            slope, intercept = float(header.get("RescaleSlope", 1)), float(header.get("RescaleIntercept", 0))
            pixels = header.pixel_array.astype(np.float32) * np.float32(slope) + np.float32(intercept)
            del header.PixelData
            slices.append((np.array(header.ImagePositionPatient, float), np.array(plane, float), pixels, header))

    folder, plane_of_first = files[0].parent, slices[0][1]
    if len(slices) < 2:
        raise UserError(f"The series in {folder} has one slice, and a volume is needed.")
    if not all(np.allclose(item[1], plane_of_first, atol=1e-3) for item in slices):
        raise UserError(f"The slices in {folder} differ in size, spacing or direction.")
    along_row, along_column, (row_mm, column_mm) = plane_of_first[:3], plane_of_first[3:6], plane_of_first[6:8]
    normal = np.cross(along_row, along_column)
    slices.sort(key=lambda item: float(item[0] @ normal))

    positions = np.array([item[0] for item in slices])
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    drift = positions - positions[0] - np.arange(len(slices))[:, None] * step
    if not abs(drift).max() < SPACING_TOLERANCE * float(step @ normal):
        gaps = np.diff(positions @ normal)
        raise UserError(
            f"The slices in {folder} lie {gaps.min():.2f} to {gaps.max():.2f} mm apart: one is missing or repeated."
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([along_row * column_mm, along_column * row_mm, step, positions[0]])
    voxels = np.stack([item[2] for item in slices]).transpose(2, 1, 0)
    return Volume(voxels, LPS_TO_RAS @ affine), [item[3] for item in slices]
