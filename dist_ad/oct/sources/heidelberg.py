"""Reads every series and scan pattern of Heidelberg's E2E, VOL and XML exports.

eyepy's volumes refuse circles and stars, and need a fundus picture and layers. So only its parsers are used.
"""

import logging
import struct
from collections.abc import Collection, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

from dist_ad.errors import NotRead, UserError
from dist_ad.oct.scan import Spacing
from dist_ad.oct.sources.contents import Header, Stack, known_spacing
from dist_ad.oct.sources.limits import MOST_BYTES, MOST_METADATA_BYTES, check_file_size, check_shape
from dist_ad.oct.sources.pictures import check_picture

# It logs its doubts about layer segmentations, which are not used.
logging.getLogger("eyepy").setLevel(logging.CRITICAL)

HEIDELBERG = (".vol", ".e2e", ".xml")
EXPORTED_PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
VOL_HEADER_BYTES, CIRCLE, STAR = 2048, 2, 5
#: The types of an E2E file's records, and the kind of picture that is a B-scan.
E2E_PATIENT, E2E_PICTURE, E2E_B_SCAN = 9, 1 << 30, 35652097
E2E_RECORD_HEADER_BYTES = 60
#: Before it lie the patient's names and birth date, which are never parsed.
E2E_PATIENT_ID = slice(102, 127)


def _header(path: Path, counts: Sequence[int], patients: Collection[str | int | None]) -> Header:
    """A patient without an id is told from another by a number."""
    if not any(counts):
        raise NotRead("This Heidelberg export holds no B-scans, at most fundus pictures, so export an OCT series.")
    if len(patients) > 1:
        raise UserError(f"{path} holds the scans of {len(patients)} patients. Export each patient on their own.")
    patient = next((own for own in patients if isinstance(own, str)), None)
    return Header(sum(counts), patient, parts=tuple(counts) if len(counts) > 1 else ())


def _e2e_series(path: Path, reader: Any) -> tuple[list[list[Any]], set[str | int]]:
    """The records of the B-scans of each series that has any, and whose they are."""
    records, end = getattr(reader.file_hierarchy, "all_folders", []), path.stat().st_size - E2E_RECORD_HEADER_BYTES
    # eyepy stops without a word where a file was cut.
    if not records or any(record.start + record.size > end for record in records if record.type == E2E_PICTURE):
        raise EOFError("it ends before its last record")
    found, patients, shapes = [], set(), set()
    for series in reader.series:
        scans = []
        for _, part in sorted(series.slices.items()):
            for record in part.folders.get(E2E_PICTURE, []):
                reader.file_object.seek(record.start + E2E_RECORD_HEADER_BYTES)
                _, kind, _, rows, columns = struct.unpack("<5I", reader.file_object.read(20))
                if kind == E2E_B_SCAN:
                    scans.append(record)
                    shapes.add((rows, columns))
                    break
        if scans:
            found.append(scans)
            about = b"".join(record.get_bytes() for record in series.patient.folders.get(E2E_PATIENT, [])[:1])
            patients.add(about[E2E_PATIENT_ID].partition(b"\0")[0].decode("latin1").strip() or series.patient.id)
    for shape in shapes:
        check_shape(path, sum(map(len, found)), *shape)
    return found, patients


def _read_e2e(path: Path) -> Stack:
    from eyepy.core.utils import from_e2e_intensity
    from eyepy.io import HeE2eReader
    from eyepy.io.he.e2e_format import datacontainer_format

    frames = []
    with HeE2eReader(path) as reader:
        for record in (record for series in _e2e_series(path, reader)[0] for record in series):
            # A record's own `data` would keep its floats until the whole file is read.
            reader.file_object.seek(record.start)
            frames.append(from_e2e_intensity(datacontainer_format.parse_stream(reader.file_object).item.data))
    return Stack(frames)


