"""The sizes of B-scans and volumes that are read. Headers are held to them before any pixel is decoded."""

from pathlib import Path

from dist_ad.errors import UserError

SIDES = (16, 8192)
#: Of one B-scan. An A4 page at 300 dots to the inch has 8.7 million.
MOST_PIXELS = 10_000_000
MOST_FRAMES = 8192
#: Of one file, once decoded. A dense cube of 500 x 1536 x 500 pixels has 366 MiB.
MOST_BYTES = 2**29
#: An XML export, or a DICOM header, describes its B-scans in a few kilobytes each.
MOST_METADATA_BYTES = 2**25


def check_file_size(path: Path, most: int) -> None:
    """For the formats whose reader takes in the whole file."""
    if (size := path.stat().st_size) > most:
        raise UserError(f"{path} has {size >> 20:,} MiB, and the limit is {most >> 20:,}. Export it in parts.")


def check_frames(path: object, frames: int) -> None:
    if not 0 < frames <= MOST_FRAMES:
        raise UserError(f"{path} claims {frames:,} B-scans or more; a file holds 1 to {MOST_FRAMES:,}.")


def check_shape(path: object, frames: int, rows: int, columns: int, bytes_per_pixel: int = 1) -> None:
    if frames * rows * columns * bytes_per_pixel > MOST_BYTES:
        size, limit = f"{columns} x {rows} x {frames} pixels of {bytes_per_pixel} byte(s)", MOST_BYTES >> 20
        raise UserError(f"{path} claims {size}; the limit is {limit} MiB to a file. Save it in parts, or smaller.")
    if not SIDES[0] <= min(rows, columns) <= max(rows, columns) <= SIDES[1] or rows * columns > MOST_PIXELS:
        limit_of_one = f"{SIDES[0]} to {SIDES[1]} a side, and at most {MOST_PIXELS:,} in all"
        raise UserError(f"{path} is {columns} x {rows} pixels; a B-scan has {limit_of_one}.")
    check_frames(path, frames)
