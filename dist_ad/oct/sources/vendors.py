"""Scanners' own files other than Heidelberg's: Zeiss's raw exports are read, and the rest are named."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.errors import NotRead
from dist_ad.oct.scan import Spacing
from dist_ad.oct.sources.contents import Header, Stack
from dist_ad.oct.sources.limits import MOST_BYTES, check_file_size, check_shape

_EXPORT = "export its B-scans as DICOM or as pictures with the scanner's software"
_CONVERT = "save its B-scans as TIFF, NIfTI or .nrrd"
#: Patterns of file names, each with its format and the way out.
UNREAD = {
    # OCT-Converter 0.7.0, the one reader of these, fails under every NumPy that Python 3.14 has.
    r".*\.fd[as]": ("Topcon's .fda and .fds files", _EXPORT),
    r".*\.oct": ("Optovue's and Bioptigen's .oct files", _EXPORT),
    r".*\.(boct|ocu)": ("Bioptigen's files", _EXPORT),
    r".*\.[se]db": ("The files of Heidelberg's database", "export its scans as E2E, VOL or XML"),
    r".*\.opt": ("Optopol's .opt files", _EXPORT),
    r".*oct(_\w+)?\.dat": ("Nidek's .dat files", _EXPORT),
    r".*\.nhdr": ("NRRD files with a detached header", "save it as one .nrrd file"),
    r".*\.(npy|npz|h5|hdf5)": ("NumPy and HDF5 files", _CONVERT),
    r".*\.(avi|mp4|mov)": ("Videos", _CONVERT),
}

CIRRUS_ROWS, CIRRUS_DEPTH_MM, CUBE_SIDE_MM = 1024, 2, 6
#: The width of a renamed cube, by its size.
CUBE_COLUMNS = {512 * 128 * CIRRUS_ROWS: 512, 200 * 200 * CIRRUS_ROWS: 200}
_CIRRUS_NAME = re.compile(
    r"(?:(?P<patient>[^_]+)_)?(?:(?P<site>macular|optic.?disc).?cube.?(?P<columns>\d+)x(?P<frames>\d+)"
    r"|(?P<hd>hd.?)?(?P<lines>\d+).?line)",
    re.IGNORECASE,
)


def refuse_unread_format(path: Path) -> None:
    for pattern, (name, way_out) in UNREAD.items():
        if re.fullmatch(pattern, path.name.lower()):
            raise NotRead(f"{name} are not read, so {way_out}.")


def refuse_private_dicom(path: Path, header: Any) -> None:
    from pydicom import dcmread, encaps, uid

    is_zeiss = "zeiss" in str(header.get("Manufacturer")).lower()
    # A plain OCT file without rows was cut short.
    is_private = "Rows" not in header and header.get("SOPClassUID") not in (None, uid.OphthalmicTomographyImageStorage)
    if is_zeiss and not is_private and header.file_meta.get("TransferSyntaxUID") in uid.JPEG2000TransferSyntaxes:
        check_file_size(path, MOST_BYTES)
        # Cirrus scrambles its frames, which then lack the first bytes of JPEG 2000.
        first = next(encaps.generate_fragmented_frames(dcmread(path, force=True).PixelData, number_of_frames=1))[0]
        is_private = not first.startswith((b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP"))
    if is_private:
        maker, way_out = ("Zeiss's", "IMG files") if is_zeiss else ("a maker's", "standard OCT DICOM")
        raise NotRead(f"This is {maker} private kind of DICOM, so export its B-scans as {way_out} or as pictures.")


def _cirrus_layout(path: Path) -> tuple[Header, int, Spacing | None]:
    """With the width of a B-scan. The file is bare pixels, so its name and size must tell all."""
    size, stem, named = path.stat().st_size, path.stem.lower(), _CIRRUS_NAME.search(path.stem)
    if path.with_suffix(".hdr").is_file():
        raise NotRead(f"Analyze's pairs of .hdr and .img files are not read, so {_CONVERT}.")
    if stem.endswith("cube_raw") and path.with_stem(f"{path.stem[:-3]}z").is_file():
        raise NotRead("This Zeiss cube is the uncorrected copy of the cube_z file beside it, which is read instead.")
    if re.search("flowcube|noise$|anterior.?segment", stem):
        raise NotRead("This Zeiss .img file holds flow, noise or the front of the eye, so export a retinal scan.")
    spacing, most = None, size
    if not named:
        columns = CUBE_COLUMNS.get(size, 0)
    elif named["lines"]:
        columns, most = 1024 if named["hd"] else 4096, int(named["lines"])
    elif stem.endswith("hidef"):
        columns, most = 1024 if named["site"].lower() == "macular" else 1000, 2
    else:
        columns, most = int(named["columns"]), int(named["frames"])
        spacing = CIRRUS_DEPTH_MM / CIRRUS_ROWS, CUBE_SIDE_MM / columns, CUBE_SIDE_MM / most
    if not columns or size > most * columns * CIRRUS_ROWS or (not spacing and size % (columns * CIRRUS_ROWS)):
        raise NotRead(
            "The name and size of this .img file are not those of a Zeiss Cirrus cube or line scan, "
            f"so give it the name that it was exported with, or {_CONVERT}."
        )
    frames, rest = divmod(size, columns * CIRRUS_ROWS)
    if rest or not frames:
        raise EOFError("it ends within a B-scan")
    check_shape(path, frames, CIRRUS_ROWS, columns)
    return Header(frames, named["patient"] if named else None), columns, spacing


def cirrus_header(path: Path) -> Header:
    return _cirrus_layout(path)[0]


def read_cirrus(path: Path) -> Stack:
    _, columns, spacing = _cirrus_layout(path)
    # Each B-scan is stored from its last pixel to its first.
    return Stack(list(np.fromfile(path, np.uint8).reshape(-1, CIRRUS_ROWS, columns)[:, ::-1, ::-1].copy()), spacing)
