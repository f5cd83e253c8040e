"""Writes numbered lesions as a DICOM SEG on the series that they were found in."""

import hashlib
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset, dcmread
from pydicom.sr.codedict import codes

from dist_ad import __version__
from dist_ad.errors import UserError
from dist_ad.files import replacing
from dist_ad.imaging.archives import open_file
from dist_ad.imaging.dicom import OUR_NAME, frame_headers
from dist_ad.imaging.volume import LPS_TO_RAS, Volume, transform

#: The standard requires these in these forms, and lets them be empty. Anonymisers remove them, or put in anything.
MAY_BE_EMPTY = {
    **dict.fromkeys(("PatientID", "PatientName", "AccessionNumber", "ReferringPhysicianName", "StudyID"), ".*"),
    **dict.fromkeys(("PatientBirthDate", "StudyDate"), r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"),
    "StudyTime": r"\d\d(\d\d(\d\d(\.\d+)?)?)?",
    "PatientSex": "[MFO]",
}
SERIES_NUMBER = 9901
PREAMBLE_BYTES = 128


def _segment(number: int, label: str, origin: str) -> hd.seg.SegmentDescription:
    method = hd.AlgorithmIdentificationSequence(OUR_NAME, codes.DCM.ArtificialIntelligence, __version__)
    category = codes.SCT.MorphologicallyAbnormalStructure
    return hd.seg.SegmentDescription(
        number, label, category, codes.SCT.Lesion, origin, None if origin == "MANUAL" else method
    )


def _header(path: Path) -> Dataset:
    with open_file(path) as file:
        return dcmread(file, stop_before_pixels=True, force=True)


def _tidy(source: Dataset, measures: hd.PixelMeasuresSequence, orientation: Sequence[float]) -> None:
    """highdicom copies these facts, and refuses what departs from the standard. The geometry is the one measured."""
    source.decode()
    source.SpecificCharacterSet = "ISO_IR 192"
    for keyword, form in MAY_BE_EMPTY.items():
        if keyword not in source or not re.fullmatch(form, str(source.get(keyword) or "")):
            setattr(source, keyword, "")
    source.SliceThickness = source.SpacingBetweenSlices = measures[0].SliceThickness
    source.ImageOrientationPatient = list(orientation)
    for shared in source.get("SharedFunctionalGroupsSequence", []):
        shared.PixelMeasuresSequence = measures
        shared.PlaneOrientationSequence = hd.PlaneOrientationSequence("PATIENT", orientation)


def _sealed(content: bytes) -> bytes:
    """With a digest of the rest in its preamble, which is the writer's to fill."""
    rest = content[PREAMBLE_BYTES:]
    return hashlib.sha256(rest).hexdigest().encode().ljust(PREAMBLE_BYTES, b"\0") + rest


def is_as_written(path: Path) -> bool:
    return (content := path.read_bytes()) == _sealed(content)


def write_seg(path: Path, lesions: Volume, segments: Mapping[str, str], series: Sequence[Path], model: str) -> None:
    """`lesions` is on the series' own grid, and numbers `segments` from 1. Those say by label how each was drawn."""
    sources, folder = list(map(_header, series)), series[0].parent
    if sources[1:] and "PerFrameFunctionalGroupsSequence" in sources[0]:
        raise UserError(f"The series in {folder} is in several multi-frame files, and a SEG can be made for one alone.")
    for key in ("FrameOfReferenceUID", "StudyInstanceUID", "SOPInstanceUID"):
        if not sources[0].get(key):
            raise UserError(f"The series in {folder} has no {key}, by which a SEG would refer to it.")
    column_mm, row_mm, slice_mm = lesions.grid.spacing_mm.round(6).tolist()
    measures = hd.PixelMeasuresSequence((row_mm, column_mm), slice_mm, slice_mm)
    frames = [frame for source in sources for frame in frame_headers(source)]
    for source in sources:
        _tidy(source, measures, list(frames[0].ImageOrientationPatient))
    positions = [frame.ImagePositionPatient for frame in frames]
    planes = transform(np.linalg.inv(lesions.affine) @ LPS_TO_RAS, np.array(positions, float))[:, 2].round().astype(int)
    try:
        seg = hd.seg.Segmentation(
            sources,
            lesions.voxels.T[planes].astype(np.uint16),
            "BINARY",
            [_segment(number, *segment) for number, segment in enumerate(segments.items(), 1)],
            series_instance_uid=hd.UID(),
            series_number=SERIES_NUMBER,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer=OUR_NAME,
            manufacturer_model_name=OUR_NAME,
            software_versions=__version__,
            device_serial_number=model,
            pixel_measures=measures,
            omit_empty_frames=bool(lesions.voxels.any()),
            series_description="Unusual uptake. Research use only",
        )
    except (AttributeError, ValueError, TypeError, KeyError) as error:
        # Other messages may quote a header's values.
        cause = f": {error}" if isinstance(error, AttributeError) else f" ({type(error).__name__})"
        raise UserError(f"The headers in {folder} are not fit for a DICOM SEG to refer to{cause}.") from error
    seg.save_as(content := io.BytesIO())
    with replacing(path) as draft:
        draft.write_bytes(_sealed(content.getvalue()))
