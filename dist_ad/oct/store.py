"""The store of B-scans: WebDataset tars of each scan at its own size, with its ROI and mask. See docs/formats.md."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from dist_ad.config.section import absolute
from dist_ad.data.manifest import is_manifest
from dist_ad.data.splits import Case
from dist_ad.data.tar_shards import RECORD, TarShards, write_shard
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import array_digest, check_format, digest, read_json, write_json
from dist_ad.oct.roi import gabor_roi, without_border
from dist_ad.oct.scan import BScan, Entry

FORMAT_VERSION = 1
CONTENT = "OCT B-scans"
MARKER = "store.json"
#: A tar is the unit of resuming, and of dividing the work.
SCANS_PER_TAR = 128
_IDENTITY = ("name", "source", "frame", "stamp", "annotation_stamp", "patient", "split", "label", "volume", "position")


def is_store(path: Path) -> bool:
    return (path / MARKER).is_file()


class BScanStore:
    """Tars are only ever added. Where a scan has changed, its highest revision counts."""

    def __init__(self, root: Path) -> None:
        marker = read_json(root / MARKER) if is_store(root) else {}
        if marker.get("content") != CONTENT:
            raise UserError(f"{root} is not a dist_ad store of {CONTENT}.")
        check_format(str(root), marker.get("format_version"), FORMAT_VERSION)
        self.root, self.shards = root, TarShards(root)
        records = self.shards.records
        by_revision = sorted(range(len(records)), key=lambda index: records[index]["revision"])
        self._places = dict(sorted({records[index]["name"]: index for index in by_revision}.items()))

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def names(self) -> list[str]:
        return list(self._places)

    def record(self, name: str) -> dict[str, Any]:
        return self.shards.records[self._places[name]]

    def scan(self, name: str) -> BScan:
        place, record = self._places[name], self.record(name)
        arrays = self.shards[place]
        if {member: array_digest(values) for member, values in arrays.items()} != record["digests"]:
            raise UserError(f"{self.shards.tar_of(place)} is damaged: {name} does not match its checksum.")
        spacing = record["spacing_mm"] and tuple(record["spacing_mm"])
        return BScan(arrays["image.png"], record["label"], arrays.get("mask.png"), spacing, arrays["roi.png"])

    def entry(self, name: str) -> Entry:
        record = self.record(name)
        return Entry(**{key: record[key] for key in _IDENTITY}, read=partial(self.scan, name))

    def case(self, name: str) -> Case:
        record = self.record(name)
        return Case(name, record["patient"], record["split"], record["label"], record["digests"]["image.png"])

    def content_digest(self, name: str) -> str:
        record = self.record(name)
        return digest([record[key] for key in ("digests", "label", "patient", "spacing_mm")])


def find_cases(source: Path) -> list[Entry]:
    """The B-scans in a store, a manifest, a folder or one file."""
    if not source.exists():
        raise UserError(f"There is no {source}. Give the folder that holds the scans, a manifest or a store.")
    if is_store(source):
        store = BScanStore(source)
        return [store.entry(name) for name in store.names()]
    from dist_ad.oct.discover import discover

    return discover(Path(absolute(str(source))), is_manifest(source))


def _sample(entry: Entry, earlier: dict[str, Any] | None) -> dict[str, Any]:
    scan = entry.read()
    roi = gabor_roi(without_border(scan.pixels)[0]) if scan.roi is None else scan.roi
    arrays = {"image.png": scan.pixels, "roi.png": roi} | ({} if scan.mask is None else {"mask.png": scan.mask})
    digests = {member: array_digest(values) for member, values in arrays.items()}
    if earlier and earlier["source"] != entry.source and earlier["digests"]["image.png"] != digests["image.png"]:
        raise UserError(f"The store has another scan of this name, from {earlier['source']}. Rename this one.")
    record = {key: getattr(entry, key) for key in _IDENTITY} | {"label": scan.label, "spacing_mm": scan.spacing_mm}
    return arrays | {RECORD: record | {"revision": earlier["revision"] + 1 if earlier else 0, "digests": digests}}


def shard(entries: Sequence[Entry], root: Path, workers: int | None = None) -> dict[str, str]:
    """Add the scans that are new or changed. Returns the cause of each failure, by case."""
    root.mkdir(parents=True, exist_ok=True)
    failures: dict[str, str] = {}
    with FileLock(root / ".lock"):
        if not is_store(root):
            if any(not entry.name.startswith(".") for entry in root.iterdir()):
                raise UserError(f"{root} holds other files. Give a new or empty folder for the store.")
            write_json(root / MARKER, {"format_version": FORMAT_VERSION, "content": CONTENT})
        store = BScanStore(root)

        def earlier(entry: Entry) -> dict[str, Any] | None:
            return store.record(entry.name) if entry.name in store else None

        def is_new(entry: Entry) -> bool:
            record = earlier(entry)
            return not record or (record["stamp"], record["annotation_stamp"]) != (entry.stamp, entry.annotation_stamp)

        def samples(group: Sequence[Entry]) -> Iterator[tuple[str, dict[str, Any]]]:
            for entry in group:
                try:
                    yield entry.name, _sample(entry, earlier(entry))
                except UserError as error:
                    failures[entry.name] = str(error)

        work = {}
        # Grouping comes before skipping, so that a run that was killed ends with the same tars.
        for first in range(0, len(entries), SCANS_PER_TAR):
            if group := list(filter(is_new, entries[first : first + SCANS_PER_TAR])):
                key = digest([(e.name, e.stamp, e.annotation_stamp, (earlier(e) or {}).get("revision")) for e in group])
                work[key] = partial(write_shard, root / f"scans-{key}.tar", samples(group))
        for_each("shard", work, workers)
    return failures
