"""The store of B-scans: WebDataset tars of each scan at its own size, with its ROI and mask. See docs/formats.md."""

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from dist_ad.data.ledger import NAME_IS_TAKEN, Ledger, Part, needs_marker
from dist_ad.data.pseudonyms import mark_of, pseudonym
from dist_ad.data.stamps import is_same
from dist_ad.data.store import Store, Tile, content_of
from dist_ad.data.tar_shards import RECORD, TarShards, index_path, load_writer, write_shard
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, within_memory
from dist_ad.files import TARS_MARKER, array_digest, check_format, digest, drafts_in, read_json, remove, write_json
from dist_ad.oct.anatomy.roi import gabor_roi, without_border
from dist_ad.oct.figures import tile
from dist_ad.oct.scan import BScan, OctCase
from dist_ad.pipeline import upgrade

FORMAT_VERSION = 1
#: A tar is the unit of resuming, and of dividing the work.
SCANS_PER_TAR = 128
MOST_SHOWN = 200
_OUR_TAR = re.compile(r"scans-[0-9a-f]{16}\.tar")
_IDENTITY = ("name", "source", "frame", "stamp", "annotation_stamp", "patient", "split", "label", "volume", "position")


def _sample(case: OctCase, earlier: dict[str, Any], is_taken: bool) -> dict[str, Any]:
    scan = case.read()
    roi = gabor_roi(without_border(scan.pixels)[0]) if scan.roi is None else scan.roi
    arrays = {"image.png": scan.pixels, "roi.png": roi} | ({} if scan.mask is None else {"mask.png": scan.mask})
    digests = {member: array_digest(values) for member, values in arrays.items()}
    is_elsewhere = earlier and is_taken and earlier["source"] != case.source
    if is_elsewhere and earlier["digests"]["image.png"] != digests["image.png"]:
        raise UserError(f"{NAME_IS_TAKEN}, from {earlier['source']}. Rename this one.")
    record = {key: value for key, value in case.facts().items() if key in _IDENTITY}
    record |= {"stamp": case.full_stamp, "label": scan.label, "spacing_mm": scan.spacing_mm}
    record |= {"mask_stamp": case.masks.in_full("")} if case.masks else {}
    record |= {"revision": earlier["revision"] + 1 if earlier else 0, "digests": digests}
    record["earlier_content"] = upgrade.earlier_content(record | {"patient": case.patient}, earlier)
    return arrays | {RECORD: record}


def _write_group(ledger: Ledger, tar: Path, samples: Iterator[tuple[str, Any]], drafts: Sequence[Path]) -> None:
    with ledger.lock(tar.name):
        for draft in drafts:
            remove(draft)
        # Another writer may have made it since the store was listed.
        if not (tar.is_file() and index_path(tar).is_file()) and (first := next(samples, None)):
            write_shard(tar, chain([first], samples))


