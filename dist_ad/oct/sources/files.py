"""Reads B-scans and their masks from pictures, MetaImage, ophthalmic DICOM and Heidelberg files."""

import glob
import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from dist_ad.errors import UserError, reading
from dist_ad.oct.scan import Spacing
from dist_ad.oct.sources.greys import standardised, without_colour
from dist_ad.oct.sources.limits import MOST_BYTES, check_frames, check_shape
from dist_ad.oct.sources.pictures import PICTURES, check_picture, count_pages, read_picture

# It logs its doubts about layer segmentations, which are not used.
logging.getLogger("eyepy").setLevel(logging.CRITICAL)

META_IMAGES = (".mhd", ".mha")
HEIDELBERG = (".vol", ".e2e", ".xml")
MOST_HEADER_BYTES = 1 << 18
#: An XML export, or a DICOM header, describes its B-scans in a few kilobytes each.
MOST_METADATA_BYTES = 2**25


@dataclass(frozen=True)
class Header:
    frames: int = 1
    patient: str | None = None
    #: For a volume that is saved as one DICOM file a B-scan.
    series: str | None = None
    position: int = 0


@dataclass(frozen=True, eq=False)
class Stack:
    #: Each as (row, column), with the values of the file.
    frames: Sequence[np.ndarray]
    spacing_mm: Spacing | None = None


def _spacing(axial: Any, lateral: Any, between: Any) -> Spacing | None:
    """Writers put 1 or 0 where they do not know."""
    if not 0 < float(axial) < 0.5 or not 0 < float(lateral) < 0.5:
        return None
    return float(axial), float(lateral), float(between) if 0 < float(between or 0) < 1 else None


def _meta_reader(path: Path) -> tuple[Any, int]:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    columns, rows, *rest = reader.GetSize()
    if len(rest) > 1 or reader.GetNumberOfComponents() > 1:
        raise UserError(f"{path} is not one grey image or volume.")
    depth = SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    check_shape(path, math.prod(rest), rows, columns, depth)
    return reader, math.prod(rest)


def _read_meta_image(path: Path) -> Stack:
    import SimpleITK

    reader, frames = _meta_reader(path)
    values, (lateral, axial, *between) = SimpleITK.GetArrayFromImage(reader.Execute()), reader.GetSpacing()
    return Stack(list(values.reshape(frames, *values.shape[-2:])), _spacing(axial, lateral, sum(between)))


def _read_heidelberg(path: Path) -> Stack:
    from eyepy.io import HeE2eReader, HeVolReader, HeXmlReader

    if path.suffix.lower() == ".e2e":
        with HeE2eReader(path) as reader:
            if len(reader.series) != 1:
                raise UserError(f"{path} holds {len(reader.series)} series. Export one to a file, or as VOL or XML.")
            volume = reader.volume
    elif path.suffix.lower() == ".xml":
        for picture in (pictures := files_of(path)[1:]):
            check_picture(picture, len(pictures))
        volume = HeXmlReader(path).volume
    else:
        volume = HeVolReader(path).volume
    spacing = _spacing(volume.scale_y, volume.scale_x, volume.scale_z) if volume.scale_unit == "mm" else None
    return Stack(list(volume.data), spacing)


def _is_heidelberg_export(xml: Path) -> bool:
    with xml.open("rb") as file:
        return b"<HEDX" in file.read(4096)


def _check_file_size(path: Path, most: int) -> None:
    """For the formats whose reader takes in the whole file."""
    if (size := path.stat().st_size) > most:
        raise UserError(f"{path} has {size >> 20:,} MiB, and the limit is {most >> 20:,}. Export it in parts.")


def _heidelberg_header(path: Path) -> Header | None:
    if path.suffix.lower() == ".xml":
        if not _is_heidelberg_export(path):
            return None
        _check_file_size(path, MOST_METADATA_BYTES)
        root = ElementTree.parse(path).getroot()
        if len(root.findall(".//Series")) != 1:
            raise UserError(f"{path} holds {len(root.findall('.//Series'))} series. Export one to a folder.")
        frames = sum(image.findtext("ImageType/Type") == "OCT" for image in root.iterfind(".//Series/Image"))
        return Header(frames, root.findtext(".//Patient/PatientID"))
    _check_file_size(path, MOST_BYTES)
    if path.suffix.lower() == ".e2e":
        return Header(len(_read_heidelberg(path).frames))
    from eyepy.io import HeVolReader

    parsed = HeVolReader(path).parsed_file
    return Header(parsed.n_bscans, parsed.patient_id)


