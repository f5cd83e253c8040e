"""Notices changed files, mostly without reading them."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from dist_ad.files import digest, digest_path


class Stamp:
    """Of some files. In full it is "quick-nodes-content"; the quick part alone is a stamp too.

    Swapping files of equal sizes and times changes their nodes. So does restoring a copy, and content tells which.
    """

    __slots__ = "_content", "_files", "_nodes", "_shape", "has_twin", "quick"

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = sorted(files)
        found = [file.stat() for file in self._files]
        self.quick = digest([(str(file), *_shape(own)) for file, own in zip(self._files, found, strict=True)])
        self._nodes = f"{hash(tuple(map(_node, found))) % 16**12:012x}"
        self._shape, self._content = hash(tuple(sorted(map(_shape, found)))), ""
        #: Whether other files of its source have the same sizes and times.
        self.has_twin = False

    def content(self) -> str:
        self._content = self._content or digest(list(map(digest_path, self._files)))
        return self._content

    def in_full(self, quick: str) -> str:
        return f"{quick}-{self._nodes}-{self.content()}"

    def confirms(self, recorded: str) -> bool:
        """For a stamp whose quick part is right."""
        if "-" not in recorded:
            return not self.has_twin
        _, nodes, content = recorded.split("-")
        return nodes == self._nodes or content == self.content()


def _shape(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _node(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_ctime_ns


def is_same(recorded: str, stamp: str, files: Stamp | None) -> bool:
    """`stamp` is a quick one of these `files`, or without them another record."""
    then, now = recorded.split("-"), stamp.split("-")
    if then[0] != now[0]:
        return False
    return files.confirms(recorded) if files else then[2:] == now[2:]


def mark_twins(stamps: Iterable[Stamp | None]) -> None:
    first: dict[int, Stamp] = {}
    for stamp in filter(None, stamps):
        if (other := first.setdefault(stamp._shape, stamp)).quick != stamp.quick:
            stamp.has_twin = other.has_twin = True


def source_key(files: Iterable[Path]) -> str:
    """Of their names, sizes and times, and of the nodes of those that could be swapped unnoticed."""
    alike = defaultdict(list)
    for file in sorted(set(files)):
        status = file.stat()
        alike[_shape(status)].append((str(file), _node(status)))
    return digest([(shape, twins if twins[1:] else twins[0][0]) for shape, twins in alike.items()])
