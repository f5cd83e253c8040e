"""Samples of named arrays in plain WebDataset tars, each with an offset index for reading in any order."""

import io
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from dist_ad.errors import UserError
from dist_ad.files import check_format, read_json, remove_drafts, replacing, write_json

FORMAT_VERSION = 1


def index_path(tar: Path) -> Path:
    """Written last, so it also says that the tar is complete."""
    return tar.with_suffix(".index.json")


def write_shard(tar: Path, samples: Iterable[tuple[str, Mapping[str, np.ndarray]]]) -> None:
    from webdataset import TarWriter

    for path in (tar, index_path(tar)):
        remove_drafts(tar.parent, path.name)
    with replacing(tar) as draft, draft.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for key, arrays in samples:
            # WebDataset ends a key at its first dot.
            safe_key = key.replace("%", "%25").replace(".", "%2E")
            writer.write({"__key__": safe_key} | {f"{name}.npy": values for name, values in arrays.items()})
    spans: dict[str, dict[str, tuple[int, int]]] = {}
    with tarfile.open(tar) as archive:
        for member in archive:
            key, name, _ = member.name.split(".")
            spans.setdefault(key, {})[name] = (member.offset_data, member.size)
    write_json(index_path(tar), {"format_version": FORMAT_VERSION, "samples": spans})


class TarShards:
    def __init__(self, folder: Path) -> None:
        self._samples: list[tuple[Path, dict[str, list[int]]]] = []
        for tar in sorted(folder.glob("[!.]*.tar")):
            index = read_json(index_path(tar))
            check_format(str(tar), index.get("format_version"), FORMAT_VERSION)
            self._samples += [(tar, spans) for spans in index["samples"].values()]

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        tar, spans = self._samples[index]
        arrays = {}
        with tar.open("rb") as file:
            for name, (offset, size) in spans.items():
                file.seek(offset)
                try:
                    arrays[name] = np.load(io.BytesIO(file.read(size)), allow_pickle=False)
                except (ValueError, EOFError) as error:
                    raise UserError(f"{tar} is damaged ({error}).") from error
        return arrays