def _dicom_header(path: Path) -> Header | None:
    from dist_ad.imaging.dicom import read_header

    header = read_header(path, ["Modality", "NumberOfFrames", "PatientID", "SeriesInstanceUID", "InstanceNumber"])
    if header is None or header.get("Modality") != "OPT":
        return None
    frames, position = int(header.get("NumberOfFrames") or 1), int(header.get("InstanceNumber") or 0)
    return Header(frames, str(header.get("PatientID") or ""), header.get("SeriesInstanceUID"), position)


def declares_burnt_in_text(path: Path) -> bool:
    if path.suffix.lower() in (*PICTURES, *META_IMAGES, *HEIDELBERG):
        return False
    from dist_ad.imaging.dicom import has_burnt_in_text, read_header

    with reading(path, "OCT file"):
        return (header := read_header(path, ["BurnedInAnnotation"])) is not None and has_burnt_in_text(header)


def _read_dicom(path: Path, is_mask: bool) -> Stack:
    from dist_ad.imaging.dicom import frame_headers, read_dataset, read_header

    header = read_header(path, ["NumberOfFrames", "Rows", "Columns", "SamplesPerPixel", "BitsAllocated"])
    if header is None:
        raise UserError(f"{path} is not a picture, MetaImage or DICOM file.")
    frames, colours = int(header.get("NumberOfFrames") or 1), header.SamplesPerPixel
    check_shape(path, frames, header.Rows, header.Columns, colours * math.ceil(header.BitsAllocated / 8))
    _check_file_size(path, MOST_BYTES + MOST_METADATA_BYTES)
    dataset = read_dataset(path)
    values = list(dataset.pixel_array.reshape(frames, header.Rows, header.Columns, colours))
    values = [without_colour(frame, path, is_mask) for frame in values]
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        for frame in values:
            np.subtract(2**dataset.BitsStored - 1, frame, out=frame, casting="unsafe")
    first = next(frame_headers(dataset))
    between = first.get("SpacingBetweenSlices") or first.get("SliceThickness")
    return Stack(values, _spacing(*first.PixelSpacing, between) if first.get("PixelSpacing") else None)  # type: ignore[call-arg]


def read_header(path: Path) -> Header | None:
    """None for a file that holds no B-scans."""
    suffix = path.suffix.lower()
    with reading(path, "OCT file"):
        if suffix in PICTURES:
            return Header(count_pages(path))
        if suffix in META_IMAGES:
            return Header(_meta_reader(path)[1])
        header = _heidelberg_header(path) if suffix in HEIDELBERG else _dicom_header(path)
    if header:
        check_frames(path, header.frames)
    return header


def _data_files(header: Path) -> list[Path]:
    """What a MetaImage's ElementDataFile names: one file, a list, or a numbered pattern. LOCAL names none."""
    with header.open("rb") as file:
        found = re.search(rb"(?ms)^\s*ElementDataFile\s*=[ \t]*([^\r\n]*)(.*)", file.read(MOST_HEADER_BYTES))
    if not found or (value := os.fsdecode(found[1]).strip()).upper() == "LOCAL":
        return []
    if re.fullmatch(r"LIST(\s.*)?", value):
        return [header.parent / line.strip() for line in os.fsdecode(found[2]).splitlines() if line.strip()]
    if not (numbered := re.fullmatch(r"(.*?)%\d*[di](.*?)(\s+-?\d+)*", value)):
        return [header.parent / value]
    pattern = header.parent / f"{glob.escape(numbered[1])}*[0-9]{glob.escape(numbered[2])}"
    return sorted(pattern.parent.glob(pattern.name))


def files_of(path: Path) -> list[Path]:
    """The file, and those that hold its pixels."""
    suffix = path.suffix.lower()
    if suffix == ".xml" and os.access(path, os.R_OK) and _is_heidelberg_export(path):
        return [path, *(file for file in sorted(path.parent.iterdir()) if file.suffix.lower() in PICTURES)]
    if suffix in META_IMAGES and os.access(path, os.R_OK):
        return [path, *filter(Path.is_file, _data_files(path))]
    return [path]


def _read(path: Path, is_mask: bool) -> Stack:
    suffix = path.suffix.lower()
    with reading(path, "mask" if is_mask else "OCT file"):
        if suffix in PICTURES:
            return Stack(read_picture(path, is_mask))
        if suffix in META_IMAGES:
            return _read_meta_image(path)
        return _read_heidelberg(path) if suffix in HEIDELBERG else _read_dicom(path, is_mask)


def read_masks(path: Path) -> list[np.ndarray]:
    """Every class counts as lesion."""
    masks = [frame > 0 for frame in _read(path, is_mask=True).frames]
    if any(mask.mean() > 0.75 for mask in masks):
        raise UserError(f"The mask {path} marks nearly everything. Its background must be 0, or black.")
    return masks


def read_scans(path: Path) -> Stack:
    stack = _read(path, is_mask=False)
    return Stack(standardised(stack.frames, path), stack.spacing_mm)
