"""Writes numbered lesions as a DICOM SEG on the series that they were found in."""

from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import dcmread
from pydicom.sr.codedict import codes

from dist_ad import __version__
from dist_ad.errors import UserError
from dist_ad.files import replacing
from dist_ad.imaging.dicom import OUR_NAME, frame_headers
from dist_ad.imaging.dicom_volume import LPS_TO_RAS
from dist_ad.imaging.volume import Volume, transform

#: The standard requires these, and lets them be empty. Anonymisers remove them.
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "ReferringPhysicianName"),
    *("StudyID", "StudyDate", "StudyTime"),
)
SERIES_NUMBER = 9901


def _segment(number: int, label: str) -> hd.seg.SegmentDescription:
    method = hd.AlgorithmIdentificationSequence(OUR_NAME, codes.DCM.ArtificialIntelligence, __version__)
    category = codes.SCT.MorphologicallyAbnormalStructure
    return hd.seg.SegmentDescription(number, label, category, codes.SCT.Lesion, "AUTOMATIC", method)


def write_seg(path: Path, lesions: Volume, series: Sequence[Path], model: str) -> None:
    """`lesions` is on the series' own grid, and numbers them from 1."""
    sources = [dcmread(file, stop_before_pixels=True, force=True) for file in series]
    column_mm, row_mm, slice_mm = lesions.grid.spacing_mm.round(6).tolist()
    measures = hd.PixelMeasuresSequence((row_mm, column_mm), slice_mm, slice_mm)
    for source in sources:
        for keyword in MAY_BE_EMPTY:
            source.setdefault(keyword, "")
        # highdicom copies these, and the slices' positions are more to be trusted.
        source.SliceThickness = slice_mm
        for shared in source.get("SharedFunctionalGroupsSequence", []):
            shared.PixelMeasuresSequence = measures
    positions = [frame.ImagePositionPatient for source in sources for frame in frame_headers(source)]
    planes = transform(np.linalg.inv(lesions.affine) @ LPS_TO_RAS, np.array(positions, float))[:, 2].round().astype(int)
    # A SEG needs one segment, which is empty where nothing was found.
    count = int(lesions.voxels.max())
    labels = [f"Lesion {number}" for number in range(1, count + 1)] or ["Lesions: none found"]
    try:
        seg = hd.seg.Segmentation(
            sources,
            lesions.voxels.T[planes].astype(np.uint16),
            "BINARY",
            [_segment(*numbered) for numbered in enumerate(labels, 1)],
            series_instance_uid=hd.UID(),
            series_number=SERIES_NUMBER,
            sop_instance_uid=hd.UID(),
            instance_number=1,
            manufacturer=OUR_NAME,
            manufacturer_model_name=OUR_NAME,
            software_versions=__version__,
            device_serial_number=model,
            pixel_measures=measures,
            omit_empty_frames=count > 0,
            series_description="Unusual uptake. Research use only",
        )
    except (AttributeError, ValueError, TypeError, KeyError) as error:
        # Other messages may quote a header's values.
        cause = f": {error}" if isinstance(error, AttributeError) else f" ({type(error).__name__})"
        raise UserError(f"The headers in {series[0].parent} are not fit for a DICOM SEG to refer to{cause}.") from error
    with replacing(path) as draft:
        seg.save_as(draft)
