"""Reads picture files as a viewer shows them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageMode, ImageOps, ImageSequence

from dist_ad.errors import UserError
from dist_ad.oct.sources.greys import without_colour
from dist_ad.oct.sources.limits import MOST_FRAMES, MOST_PIXELS, check_frames, check_shape
from dist_ad.oct.sources.masks import MOST_CLASSES, without_ringing

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

TIFFS = (".tif", ".tiff")
PICTURES = (".jpg", ".jpeg", ".png", ".bmp", *TIFFS, ".jfif", ".jp2", ".j2k", ".webp", ".pgm", ".ppm", ".gif")
FORMATS = ["jpeg", "png", "tiff", "bmp", "jpeg2000", "webp", "ppm", "gif"]


class _Page(NamedTuple):
    is_full: bool
    rows: int
    columns: int
    bytes_per_pixel: int


def _scan_pages(pages: Iterable[_Page], path: Path, files: int = 1) -> list[int]:
    """The numbers of the pages that are not thumbnails, once their sizes have been checked."""
    found = list(islice(pages, MOST_FRAMES + 1))
    check_frames(path, len(found))
    main = max(found, key=lambda page: (page.is_full, page.rows * page.columns))
    # Many writers do not mark their thumbnails.
    kept = {
        number: page
        for number, page in enumerate(found)
        if page.is_full == main.is_full and max(page.rows / main.rows, page.columns / main.columns) > 0.75
    }
    for page in set(kept.values()):
        check_shape(path, files * len(kept), page.rows, page.columns, page.bytes_per_pixel)
    return list(kept)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image | tifffile.TiffFile]:
    """Pillow decodes more compressions, and tifffile more kinds of number."""
    with path.open("rb") as file:
        if file.read(2) in (b"II", b"MM"):
            with tifffile.TiffFile(path) as tiff:
                kind = (first := tiff.pages.first).dtype
                is_float_colour = kind == np.float32 and first.samplesperpixel > 1
                if is_float_colour or kind not in (bool, np.uint8, np.uint16, np.int16, np.int32, np.float32):
                    yield tiff
                    return
        try:
            with Image.open(file, formats=FORMATS) as image:
                yield image
        except Image.DecompressionBombError:
            raise UserError(f"{path} claims far more pixels than the {MOST_PIXELS:,} that a B-scan may have.") from None


def _has_deep_colour(page: Image.Image) -> bool:
    return page.mode.startswith("RGB") and ";16" in str(getattr(page, "tile", ""))


def _pages(file: Image.Image | tifffile.TiffFile) -> Iterator[_Page]:
    page: Any
    if isinstance(file, tifffile.TiffFile):
        for page in file.pages:
            yield _Page(
                not page.is_reduced, page.imagelength, page.imagewidth, page.nbytes * page.samplesperpixel // page.size
            )
        return
    # To seek a frame of a moving picture is to decode it, and all are of one size.
    frames = getattr(file, "n_frames", 1) if file.format in ("GIF", "WEBP") else 1
    for page in ImageSequence.Iterator(file) if file.format == "TIFF" else [file] * frames:
        is_reduced = file.format == "TIFF" and page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        depth = 6 if _has_deep_colour(page) else np.dtype(ImageMode.getmode(page.mode).typestr).itemsize
        yield _Page(not is_reduced, page.height, page.width, depth)


def check_picture(path: Path, files: int = 1) -> int:
    """Returns the number of its B-scans. `files` like it make up one volume."""
    with _opened(path) as file:
        return len(_scan_pages(_pages(file), path, files))


def count_pages(path: Path) -> int:
    return check_picture(path) if path.suffix.lower() in (*TIFFS, ".gif", ".webp") else 1


def _turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """By an EXIF tag, of which 5 to 8 are 1 to 4 with rows and columns swapped."""
    if orientation not in range(2, 9):
        return values
    swapped = values.swapaxes(0, 1) if orientation > 4 else values
    return np.ascontiguousarray(np.flip(swapped, ((), (1,), (0, 1), (0,))[(orientation - 1) % 4]))


def _tiff_values(page: Any) -> np.ndarray:
    values = np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()
    return _turned(values, page.tags.valueof("Orientation", 1))


def _deep_colours(path: Path, page: Image.Image) -> np.ndarray:
    """Pillow keeps only the upper 8 of 16 bits."""
    import SimpleITK

    tags = page.getexif()
    # Without a further package, tifffile decodes few compressions.
    if page.format == "TIFF" and tags.get(ExifTags.Base.Compression, 1) in tifffile.TIFF.DECOMPRESSORS:
        with tifffile.TiffFile(path) as file:
            return _tiff_values(file.pages[page.tell()])
    values = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))
    return _turned(values.reshape(-1, *values.shape[-3:])[page.tell()], tags.get(ExifTags.Base.Orientation, 1))


def _read_page(path: Path, file: Image.Image | tifffile.TiffFile, number: int, is_mask: bool) -> np.ndarray:
    if isinstance(file, tifffile.TiffFile):
        return without_colour(_tiff_values(file.pages[number]), path, is_mask)
    file.seek(number)
    if _has_deep_colour(file):
        return without_colour(_deep_colours(path, file), path, is_mask)
    page = ImageOps.exif_transpose(file)
    # A GIF's writer orders the palette as it likes.
    has_classes = is_mask and page.mode in ("P", "1") and file.format != "GIF"
    if page.mode in ("L", "I", "F") or page.mode.startswith("I;16") or has_classes:
        values = np.array(page)
    else:
        values = without_colour(np.array(page.convert("RGBA" if page.has_transparency_data else "RGB")), path, is_mask)
    may_be_lossy = is_mask and file.format in ("WEBP", "JPEG2000")
    is_lossy = file.format == "JPEG" or (may_be_lossy and len(np.unique(values)) > MOST_CLASSES)
    return without_ringing(values) if is_mask and is_lossy else values


def read_picture(path: Path, is_mask: bool) -> list[np.ndarray]:
    with _opened(path) as file:
        return [_read_page(path, file, number, is_mask) for number in _scan_pages(_pages(file), path)]
