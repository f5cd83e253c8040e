"""Reads B-scans and their masks from pictures, MetaImage, ophthalmic DICOM and Heidelberg files."""

import glob
import logging
import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageSequence

from dist_ad.errors import UserError, reading
from dist_ad.imaging.volume import check_size

# It logs its doubts about layer segmentations, which are not used.
logging.getLogger("eyepy").setLevel(logging.CRITICAL)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
META_IMAGES = (".mhd", ".mha")
HEIDELBERG = (".vol", ".e2e", ".xml")
SIDES = (16, 8192)
MOST_HEADER_BYTES = 1 << 18

#: Down a B-scan, across it, and from one to the next, where that is known.
Spacing = tuple[float, float, float | None]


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


def check_shape(path: object, frames: int, rows: int, columns: int) -> None:
    if not SIDES[0] <= min(rows, columns) <= max(rows, columns) <= SIDES[1]:
        raise UserError(f"{path} is {columns} x {rows} pixels; each side of a B-scan has {SIDES[0]} to {SIDES[1]}.")
    check_size((columns, rows, frames), path)


def _spacing(axial: Any, lateral: Any, between: Any) -> Spacing | None:
    """Writers put 1 or 0 where they do not know."""
    if not 0 < float(axial) < 0.5 or not 0 < float(lateral) < 0.5:
        return None
    return float(axial), float(lateral), float(between) if 0 < float(between or 0) < 1 else None


def _read_deep_colour(path: Path, is_mask: bool) -> Stack:
    """Pillow keeps only the upper 8 of 16 bits."""
    import SimpleITK

    colours = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))[..., :3]
    grey = colours.max(-1) if is_mask else colours.mean(-1).round().astype(colours.dtype)
    return Stack(list(grey.reshape(-1, *grey.shape[-2:])))


def _read_picture(path: Path, is_mask: bool) -> Stack:
    with Image.open(path, formats=["jpeg", "png", "tiff", "bmp"]) as image:
        check_shape(path, _pages(path), image.height, image.width)
        if image.mode.startswith("RGB") and ";16" in str(image.tile[0].args):
            return _read_deep_colour(path, is_mask)
        frames = []
        for page in ImageSequence.Iterator(image) if image.format == "TIFF" else [image]:
            check_shape(path, 1, page.height, page.width)
            if page.mode in ("L", "I", "F") or page.mode.startswith("I;16") or (is_mask and page.mode in ("P", "1")):
                frames.append(np.array(page))
            else:
                frames.append(np.array(page.convert("RGB")).max(2) if is_mask else np.array(page.convert("L")))
        # JPEG rings round a mask's edges.
        return Stack([frame > frame.max() / 2 for frame in frames] if is_mask and image.format == "JPEG" else frames)


def _pages(path: Path) -> int:
    if path.suffix.lower() not in (".tif", ".tiff"):
        return 1
    with Image.open(path) as image:
        return getattr(image, "n_frames", 1)


def _meta_reader(path: Path) -> tuple[Any, int]:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    columns, rows, *rest = reader.GetSize()
    if len(rest) > 1 or reader.GetNumberOfComponents() > 1:
        raise UserError(f"{path} is not one grey image or volume.")
    check_shape(path, math.prod(rest), rows, columns)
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
    else:
        volume = (HeVolReader if path.suffix.lower() == ".vol" else HeXmlReader)(path).volume
    spacing = _spacing(volume.scale_y, volume.scale_x, volume.scale_z) if volume.scale_unit == "mm" else None
    return Stack(list(volume.data), spacing)


def _is_heidelberg_export(xml: Path) -> bool:
    with xml.open("rb") as file:
        return b"<HEDX" in file.read(4096)


def _heidelberg_header(path: Path) -> Header | None:
    if path.suffix.lower() == ".xml":
        if not _is_heidelberg_export(path):
            return None
        root = ElementTree.parse(path).getroot()
        if len(root.findall(".//Series")) != 1:
            raise UserError(f"{path} holds {len(root.findall('.//Series'))} series. Export one to a folder.")
        frames = sum(image.findtext("ImageType/Type") == "OCT" for image in root.iterfind(".//Series/Image"))
        return Header(frames, root.findtext(".//Patient/PatientID"))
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


def _read_dicom(path: Path) -> Stack:
    from dist_ad.imaging.dicom import frame_headers, read_dataset

    dataset = read_dataset(path)
    frames = int(dataset.get("NumberOfFrames") or 1)
    check_shape(path, frames, dataset.Rows, dataset.Columns)
    values = dataset.pixel_array.reshape(frames, dataset.Rows, dataset.Columns, -1)
    values = values[..., 0] if values.shape[-1] == 1 else values.mean(-1).round().astype(values.dtype)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        values = 2**dataset.BitsStored - 1 - values
    first = next(frame_headers(dataset))
    between = first.get("SpacingBetweenSlices") or first.get("SliceThickness")
    return Stack(list(values), _spacing(*first.PixelSpacing, between) if first.get("PixelSpacing") else None)  # type: ignore[call-arg]


def read_header(path: Path) -> Header | None:
    """None for a file that holds no B-scans."""
    suffix = path.suffix.lower()
    with reading(path, "OCT file"):
        if suffix in PICTURES:
            return Header(_pages(path))
        if suffix in META_IMAGES:
            return Header(_meta_reader(path)[1])
        header = _heidelberg_header(path) if suffix in HEIDELBERG else _dicom_header(path)
    if header:
        check_size((header.frames, SIDES[1] * 16), path)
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
            return _read_picture(path, is_mask)
        if suffix in META_IMAGES:
            return _read_meta_image(path)
        return _read_heidelberg(path) if suffix in HEIDELBERG else _read_dicom(path)


def read_masks(path: Path) -> list[np.ndarray]:
    """Every class counts as lesion."""
    masks = [frame > 0 for frame in _read(path, is_mask=True).frames]
    if any(mask.mean() > 0.75 for mask in masks):
        raise UserError(f"The mask {path} marks nearly everything. Its background must be 0, or black.")
    return masks


def read_scans(path: Path) -> Stack:
    stack = _read(path, is_mask=False)
    return Stack(standardised(stack.frames, path), stack.spacing_mm)


def standardised(frames: Sequence[np.ndarray], path: object) -> list[np.ndarray]:
    """In 8 bits, bright on dark."""
    if any(frame.dtype != np.uint8 for frame in frames):
        if not all(np.isfinite(frame).all() for frame in frames):
            raise UserError(f"{path} holds pixels that are NaN or infinite. Replace them.")
        low, high = min(0, *(float(frame.min()) for frame in frames)), max(float(frame.max()) for frame in frames)
        # Files of 16 bits often use only 8, 10 or 12 of them.
        span = 1 if high - low <= 1 else max(255, 2 ** math.ceil(math.log2(high - low + 1)) - 1)
        frames = [((frame.astype(np.float32) - low) * (255 / span)).round().astype(np.uint8) for frame in frames]
    return [255 - frame if _is_dark_on_white(frame) else frame for frame in frames]


def _is_dark_on_white(frame: np.ndarray) -> bool:
    """Then most pixels are light, and unlike a white border's they vary."""
    sample = frame[::4, ::4]
    return bool(np.median(sample) > 170 and np.mean(sample < 64) < 0.1)
