"""Reading DICOM files, and grouping them into series."""

import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from os.path import commonpath
from pathlib import Path

import pydicom
from pydicom.dataset import Dataset
from pydicom.misc import is_dicom
from pydicom.uid import JPEG2000TransferSyntaxes, JPEGLSTransferSyntaxes

from dist_ad.errors import UserError, log, reading
from dist_ad.imaging import identity
from dist_ad.progress import Progress

# Both quote odd values in their warnings, and those may be names or birth dates.
warnings.filterwarnings("ignore", module="pydicom|highdicom")

MANY_FILES = 5000
IMAGES, MASKS = ("PT", "CT"), ("RTSTRUCT", "SEG")
_SERIES_TAGS = ["SeriesInstanceUID", "StudyInstanceUID", "SOPInstanceUID", "SOPClassUID", "FrameOfReferenceUID"]
_SERIES_TAGS += [*identity.TAGS, "SeriesNumber", "SeriesDate", "StudyDate", "Modality", "ManufacturerModelName"]
_SERIES_TAGS += ["ImageType", "SeriesType", "CorrectedImage", "AttenuationCorrected", "Units"]
_SERIES_TAGS += ["ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence"]
#: The ManufacturerModelName of the files that we write.
OUR_NAME = "dist_ad"
#: Screen captures, such as dose reports and fused views, which carry the modality of their study.
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"


@dataclass(eq=False)
class Series:
    #: The identifying tags of the first file.
    header: Dataset
    files: list[Path] = field(default_factory=list)

    @property
    def modality(self) -> str:
        return str(self.header.Modality)

    @property
    def uid(self) -> str:
        return str(self.header.SeriesInstanceUID)

    @property
    def folder(self) -> Path:
        return Path(commonpath({file.parent for file in self.files}))

    def __str__(self) -> str:
        if len(self.files) == 1:
            return str(self.files[0])
        return f"{self.folder} (series {self.header.get('SeriesNumber') or self.uid}, {len(self.files)} files)"


def read_header(path: Path, tags: Sequence[str]) -> Dataset | None:
    """None for a file that is not DICOM, and is not named as if it were."""
    has_preamble, named = is_dicom(path), path.suffix.lower() in (".dcm", ".ima")
    if not has_preamble:
        with path.open("rb") as file:
            # Some systems leave out the preamble, and begin with the first group of tags.
            if file.read(2) != b"\x08\x00":
                if named:
                    raise UserError(f"{path} is empty, or is not DICOM")
                return None
    return pydicom.dcmread(path, stop_before_pixels=True, specific_tags=list(tags), force=True)


def has_burnt_in_text(header: Dataset) -> bool:
    return str(header.get("BurnedInAnnotation")).strip().upper().startswith("Y")


def read_dataset(path: Path) -> Dataset:
    dataset = pydicom.dcmread(path, force=True)
    # Text may lie anywhere, even on the anatomy, so no way of erasing it is sure.
    if has_burnt_in_text(dataset):
        raise UserError(
            f"{path} says that text is burnt into its pixels (BurnedInAnnotation), which may name the patient. "
            "Export it without annotations, or erase the text and set that tag to NO."
        )
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian).value
    # GDCM, which pydicom would try first, can end the process on a damaged file. It is left with plain JPEG.
    if syntax in JPEG2000TransferSyntaxes or syntax in JPEGLSTransferSyntaxes:
        dataset.pixel_array_options(decoding_plugin="pyjpegls" if syntax in JPEGLSTransferSyntaxes else "pylibjpeg")
    return dataset


def frame_headers(dataset: Dataset) -> Iterator[Dataset]:
    """Each frame's facts under the keywords of a single-frame image, out of a multi-frame file's functional groups."""
    shared = dataset.get("SharedFunctionalGroupsSequence") or []
    common = {element.tag: element for element in dataset if element.tag.group not in (0x5200, 0x7FE0)}
    for own in dataset.get("PerFrameFunctionalGroupsSequence") or [Dataset()]:
        header = Dataset({tag: copy(element) for tag, element in common.items()})
        for group in (element for item in (*shared, own) for element in item if element.VR == "SQ" and element.value):
            header.update({element.tag: copy(element) for element in group.value[0]})
        yield header


def _is_wanted(header: Dataset) -> bool:
    is_picture = str(header.get("SOPClassUID", "")).startswith(_SECONDARY_CAPTURE)
    lists = [header.get(keyword) or () for keyword in ("ImageType", "SeriesType")]
    is_projection = any(kind in own for own in lists for kind in ("LOCALIZER", "MIP", "REPROJECTION", "SCREEN SAVE"))
    return header.get("Modality") in (*IMAGES, *MASKS) and not is_picture and not is_projection


def _counted(files: Sequence[Path]) -> Iterator[Path]:
    if len(files) < MANY_FILES:
        yield from files
        return
    with Progress("reading headers", len(files)) as progress:
        for path in files:
            yield path
            progress.advance()


def find_series(files: Sequence[Path]) -> list[Series]:
    """The PET and CT series among `files`, and each file of contours or segments. Second copies are left out."""
    found: dict[tuple[str, str], Series] = {}
    seen, copies = set(), []
    for path in _counted(files):
        try:
            with reading(path, "DICOM file"):
                if not (header := read_header(path, _SERIES_TAGS)) or not _is_wanted(header):
                    continue
                series, image = str(header.SeriesInstanceUID), str(header.get("SOPInstanceUID") or path)
        except UserError as error:
            log.warning(f"{error}; it is left out.")
            continue
        if (mark := hash((series, image))) in seen:
            copies.append(path)
            continue
        seen.add(mark)
        key = series, image if header.Modality in MASKS else ""
        found.setdefault(key, Series(header)).files.append(path)
    if copies:
        log.warning(f"{len(copies)} file(s) are second copies of an image, such as {copies[0]}. They are left out.")
    return list(found.values())
