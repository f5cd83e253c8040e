"""The stages that bring B-scans into the run: phantoms, shard, external and resample."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dist_ad.config.common import PHANTOMS
from dist_ad.config.oct import OctJob
from dist_ad.data.splits import Case, read_listing, write_external_listing, write_listings
from dist_ad.data.tar_shards import RECORD, index_path, write_shard
from dist_ad.distributed import world
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, raise_for_failed_cases, refuse_or_skip
from dist_ad.files import digest, remove_drafts
from dist_ad.oct import store
from dist_ad.oct.cohort import divide
from dist_ad.oct.phantoms import write_phantoms
from dist_ad.oct.scan import Entry
from dist_ad.oct.views import flat_view, square_view
from dist_ad.report.quality import PAGE
from dist_ad.stage import StageContext

log = logging.getLogger(__name__)

Context = StageContext[OctJob]
#: Normal validation scans that are resampled, for watching a training.
MOST_WATCHED = 128


def open_split(listing: Path) -> list[Entry]:
    """The scans that one of the shard stage's lists names."""
    scans = store.BScanStore(listing.parent / "store")
    return [scans.entry(name) for name in read_listing(listing, scans)]


def phantoms(context: Context) -> None:
    write_phantoms(context.out / "scans", context.settings.data.phantoms)


def _into_store(context: Context, source: Path) -> tuple[list[Case], store.BScanStore]:
    entries, root, failures = store.find_cases(source), source, {}
    if not store.is_store(source):
        root = context.shared / f"b-scans-{digest(str(source))[:8]}"
        failures = store.shard(source, entries, root)
        log.info(f"{context.name}: scans and their ROIs are shown in {root / PAGE}")
    refuse_or_skip(failures, len(entries), context.settings.data.skip_bad_cases)
    scans = store.BScanStore(root)
    return [scans.case(entry.name) for entry in entries if entry.name not in failures], scans


def shard(context: Context) -> None:
    data = context.settings.data
    cases, scans = _into_store(context, context.inputs.get("phantoms/scans") or Path(data.source))
    write_listings(context.out, cases, divide(cases, data), scans)


def external(context: Context) -> None:
    data = context.settings.data
    source = Path(str(data.external))
    if data.external == PHANTOMS:
        write_phantoms(source := context.out / "scans", data.phantoms, external=True)
    listings = [context.inputs[f"shard/{split}.json"] for split in ("train", "val")]
    own = store.BScanStore(listings[0].parent / "store")
    seen = [own.case(name) for listing in listings for name in read_listing(listing, own)]
    write_external_listing(context.out, *_into_store(context, source), seen)


def resample(context: Context) -> None:
    side, ranks = context.planned.get("side"), world.current()

    def views(entries: Sequence[Entry]) -> Iterator[tuple[str, dict[str, Any]]]:
        for entry in entries:
            scan = entry.read()
            try:
                arrays = square_view(scan, side) if side else flat_view(scan)
                yield entry.name, arrays | {RECORD: {"patient": entry.patient}}
            except UserError as error:
                log.warning(f"{entry.name} is left out of training. {error}")

    tars = []
    for split in ("train", "val"):
        entries = open_split(context.inputs[f"shard/{split}.json"])
        if split == "val":
            entries = ([entry for entry in entries if entry.label == "normal"] or entries)[:MOST_WATCHED]
        for first in range(0, len(entries), store.SCANS_PER_TAR):
            tars.append((context.out / split / f"views-{first:08d}.tar", entries[first : first + store.SCANS_PER_TAR]))
    mine = [(tar, entries) for tar, entries in ranks.share(tars) if not index_path(tar).exists()]
    for tar, _ in mine:
        remove_drafts(tar.parent, tar.name, index_path(tar).name)
    raise_for_failed_cases(for_each("resample", {str(tar): partial(write_shard, tar, views(own)) for tar, own in mine}))