class BScanStore(Store[OctCase]):
    """A tar never changes. A changed scan goes into a new one with a higher revision, and `purge` drops the old."""

    case_type = OctCase

    def __init__(self, root: Path, content: str, create: bool = False) -> None:
        if create and needs_marker(root, TARS_MARKER):
            write_json(root / TARS_MARKER, {"format_version": FORMAT_VERSION, "content": content})
        if content_of(root) != content:
            raise UserError(f"{root} is not a dist_ad store of {content}.")
        check_format(str(root), read_json(root / TARS_MARKER).get("format_version"), FORMAT_VERSION)
        self.root = root
        self._list()

    def _list(self) -> None:
        shards = TarShards(self.root)
        by_revision = sorted(range(len(shards)), key=lambda index: shards.records[index]["revision"])
        self._places = dict(sorted({shards.records[index]["name"]: (shards, index) for index in by_revision}.items()))
        self.shards = shards

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def names(self) -> list[str]:
        return list(self._places)

    def record(self, name: str) -> dict[str, Any]:
        shards, index = self._places[name]
        return shards.records[index]

    def tar_of(self, name: str) -> Path:
        return TarShards.tar_of(*self._places[name])

    def check(self, name: str) -> None:
        self.scan(name)

    def scan(self, name: str, needs_mask: bool = True) -> BScan:
        record, advice = self.record(name), "Delete that tar and shard again."
        if not index_path(self.tar_of(name)).exists():
            # A purge has moved it to another tar since the store was listed.
            self._places = self._places | type(self)(self.root, str(content_of(self.root)))._places
        try:
            shards, index = self._places[name]
            arrays = shards[index]
        except UserError as error:
            raise UserError(f"{error} {advice}") from error
        if {member: array_digest(values) for member, values in arrays.items()} != record["digests"]:
            raise UserError(f"{self.tar_of(name)} is damaged: {name} does not match its checksum. {advice}")
        spacing = record["spacing_mm"] and tuple(record["spacing_mm"])
        return BScan(arrays["image.png"], record["label"], arrays.get("mask.png"), spacing, arrays["roi.png"])

    def case(self, name: str) -> OctCase:
        record = self.record(name)
        own = {key: record[key] for key in _IDENTITY} | upgrade.volume_of_b_scan(record)
        return OctCase(**own, load=partial(self.scan, name), image_digest=record["digests"]["image.png"])

    def content_digest(self, name: str) -> str:
        return digest([self.record(name)[key] for key in ("digests", "label", "spacing_mm")])

    def has_content(self, name: str, recorded: str) -> bool:
        return super().has_content(name, recorded) or (
            name in self and upgrade.b_scan(self.record(name))["earlier_content"] == pseudonym(recorded)
        )

    def add(
        self, cases: Sequence[OctCase], part: Part, workers: int | None, taken: Container[str] = ()
    ) -> tuple[Collection[str], dict[str, str]]:
        ledger, drafts, work, tried, failures = Ledger(self.root), drafts_in(self.root), {}, set(), {}
        load_writer()

        def earlier(case: OctCase) -> dict[str, Any]:
            return self.record(case.name) if case.name in self else {}

        def is_new(case: OctCase) -> bool:
            if case.problem or not (record := earlier(case)) or not self.tar_of(case.name).is_file():
                return True
            if pseudonym(record["annotation_stamp"]) != pseudonym(case.annotation_stamp):
                return True
            return not (case.has_stamp(record["stamp"]) and is_same(record.get("mask_stamp", ""), "", case.masks))

        def samples(group: Sequence[OctCase]) -> Iterator[tuple[str, dict[str, Any]]]:
            for case in group:
                try:
                    with within_memory():
                        sample = _sample(case, earlier(case), case.name in taken)
                except UserError as error:
                    failures[case.name] = str(error)
                    continue
                yield case.name, sample

        # Grouping comes before skipping, so that a run that was killed ends with the same tars.
        for first in part.of(range(0, len(cases), SCANS_PER_TAR)):
            tried |= {case.name for case in cases[first : first + SCANS_PER_TAR]}
            if group := list(filter(is_new, cases[first : first + SCANS_PER_TAR])):
                key = digest([(case.facts(), earlier(case).get("revision")) for case in group])
                tar = self.root / f"scans-{key}.tar"
                left_over = drafts[tar.name] + drafts[index_path(tar).name]
                work[key] = partial(_write_group, ledger, tar, samples(group), left_over)
        if causes := for_each(f"shard, {SCANS_PER_TAR} scans a step", work, workers):
            raise UserError(min(causes.values()))
        return tried, failures

    def purge(self, names: Collection[str]) -> None:
        ledger, shards, by_tar = Ledger(self.root), self.shards, defaultdict(list)
        current = {index for name, (_, index) in self._places.items() if name not in names}
        for index in range(len(shards)):
            by_tar[shards.tar_of(index)].append(index)

        def moved(index: int) -> tuple[str, dict[str, Any]]:
            record = upgrade.b_scan(shards.records[index])
            return record["name"], {**shards.encoded(index), RECORD: record | {"revision": record["revision"] + 1}}

        # Old forms go first, so that a kill cannot leave one as the newest of a name that is to go.
        for tar, held in sorted(by_tar.items(), key=lambda item: max(shards.records[n]["revision"] for n in item[1])):
            if not all(index in current and mark_of(shards.records[index]["patient"]) for index in held):
                if tar.is_file() and (staying := [index for index in held if index in current]):
                    key = digest([[upgrade.b_scan(shards.records[index]) for index in staying]])
                    _write_group(ledger, self.root / f"scans-{key}.tar", map(moved, staying), ())
                remove(index_path(tar))
        # That leaves tars without an index, as a killed writer does. A live writer holds its tar's lock.
        drafts = drafts_in(self.root)
        for name in {*(tar.name for tar in self.root.glob("scans-*.tar")), *drafts}:
            if _OUR_TAR.fullmatch(name) and (drafts[name] or not index_path(self.root / name).exists()):
                with ledger.lock(name):
                    for path in drafts[name] + ([] if index_path(self.root / name).exists() else [self.root / name]):
                        remove(path)
        self._list()

    def tiles(self, refused: dict[str, str]) -> tuple[str, list[Tile]]:
        names, tiles = self.names(), []
        for name in names[:: len(names) // MOST_SHOWN + 1]:
            try:
                tiles.append(tile(name, self.scan(name)))
            except UserError as error:
                refused[name] = str(error)
        legend = f"{len(tiles)} of {len(names)} B-scans, evenly chosen. Orange marks the ROI, and turquoise any mask."
        return legend, tiles
