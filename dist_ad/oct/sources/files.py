"""Reads B-scans and their masks: MetaImage and ophthalmic DICOM here, and each other format through its module."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.errors import NotRead, UserError, reading
from dist_ad.imaging.volume_files import data_files
from dist_ad.oct.scan import Spacing as Spacing
from dist_ad.oct.sources.arrays import ARRAYS, array_header, read_array, read_array_mask
from dist_ad.oct.sources.contents import Header, Stack, known_spacing
from dist_ad.oct.sources.greys import standardised, without_colour
from dist_ad.oct.sources.heidelberg import (
    EXPORTED_PICTURES,
    HEIDELBERG,
    heidelberg_header,
    is_heidelberg_export,
    read_heidelberg,
)
from dist_ad.oct.sources.limits import MOST_BYTES, MOST_METADATA_BYTES, check_file_size, check_frames, check_shape
from dist_ad.oct.sources.masks import lesions_of
from dist_ad.oct.sources.pictures import PICTURES, count_pages, read_picture
from dist_ad.oct.sources.vendors import cirrus_header, read_cirrus, refuse_private_dicom, refuse_unread_format

META_IMAGES = (".mhd", ".mha")


def ending_of(path: Path) -> str:
    """In lower case. The last number of a DICOM file's UID is no ending."""
    double = next((ending for ending in (".nii.gz", ".seg.nrrd") if path.name.lower().endswith(ending)), None)
    return double or (path.suffix.lower() if path.suffix[1:2].isalpha() else "")


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(ending_of(path))]


def _is_cirrus(path: Path) -> bool:
    """Some archives give DICOM files the same ending."""
    from pydicom.misc import is_dicom

    return path.suffix.lower() == ".img" and not is_dicom(path)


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
    return Stack(list(values.reshape(frames, *values.shape[-2:])), known_spacing(axial, lateral, sum(between)))


def _dicom_header(path: Path) -> Header | None:
    from dist_ad.imaging.dicom import read_header

    tags = ["Modality", "NumberOfFrames", "PatientID", "SeriesInstanceUID", "InstanceNumber"]
    if (header := read_header(path, [*tags, "SOPClassUID", "Manufacturer", "Rows"])) is None:
        refuse_unread_format(path)
    if header is None or not (modality := header.get("Modality")):
        return None
    if modality != "OPT":
        kind = "a fundus photograph (OP)" if modality == "OP" else f"of modality {str(modality)[:16]}"
        raise NotRead(f"This DICOM file is {kind}, so export the B-scans as OCT (OPT) or as pictures.")
    refuse_private_dicom(path, header)
    frames, position = int(header.get("NumberOfFrames") or 1), int(header.get("InstanceNumber") or 0)
    return Header(frames, str(header.get("PatientID") or ""), header.get("SeriesInstanceUID"), position)


def declares_burnt_in_text(path: Path) -> bool:
    if path.suffix.lower() in (*PICTURES, *META_IMAGES, *HEIDELBERG) or ending_of(path) in ARRAYS:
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
    check_file_size(path, MOST_BYTES + MOST_METADATA_BYTES)
    dataset = read_dataset(path)
    values = list(dataset.pixel_array.reshape(frames, header.Rows, header.Columns, colours))
    values = [without_colour(frame, path, is_mask) for frame in values]
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        for frame in values:
            np.subtract(2**dataset.BitsStored - 1, frame, out=frame, casting="unsafe")
    first = next(frame_headers(dataset))
    between = first.get("SpacingBetweenSlices") or first.get("SliceThickness")
    return Stack(values, known_spacing(*first.PixelSpacing, between) if first.get("PixelSpacing") else None)  # type: ignore[call-arg]


def read_header(path: Path) -> Header | None:
    """None for a file that is no image. `NotRead` is raised for one of a known format that gives no B-scans."""
    suffix = path.suffix.lower()
    with reading(path, "OCT file"):
        if suffix in PICTURES:
            return Header(count_pages(path))
        if suffix in META_IMAGES:
            return Header(_meta_reader(path)[1])
        if ending_of(path) in ARRAYS:
            return array_header(path)
        if _is_cirrus(path):
            return cirrus_header(path)
        header = heidelberg_header(path) if suffix in HEIDELBERG else _dicom_header(path)
    if header:
        check_frames(path, header.frames)
    return header


def files_of(path: Path) -> list[Path]:
    """The file, and those that hold its pixels."""
    suffix = path.suffix.lower()
    if suffix == ".xml" and os.access(path, os.R_OK) and is_heidelberg_export(path):
        return [path, *(file for file in sorted(path.parent.iterdir()) if file.suffix.lower() in EXPORTED_PICTURES)]
    return [path, *data_files(path)]


def _read(path: Path, is_mask: bool, scan: Stack | None = None) -> Stack:
    suffix = path.suffix.lower()
    with reading(path, "mask" if is_mask else "OCT file"):
        if suffix in PICTURES:
            return Stack(read_picture(path, is_mask))
        if suffix in META_IMAGES:
            stack = _read_meta_image(path)
            # A mask on the grid of an array that was turned.
            if scan and scan.axes and (*stack.frames[0].shape[::-1], len(stack.frames)) == scan.axes.shape:
                return Stack(scan.axes.frames(np.transpose(stack.frames)))
            return stack
        if ending_of(path) in ARRAYS:
            return Stack(read_array_mask(path, scan)) if is_mask else read_array(path)
        if _is_cirrus(path):
            return read_cirrus(path)
        return read_heidelberg(path) if suffix in HEIDELBERG else _read_dicom(path, is_mask)


def read_masks(path: Path, scan: Stack | None = None) -> list[np.ndarray]:
    return lesions_of(_read(path, is_mask=True, scan=scan).frames, path)


def read_scans(path: Path) -> Stack:
    stack = _read(path, is_mask=False)
    return replace(stack, frames=standardised(stack.frames, path))
