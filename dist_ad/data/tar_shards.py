"""Samples in plain WebDataset tars, each tar with an offset index for reading in any order."""

import io
import json
import os
import sys
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dist_ad.errors import UserError
from dist_ad.files import check_format, read_json, remove_drafts, replacing, write_json

FORMAT_VERSION = 1
#: The member that describes a sample. The index repeats it, so that listing a tar does not read it.
RECORD = "json"


def index_path(tar: Path) -> Path:
    """Written last, so it also says that the tar is complete."""
    return tar.with_suffix(".index.json")


def _encode(name: str, value: Any) -> tuple[str, Any]:
    if name == RECORD:
        return name, json.dumps(value).encode()
    if isinstance(value, bytes):
        return name, value
    if name.endswith(".png"):
        Image.fromarray(value).save(content := io.BytesIO(), "png", compress_level=1)
        return name, content.getvalue()
    return f"{name}.npy", value


def _decode(name: str, content: io.BytesIO) -> np.ndarray:
    if name.endswith(".png"):
        values = np.array(Image.open(content, formats=["png"]))
        # Pillow spells true as 255.
        return values.view(np.uint8) > 0 if values.dtype == bool else values
    return np.load(content, allow_pickle=False)


def load_writer() -> None:
    """Before any thread needs it, and without the torch that it would import, which takes seconds and maps 3 GB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import webdataset  # noqa: F401
        finally:
            del sys.modules["torch"]


def write_shard(tar: Path, samples: Iterable[tuple[str, Mapping[str, Any]]]) -> None:
    """A sample's members are bytes, arrays, which are saved as PNG where the name says so, and perhaps a RECORD."""
    from webdataset import TarWriter

    records = {}
    with replacing(tar) as draft, draft.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for key, members in samples:
            # WebDataset ends a key at its first dot.
            safe_key = key.replace("%", "%25").replace(".", "%2E")
            writer.write({"__key__": safe_key} | dict(_encode(*member) for member in members.items()))
            if RECORD in members:
                records[safe_key] = members[RECORD]
    spans: dict[str, dict[str, tuple[int, int]]] = {}
    with tarfile.open(tar) as archive:
        for member in archive:
            key, name = member.name.split(".", 1)
            if name != RECORD:
                spans.setdefault(key, {})[name.removesuffix(".npy")] = (member.offset_data, member.size)
    index = {"format_version": FORMAT_VERSION, "samples": spans}
    write_json(index_path(tar), index | ({"records": records} if records else {}))


def unwritten[T](tars: Sequence[tuple[Path, T]]) -> list[tuple[Path, T]]:
    """The tars, each with what is to go in it, that are not complete. The caller must be their only writer."""
    missing = [(tar, content) for tar, content in tars if not index_path(tar).exists()]
    for tar, _ in missing:
        remove_drafts(tar.parent, tar.name, index_path(tar).name)
    return missing


class TarShards:
    """The complete tars of a folder."""

    def __init__(self, folder: Path) -> None:
        self._samples: list[tuple[Path, dict[str, list[int]]]] = []
        self.records: list[dict[str, Any]] = []
        for path in sorted(folder.glob("[!.]*.index.json")):
            index, tar = read_json(path), path.with_name(path.name.replace(".index.json", ".tar"))
            check_format(str(tar), index.get("format_version"), FORMAT_VERSION)
            self._samples += [(tar, spans) for spans in index["samples"].values()]
            self.records += index.get("records", {}).values()

    def __len__(self) -> int:
        return len(self._samples)

    def tar_of(self, index: int) -> Path:
        return self._samples[index][0]

    def encoded(self, index: int) -> dict[str, bytes]:
        tar, spans = self._samples[index]
        with tar.open("rb") as file:
            return {name: os.pread(file.fileno(), size, offset) for name, (offset, size) in spans.items()}

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        try:
            return {name: _decode(name, io.BytesIO(content)) for name, content in self.encoded(index).items()}
        except (ValueError, EOFError, OSError, SyntaxError) as error:
            raise UserError(f"{self.tar_of(index)} is damaged ({error}).") from error
