"""The store of B-scans: WebDataset tars of each scan at its own size, with its ROI and mask. See docs/formats.md."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from dist_ad.data.ledger import NAME_IS_TAKEN, Ledger, Part, needs_marker
from dist_ad.data.store import Store, Tile, content_of
from dist_ad.data.tar_shards import RECORD, TarShards, index_path, write_shard
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import TARS_MARKER, array_digest, check_format, digest, drafts_in, read_json, remove, write_json
from dist_ad.oct.anatomy.roi import gabor_roi, without_border
from dist_ad.oct.figures import tile
from dist_ad.oct.scan import BScan, OctCase

FORMAT_VERSION = 1
#: A tar is the unit of resuming, and of dividing the work.
SCANS_PER_TAR = 128
MOST_SHOWN = 200
_IDENTITY = ("name", "source", "frame", "stamp", "annotation_stamp", "patient", "split", "label", "volume", "position")


def _sample(case: OctCase, earlier: dict[str, Any]) -> dict[str, Any]:
    scan = case.read()
    roi = gabor_roi(without_border(scan.pixels)[0]) if scan.roi is None else scan.roi
    arrays = {"image.png": scan.pixels, "roi.png": roi} | ({} if scan.mask is None else {"mask.png": scan.mask})
    digests = {member: array_digest(values) for member, values in arrays.items()}
    if earlier and earlier["source"] != case.source and earlier["digests"]["image.png"] != digests["image.png"]:
        raise UserError(f"{NAME_IS_TAKEN}, from {earlier['source']}. Rename this one.")
    record = {key: getattr(case, key) for key in _IDENTITY} | {"label": scan.label, "spacing_mm": scan.spacing_mm}
    return arrays | {RECORD: record | {"revision": earlier["revision"] + 1 if earlier else 0, "digests": digests}}


def _write_group(ledger: Ledger, tar: Path, samples: Iterator[tuple[str, Any]], drafts: Sequence[Path]) -> None:
    with ledger.lock(tar.name):
        for draft in drafts:
            remove(draft)
        # Another writer may have made it since the store was listed.
        if not (tar.is_file() and index_path(tar).is_file()) and (first := next(samples, None)):
            write_shard(tar, chain([first], samples))


class BScanStore(Store[OctCase]):
    """Tars are only ever added. Where a scan has changed, its highest revision counts."""

    def __init__(self, root: Path, content: str, create: bool = False) -> None:
        if create and needs_marker(root, TARS_MARKER):
            write_json(root / TARS_MARKER, {"format_version": FORMAT_VERSION, "content": content})
        if content_of(root) != content:
            raise UserError(f"{root} is not a dist_ad store of {content}.")
        check_format(str(root), read_json(root / TARS_MARKER).get("format_version"), FORMAT_VERSION)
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

    def scan(self, name: str, needs_mask: bool = True) -> BScan:
        record, advice = self.record(name), "Delete that tar and shard again."
        try:
            arrays = self.shards[self._places[name]]
        except UserError as error:
            raise UserError(f"{error} {advice}") from error
        if {member: array_digest(values) for member, values in arrays.items()} != record["digests"]:
            raise UserError(f"{self.tar_of(name)} is damaged: {name} does not match its checksum. {advice}")
        spacing = record["spacing_mm"] and tuple(record["spacing_mm"])
        return BScan(arrays["image.png"], record["label"], arrays.get("mask.png"), spacing, arrays["roi.png"])

    def case(self, name: str) -> OctCase:
        record = self.record(name)
        own = {key: record[key] for key in _IDENTITY}
        return OctCase(**own, load=partial(self.scan, name), image_digest=record["digests"]["image.png"])

    def content_digest(self, name: str) -> str:
        record = self.record(name)
        return digest([record[key] for key in ("digests", "label", "patient", "spacing_mm")])

    def add(self, cases: Sequence[OctCase], part: Part, workers: int | None) -> tuple[Collection[str], dict[str, str]]:
        ledger, drafts, work, tried, failures = Ledger(self.root), drafts_in(self.root), {}, set(), {}

        def earlier(case: OctCase) -> dict[str, Any]:
            return self.record(case.name) if case.name in self else {}

        def is_new(case: OctCase) -> bool:
            same = all(earlier(case).get(key) == getattr(case, key) for key in ("stamp", "annotation_stamp"))
            return not (same and self.tar_of(case.name).is_file())

        def samples(group: Sequence[OctCase]) -> Iterator[tuple[str, dict[str, Any]]]:
            for case in group:
                try:
                    yield case.name, _sample(case, earlier(case))
                except UserError as error:
                    failures[case.name] = str(error)

        # Grouping comes before skipping, so that a run that was killed ends with the same tars.
        for first in part.of(range(0, len(cases), SCANS_PER_TAR)):
            tried |= {case.name for case in cases[first : first + SCANS_PER_TAR]}
            if group := list(filter(is_new, cases[first : first + SCANS_PER_TAR])):
                key = digest([(e.name, e.stamp, e.annotation_stamp, earlier(e).get("revision")) for e in group])
                tar = self.root / f"scans-{key}.tar"
                left_over = drafts[tar.name] + drafts[index_path(tar).name]
                work[key] = partial(_write_group, ledger, tar, samples(group), left_over)
        for_each(f"shard, {SCANS_PER_TAR} scans a step", work, workers)
        return tried, failures

    def tiles(self, refused: dict[str, str]) -> tuple[str, list[Tile]]:
        names, tiles = self.names(), []
        for name in names[:: len(names) // MOST_SHOWN + 1]:
            try:
                tiles.append(tile(name, self.scan(name)))
            except UserError as error:
                refused[name] = str(error)
        legend = f"{len(tiles)} of {len(names)} B-scans, evenly chosen. Orange marks the ROI, and turquoise any mask."
        return legend, tiles
