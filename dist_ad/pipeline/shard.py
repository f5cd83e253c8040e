"""From a source to its cases, and from those to a store."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dist_ad.config.section import absolute
from dist_ad.data.case import Case
from dist_ad.data.ledger import WHOLE, Ledger, Part
from dist_ad.data.splits import read_listing
from dist_ad.data.store import content_of
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, log
from dist_ad.files import digest
from dist_ad.pipeline.modality import AnyModality, Modality


def find_cases[C: Case[Any]](modality: Modality[C, Any, Any, Any], source: Path) -> list[C]:
    """The cases in a store, a manifest or a folder."""
    if not source.exists():
        raise UserError(f"There is no {source}. Give the folder that holds the scans, a manifest or a store.")
    if not (content := content_of(source)):
        return modality.discover(Path(absolute(str(source))))
    if content != modality.store_content:
        raise UserError(f"{source} is a store of {content}, and {modality.store_content} are needed.")
    store, outdated = modality.store(source), Ledger(source).outdated()
    return [replace(store.case(name), problem=outdated.get(name)) for name in store.names()]


def shard[C: Case[Any]](
    modality: AnyModality, source: Path, cases: Sequence[C], root: Path, workers: int | None = None, part: Part = WHOLE
) -> dict[str, str]:
    """Add the cases of `source` that are new or changed. Returns the cause of each failure, by case."""
    from dist_ad.report.page import write_quality_page

    store, ledger = modality.store(root, create=True), Ledger(root)
    ledger.expect(source, [case.name for case in cases], set(store.names()))
    tried, failures = store.add(cases, part, workers)
    ledger.note_refusals(tried, failures)
    with ledger.lock():
        refused = ledger.refused()
        write_quality_page(root, *modality.store(root).tiles(refused), refused)
    return failures


def verify(modality: AnyModality, root: Path) -> tuple[int, dict[str, str]]:
    """The number of cases, and the cause for each that is damaged or missing."""
    names = (store := modality.store(root)).names()
    damaged = for_each("verify", {name: partial(store.check, name) for name in names})
    return len(names), damaged | Ledger(root).missing(names)


def stored[C: Case[Any]](
    modality: Modality[C, Any, Any, Any], source: Path, folder: Path
) -> tuple[list[C], dict[str, str], Path]:
    """The cases of `source` as a store has them, each failure's cause, and that store, made in `folder`."""
    cases = find_cases(modality, source)
    if content_of(source):
        return cases, {}, source
    failures = shard(modality, source, cases, root := folder / f"{modality.store_prefix}-{digest(str(source))[:8]}")
    log.info(f"The scans are shown in {root / 'quality.html'}")
    store = modality.store(root)
    return [store.case(case.name) for case in cases if case.name not in failures], failures, root


def listed[C: Case[Any]](modality: Modality[C, Any, Any, Any], listing: Path) -> list[C]:
    """The cases that one of the shard stage's lists names."""
    return read_listing(listing, modality.store(listing.parent / "store"))
