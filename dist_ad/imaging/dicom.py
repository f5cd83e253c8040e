"""Reading DICOM files, and grouping them into series."""

import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from os.path import commonpath
from pathlib import Path
from typing import Any, BinaryIO, cast

import pydicom
from pydicom.dataset import Dataset
from pydicom.filereader import read_partial
from pydicom.tag import Tag
from pydicom.uid import JPEG2000TransferSyntaxes, JPEGLSTransferSyntaxes

from dist_ad.errors import UserError, reading
from dist_ad.imaging import identity
from dist_ad.imaging.archives import is_zip, members, on_disk, open_file
from dist_ad.progress import Progress

# Both quote odd values in their warnings, and those may be names or birth dates.
warnings.filterwarnings("ignore", module="pydicom|highdicom")

MANY_FILES = 5000
IMAGES, MASKS = ("PT", "CT"), ("RTSTRUCT", "SEG")
_IMAGE_TAGS = ["SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID", "Modality", "ImageType"]
_SERIES_TAGS = [*_IMAGE_TAGS, "StudyInstanceUID", "FrameOfReferenceUID", "ImageOrientationPatient"]
_SERIES_TAGS += [*identity.TAGS, "SeriesNumber", "SeriesDate", "StudyDate", "ManufacturerModelName"]
_SERIES_TAGS += ["SeriesType", "CorrectedImage", "AttenuationCorrected", "Units"]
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

    @cached_property
    def folder(self) -> Path:
        return Path(commonpath({file.parent for file in self.files}))

    def __str__(self) -> str:
        if len(self.files) == 1:
            return str(self.files[0])
        return f"{self.folder} (series {self.header.get('SeriesNumber') or self.uid}, {len(self.files)} files)"


def read_header(path: Path, tags: Sequence[str]) -> Dataset | None:
    """None for a file that is not DICOM, and is not named as if it were."""
    wanted = _numbers(tuple(tags))
    with open_file(path) as file:
        start = file.read(132)
        # Some systems leave out the preamble, and begin with the first group of tags.
        if start[128:] != b"DICM" and start[:2] != b"\x08\x00":
            if path.suffix.lower() in (".dcm", ".ima"):
                raise UserError(f"{path} is empty, or is not DICOM")
            return None
        file.seek(0)
        last = int(max(wanted))
        return read_partial(cast(BinaryIO, file), lambda tag, *_: int(tag) > last, force=True, specific_tags=wanted)


@cache
def _numbers(keywords: tuple[str, ...]) -> list[Any]:
    return [Tag(keyword) for keyword in keywords]


def has_burnt_in_text(header: Dataset) -> bool:
    return str(header.get("BurnedInAnnotation")).strip().upper().startswith("Y")


def read_dataset(path: Path) -> Dataset:
    with open_file(path) as file:
        dataset = pydicom.dcmread(file, force=True)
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


def _why_unused(header: Dataset) -> str | None:
    if (modality := header.get("Modality")) not in (*IMAGES, *MASKS):
        return f"It is DICOM of the modality {str(modality)[:16]}." if modality else "It is DICOM that holds no image."
    lists = [header.get(keyword) or () for keyword in ("ImageType", "SeriesType")]
    if any(kind in own for own in lists for kind in ("LOCALIZER", "MIP", "REPROJECTION")):
        return "It is a localiser or a projection."
    is_picture = str(header.get("SOPClassUID", "")).startswith(_SECONDARY_CAPTURE) or "SCREEN SAVE" in lists[0]
    return "It is a screen capture." if is_picture else None


def _counted(files: Sequence[Path]) -> Iterator[Path]:
    if len(files) < MANY_FILES:
        yield from files
        return
    with Progress("reading headers", len(files)) as progress:
        for path in files:
            yield path
            progress.advance()


def _unzipped(files: Sequence[Path], unused: dict[Path, str]) -> Iterator[Path]:
    for path in files:
        try:
            yield from members(path) if is_zip(path) or on_disk(path) != path else [path]
        except UserError as error:
            unused[path] = str(error)


def find_series(files: Sequence[Path]) -> tuple[list[Series], dict[Path, str]]:
    """The PET and CT series among `files` and in zips, each file of contours or segments, and why DICOM is left out."""
    found: dict[tuple[str, str], Series] = {}
    seen, unused = set(), dict[Path, str]()
    for path in _counted(list(_unzipped(files, unused))):
        try:
            with reading(path, "DICOM file"):
                if (header := read_header(path, _IMAGE_TAGS)) is None:
                    continue
                if reason := _why_unused(header):
                    unused[path] = reason
                    continue
                series, image = str(header.SeriesInstanceUID), str(header.get("SOPInstanceUID") or path)
                key = series, image if header.Modality in MASKS else ""
                # The rest of a header is the same throughout a series, and takes longer to read.
                own = found.get(key) or Series(cast(Dataset, read_header(path, _SERIES_TAGS)))
                if reason := None if own.files else _why_unused(own.header):
                    found[key], unused[path] = own, reason
        except UserError as error:
            unused[path] = str(error).replace(str(path), "It", 1)
            continue
        if (mark := hash((series, image))) in seen:
            unused[path] = "It is a second copy of an image."
        elif not reason:
            seen.add(mark)
            found.setdefault(key, own).files.append(path)
    return [series for series in found.values() if series.files], unused
