"""The store of B-scans: WebDataset tars of each scan at its own size, with its ROI and mask. See docs/formats.md."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from dist_ad.config.section import absolute
from dist_ad.data.ledger import NAME_IS_TAKEN, WHOLE, Ledger, Part, needs_marker
from dist_ad.data.splits import Case
from dist_ad.data.tar_shards import RECORD, TarShards, index_path, write_shard
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import TARS_MARKER, array_digest, check_format, digest, drafts_in, read_json, remove, write_json
from dist_ad.oct.overview import tile
from dist_ad.oct.roi import gabor_roi, without_border
from dist_ad.oct.scan import BScan, Entry
from dist_ad.report.quality import write_quality_page

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONTENT = "OCT B-scans"
#: A tar is the unit of resuming, and of dividing the work.
SCANS_PER_TAR = 128
MOST_SHOWN = 200
_IDENTITY = ("name", "source", "frame", "stamp", "annotation_stamp", "patient", "split", "label", "volume", "position")


def is_store(path: Path) -> bool:
    return (path / TARS_MARKER).is_file()


class BScanStore:
    """Tars are only ever added. Where a scan has changed, its highest revision counts."""

    def __init__(self, root: Path) -> None:
        marker = read_json(root / TARS_MARKER) if is_store(root) else {}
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

    def tar_of(self, name: str) -> Path:
        return self.shards.tar_of(self._places[name])

    def check(self, name: str) -> None:
        self.scan(name)

    def scan(self, name: str) -> BScan:
        record, advice = self.record(name), "Delete that tar and shard again."
        try:
            arrays = self.shards[self._places[name]]
        except UserError as error:
            raise UserError(f"{error} {advice}") from error
        if {member: array_digest(values) for member, values in arrays.items()} != record["digests"]:
            raise UserError(f"{self.tar_of(name)} is damaged: {name} does not match its checksum. {advice}")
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
        store, outdated = BScanStore(source), Ledger(source).outdated()
        for name in filter(store.__contains__, outdated):
            log.warning(f"{name} is left out, as its newest form was refused: {outdated[name]}")
        return [store.entry(name) for name in store.names() if name not in outdated]
    from dist_ad.oct.discover import discover

    return discover(Path(absolute(str(source))))


def _sample(entry: Entry, earlier: dict[str, Any]) -> dict[str, Any]:
    scan = entry.read()
    roi = gabor_roi(without_border(scan.pixels)[0]) if scan.roi is None else scan.roi
    arrays = {"image.png": scan.pixels, "roi.png": roi} | ({} if scan.mask is None else {"mask.png": scan.mask})
    digests = {member: array_digest(values) for member, values in arrays.items()}
    if earlier and earlier["source"] != entry.source and earlier["digests"]["image.png"] != digests["image.png"]:
        raise UserError(f"{NAME_IS_TAKEN}, from {earlier['source']}. Rename this one.")
    record = {key: getattr(entry, key) for key in _IDENTITY} | {"label": scan.label, "spacing_mm": scan.spacing_mm}
    return arrays | {RECORD: record | {"revision": earlier["revision"] + 1 if earlier else 0, "digests": digests}}


def _write_group(ledger: Ledger, tar: Path, samples: Iterator[tuple[str, Any]], drafts: Sequence[Path]) -> None:
    with ledger.lock(tar.name):
        for draft in drafts:
            remove(draft)
        # Another writer may have made it since the store was listed.
        if not (tar.is_file() and index_path(tar).is_file()) and (first := next(samples, None)):
            write_shard(tar, chain([first], samples))


def shard(
    source: Path, entries: Sequence[Entry], root: Path, workers: int | None = None, part: Part = WHOLE
) -> dict[str, str]:
    """Add the scans of `source` that are new or changed. Returns the cause of each failure, by case."""
    if needs_marker(root, TARS_MARKER):
        write_json(root / TARS_MARKER, {"format_version": FORMAT_VERSION, "content": CONTENT})
    store, ledger, work, tried = BScanStore(root), Ledger(root), {}, set()
    ledger.expect(source, [entry.name for entry in entries], set(store.names()))
    drafts, failures = drafts_in(root), {}

    def earlier(entry: Entry) -> dict[str, Any]:
        return store.record(entry.name) if entry.name in store else {}

    def is_new(entry: Entry) -> bool:
        same = all(earlier(entry).get(key) == getattr(entry, key) for key in ("stamp", "annotation_stamp"))
        return not (same and store.tar_of(entry.name).is_file())

    def samples(group: Sequence[Entry]) -> Iterator[tuple[str, dict[str, Any]]]:
        for entry in group:
            try:
                yield entry.name, _sample(entry, earlier(entry))
            except UserError as error:
                failures[entry.name] = str(error)

    # Grouping comes before skipping, so that a run that was killed ends with the same tars.
    for first in part.share(range(0, len(entries), SCANS_PER_TAR)):
        tried |= {entry.name for entry in entries[first : first + SCANS_PER_TAR]}
        if group := list(filter(is_new, entries[first : first + SCANS_PER_TAR])):
            key = digest([(e.name, e.stamp, e.annotation_stamp, earlier(e).get("revision")) for e in group])
            tar = root / f"scans-{key}.tar"
            work[key] = partial(
                _write_group, ledger, tar, samples(group), drafts[tar.name] + drafts[index_path(tar).name]
            )
    for_each(f"shard, {SCANS_PER_TAR} scans a step", work, workers)
    ledger.note_refusals(tried, failures)
    with ledger.lock():
        _write_page(BScanStore(root), ledger.refused())
    return failures


def _write_page(store: BScanStore, refused: dict[str, str]) -> None:
    names, tiles = store.names(), []
    for name in names[:: len(names) // MOST_SHOWN + 1]:
        try:
            tiles.append(tile(name, store.scan(name)))
        except UserError as error:
            refused[name] = str(error)
    legend = f"{len(tiles)} of {len(names)} B-scans, evenly chosen. Orange outlines the ROI, and turquoise any mask."
    write_quality_page(store.root, legend, tiles, refused)


def verify(root: Path) -> tuple[int, dict[str, str]]:
    """The number of cases, and the cause for each that is damaged or missing."""
    store = BScanStore(root)
    damaged = for_each("verify", {name: partial(store.check, name) for name in store.names()})
    return len(store.names()), damaged | Ledger(root).missing(store.names())
