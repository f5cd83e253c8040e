"""Volumes in Zarr 3: a group for each case, and one file for each array. See docs/formats.md."""

from collections.abc import Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.data.ledger import needs_marker
from dist_ad.data.store import ATTRIBUTE
from dist_ad.errors import UserError
from dist_ad.files import ZARR_MARKER, check_format, read_json, replacing, write_json

FORMAT_VERSION = 1
CHUNK_SIDE = 128


def _attributes(group: Path) -> dict[str, Any]:
    if not (group / ZARR_MARKER).is_file():
        raise UserError(f"{group} is damaged: it has no {ZARR_MARKER}. Delete it and shard again.")
    return read_json(group / ZARR_MARKER).get("attributes", {}).get(ATTRIBUTE, {})


def _axis_names(record: Mapping[str, Any]) -> list[str] | None:
    """x, y and z for the axes that lie nearest to the patient's right, front and head."""
    if "affine" not in record:
        return None
    directions = abs(np.array(record["affine"])[:3, :3])
    order = max(permutations(range(3)), key=lambda rows: (directions / directions.sum(0))[rows, range(3)].sum())
    return ["xyz"[row] for row in order]


def _for_viewers(record: Mapping[str, Any]) -> dict[str, Any]:
    """OME-Zarr 0.5, which can state a voxel's size but not its orientation."""
    if not (names := _axis_names(record)):
        return {}
    axes = [{"name": name, "type": "space", "unit": "millimeter"} for name in names]
    scale = [{"type": "scale", "scale": np.linalg.norm(np.array(record["affine"])[:3, :3], axis=0).tolist()}]
    datasets = {name: [{"path": name, "coordinateTransformations": scale}] for name in record["arrays"]}
    images = [{"name": name, "axes": axes, "datasets": own} for name, own in datasets.items()]
    return {"ome": {"version": "0.5", "multiscales": images}}


def _write_group(group: Path, record: Mapping[str, Any]) -> None:
    attributes = {ATTRIBUTE: record} | _for_viewers(record)
    write_json(group / ZARR_MARKER, {"zarr_format": 3, "node_type": "group", "attributes": attributes})


class VolumeStore:
    """A case's folder is renamed into place when whole, so one that exists is complete."""

    def __init__(self, root: Path, content: str, create: bool = False) -> None:
        if create and needs_marker(root, ZARR_MARKER):
            _write_group(root, {"format_version": FORMAT_VERSION, "content": content})
        self.root = root
        attributes = _attributes(root)
        if attributes.get("content") != content:
            raise UserError(f"{root} is a Zarr store, but not a dist_ad store of {content}.")
        check_format(str(root), attributes.get("format_version"), FORMAT_VERSION)

    def names(self) -> list[str]:
        return sorted(path.name for path in self.root.iterdir() if path.is_dir() and not path.name.startswith("."))

    def __contains__(self, name: str) -> bool:
        return (self.root / name).is_dir()

    def record(self, name: str) -> dict[str, Any]:
        return _attributes(self.root / name)

    def write(self, case: str, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> None:
        import zarr
        from zarr.codecs import BloscCodec, Crc32cCodec

        with replacing(self.root / case) as draft:
            for name, values in arrays.items():
                counts = [-(-side // CHUNK_SIDE) for side in values.shape]
                chunks = tuple(-(-side // count) for side, count in zip(values.shape, counts, strict=True))
                zarr.create_array(
                    draft / name,
                    data=values,
                    chunks=chunks,
                    dimension_names=_axis_names(record),
                    shards=tuple(chunk * count for chunk, count in zip(chunks, counts, strict=True)),
                    compressors=[BloscCodec(cname="zstd", clevel=1, shuffle="shuffle"), Crc32cCodec()],
                    config={"write_empty_chunks": True},
                )
            _write_group(draft, {**record, "arrays": list(arrays)})

    def amend(self, case: str, record: Mapping[str, Any]) -> None:
        _write_group(self.root / case, record)

    def read(self, case: str, name: str) -> np.ndarray:
        import zarr

        folder = self.root / case / name
        try:
            # Zarr reads a missing file as zeros.
            if not (folder / "c/0/0/0").stat().st_size:
                raise ValueError("its data file is empty")
            return np.asarray(zarr.open_array(folder, mode="r")[...])
        except (OSError, ValueError, RuntimeError, TypeError, KeyError) as error:
            raise UserError(f"{folder} is damaged ({error}). Delete {folder.parent} and shard again.") from error
