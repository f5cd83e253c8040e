"""Files inside zip archives, under paths such as series.zip/001.dcm."""

import zipfile
from functools import lru_cache
from pathlib import Path
from typing import IO

from dist_ad.errors import UserError, reading

MOST_MEMBERS, MOST_MEMBER_BYTES = 1_000_000, 2**31


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def on_disk(path: Path) -> Path:
    """The archive that holds it, or else itself."""
    return next(filter(is_zip, path.parents), path) if ".zip/" in str(path).lower() else path


@lru_cache(maxsize=16)
def _archive(path: Path, *_version: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _opened(path: Path) -> zipfile.ZipFile:
    return _archive(path, (status := path.stat()).st_ino, status.st_size, status.st_ctime_ns)


def members(path: Path) -> list[Path]:
    """The files of an archive, or at a path inside one. Hidden ones are left out, as they are from a folder."""
    with reading(archive := on_disk(path), "zip archive"):
        found = [own for own in _opened(archive).infolist() if not own.is_dir()]
    if len(found) > MOST_MEMBERS or any(own.file_size > MOST_MEMBER_BYTES or own.flag_bits & 1 for own in found):
        raise UserError(f"{archive} has a password, over {MOST_MEMBERS:,} files, or one of over 2 GiB. Unpack it.")
    names = (own.filename for own in found if not any(part[:1] in "." for part in own.filename.split("/")))
    return sorted(file for name in names if (file := archive / name).is_relative_to(path))


def exists(path: Path) -> bool:
    return path.exists() if on_disk(path) == path else bool(members(path))


def open_file(path: Path) -> IO[bytes]:
    archive = on_disk(path)
    return path.open("rb") if archive == path else _opened(archive).open(path.relative_to(archive).as_posix())