def _vol_header(path: Path) -> Header:
    from eyepy.io.he.vol_reader import vol_format

    fields = [field.name for field in vol_format.subcons].index("patient_id") + 1
    own = type(vol_format)(*vol_format.subcons[:fields]).parse_file(path)
    pixels = own.n_bscans * 4 * own.size_x * own.size_y + own.size_x_slo * own.size_y_slo
    if VOL_HEADER_BYTES + pixels > path.stat().st_size:
        raise EOFError("it ends before its last B-scan")
    if own.n_bscans:
        check_shape(path, own.n_bscans, own.size_y, own.size_x)
    return _header(path, [own.n_bscans], [own.patient_id])


def _read_vol(path: Path) -> Stack:
    from eyepy.core.utils import from_vol_intensity
    from eyepy.io import HeVolReader

    own = HeVolReader(path).parsed_file
    spacing = known_spacing(own.scale_y, own.scale_x, None if own.scan_pattern in (CIRCLE, STAR) else own.distance)
    return Stack([from_vol_intensity(scan.data.copy()) for scan in own.bscans], spacing)


def is_heidelberg_export(xml: Path) -> bool:
    with xml.open("rb") as file:
        return b"<HEDX" in file.read(4096)


def _xml_series(path: Path) -> tuple[list[list[ElementTree.Element]], set[str | int]]:
    """The B-scans of each series that has any, and whose they are."""
    found, patients = [], set()
    for number, patient in enumerate(ElementTree.parse(path).iterfind(".//Patient")):
        for series in patient.iterfind(".//Series"):
            if scans := [image for image in series.iterfind("Image") if image.findtext("ImageType/Type") == "OCT"]:
                found.append(scans)
                patients.add(patient.findtext("PatientID") or number)
    return found, patients


def _xml_spacings(scans: Sequence[ElementTree.Element]) -> list[Spacing | None]:
    def numbers(*names: str) -> np.ndarray:
        texts = [[scan.findtext(f"OphthalmicAcquisitionContext/{name}") for name in names] for scan in scans]
        return np.array([[float(text or "nan") for text in own] for own in texts])

    scales = numbers("ScaleY", "ScaleX")
    starts, ends = (np.diff(numbers(f"{end}/Coord/X", f"{end}/Coord/Y"), axis=0) for end in ("Start", "End"))
    distances = np.sqrt((np.concatenate([starts, ends]) ** 2).sum(1))
    # From one B-scan of a star to the next, the two ends move in opposite directions. A circle has no end.
    if len(scans) > 1 and (starts * ends).sum() > 0:
        return [known_spacing(*scales[0], distances.mean())] * len(scans)  # type: ignore[call-arg]
    return [known_spacing(axial, lateral, None) for axial, lateral in scales]


def _read_xml(path: Path) -> Stack:
    from imageio.v3 import imread
    from skimage.util import img_as_ubyte

    series, frames = _xml_series(path)[0], []
    names = [PureWindowsPath(scan.findtext("ImageData/ExamURL", "")).name for scans in series for scan in scans]
    for picture in (path.parent / name for name in names):
        if not picture.is_file():
            raise UserError(f"{path} lists the B-scan {picture.name}, which is not beside it. Copy the whole export.")
        check_picture(picture, len(names))
        frames.append(img_as_ubyte(np.atleast_3d(imread(picture))[..., 0].copy()))
    spacings = [spacing for scans in series for spacing in _xml_spacings(scans)]
    return Stack(frames, spacings[0], spacings)


def heidelberg_header(path: Path) -> Header | None:
    """None for any other XML file."""
    suffix = path.suffix.lower()
    if suffix == ".xml" and not is_heidelberg_export(path):
        return None
    check_file_size(path, MOST_METADATA_BYTES if suffix == ".xml" else MOST_BYTES)
    if suffix == ".vol":
        return _vol_header(path)
    if suffix == ".xml":
        series, patients = _xml_series(path)
    else:
        from eyepy.io import HeE2eReader

        with HeE2eReader(path) as reader:
            series, patients = _e2e_series(path, reader)
    return _header(path, [len(scans) for scans in series], patients)


def read_heidelberg(path: Path) -> Stack:
    return {".e2e": _read_e2e, ".vol": _read_vol, ".xml": _read_xml}[path.suffix.lower()](path)
