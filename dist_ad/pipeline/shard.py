"""From a source to its cases, and from those to a store."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dist_ad.config.section import absolute
from dist_ad.data import pseudonyms
from dist_ad.data.case import Case
from dist_ad.data.corrections import departures
from dist_ad.data.ledger import WHOLE, Ledger, Part
from dist_ad.data.listings import read_listing
from dist_ad.data.stamps import mark_twins, source_key
from dist_ad.data.store import Store, content_of
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, log
from dist_ad.files import digest, files_under
from dist_ad.imaging.archives import on_disk
from dist_ad.keeping import free_name, replacing_ours
from dist_ad.pipeline.modality import AnyModality, Modality
from dist_ad.sources.manifest import is_manifest, read_manifest
from dist_ad.sources.survey import Survey, announce, shared_by_tasks


def _refused[C: Case[Any]](store: Store[C], was_stored: bool) -> list[C]:
    """The cases that sharding refused, and that the store does not hold."""
    known = (ledger := Ledger(store.root)).refused_cases()
    return [
        store.case_type(**known[name]["case"] | {"problem": cause, "load": None})
        for name, cause in ledger.outdated().items()
        if name in known and name not in store and known[name].get("was_stored", False) == was_stored
    ]


def survey(modality: AnyModality, source: Path, part: Part = WHOLE) -> Survey:
    """Of a folder or a manifest. It says what it has understood."""
    if not source.exists():
        raise UserError(f"There is no {source}. Give the folder that holds the scans, a manifest or a store.")
    search = partial(modality.survey, source := Path(absolute(str(source))))
    if part.count > 1:
        rows = read_manifest(source, modality.columns) if is_manifest(source) else []
        paths = {source, *(on_disk(path) for row in rows for path in row.paths())}
        state = source_key(file for path in paths for file in files_under(path))
        search = partial(shared_by_tasks, search, [modality.name, str(source)], state)
    (found := search()).announce()
    return found


def find_cases[C: Case[Any]](
    modality: Modality[C, Any, Any, Any], source: Path, needs_labels: bool = True, part: Part = WHOLE
) -> list[C]:
    """The cases in a store, a manifest or a folder."""
    if not (content := content_of(source)):
        found = survey(modality, source, part)
        if needs_labels:
            found.check_is_settled()
        cases = modality.cases(found.findings)
        mark_twins(stamp for case in cases for stamp in case.stamps())
        return cases
    if content != modality.store_content:
        raise UserError(f"{source} is a store of {content}, and {modality.store_content} are needed.")
    store, outdated = modality.store(source), Ledger(source).outdated()
    Ledger(source).check_is_finished(store.names())
    cases = [replace(store.case(name), problem=outdated.get(name)) for name in store.names()]
    announce(cases, masks=sum(any(part.startswith("mask") for part in store.record(c.name)["digests"]) for c in cases))
    return sorted([*cases, *_refused(store, was_stored=True)], key=lambda case: case.name)


def _held[C: Case[Any]](store: Store[C]) -> dict[str, C]:
    """Without the damaged ones, which `verify` names."""
    held = {}
    for name in store.names():
        with suppress(UserError):
            held[name] = store.case(name)
    return held


def _check_secret(root: Path, cases: Sequence[Case[Any]], staying: Sequence[Case[Any]]) -> None:
    """Under two secrets one patient would have two keys, and could land in two splits."""
    marks = {pseudonyms.mark_of(pseudonyms.pseudonym(case.patient)) for case in staying}
    if marks and pseudonyms.own_mark() not in marks and not all(pseudonyms.mark_of(case.patient) for case in cases):
        raise UserError(
            f"The patients in {root} have keys from another secret than yours, so new scans cannot be matched to them. "
            f"Set {pseudonyms.VARIABLE} to the content of {pseudonyms.secret_file()} where it was made. "
            "If no patient is in both, shard into a new store, and then shard that store into this one."
        )


def _move_out(modality: AnyModality, store: Store[Any], cases: Sequence[Case[Any]]) -> set[str]:
    """Copy them into a new store beside this one. Returns those that are safe there."""
    if not cases:
        return set()
    aside = modality.store(free_name(Ledger(store.root).aside(), "scans"), create=True)
    tried, failures = aside.add(cases, WHOLE, None)
    log.warning(
        f"{len(cases)} case(s), such as {cases[0].name}, have left their source or are now refused. "
        f"They are moved to the store {aside.root}. To have them back, shard that into {store.root}."
    )
    return set(tried) - failures.keys()


def _follow(modality: AnyModality, root: Path, source: Path, offered: Mapping[str, str], state: str) -> None:
    """Once the source's every case has been seen: take out what it no longer has."""
    held, ledger = _held(store := modality.store(root)), Ledger(root)
    renamed, removed, kept = departures(store, held, source, offered)
    if kept:
        log.warning(
            f"{len(kept)} case(s), such as {min(kept)}, are no longer in {source}, which looks emptied or unmounted. "
            "The store keeps them. To be rid of them, shard into a new store."
        )
    outdated = ledger.outdated().keys() & ledger.refused_cases().keys() & held.keys()
    ledger.note_refusals((), {}, {name: {"was_stored": True} for name in outdated})
    moved = _move_out(modality, store, [held[name] for name in sorted(removed | outdated)])
    store.purge(renamed | moved)
    ledger.finish(source, state, set(offered), renamed | (moved - outdated), kept | (removed - moved))


def _out_of_reach[C: Case[Any]](cases: Sequence[C], held: Mapping[str, C]) -> dict[str, str]:
    """A manifest still lists the files of a source that is emptied or unmounted. Their stored forms stand."""
    sources = {case.source for case in held.values()}
    known = (case for case in cases if case.name in held or case.source in sources)
    return {case.name: case.problem for case in known if case.problem and not os.path.exists(case.source)}  # noqa: PTH110


def shard[C: Case[Any]](
    modality: AnyModality, source: Path, cases: Sequence[C], root: Path, workers: int | None = None, part: Part = WHOLE
) -> dict[str, str]:
    """Make the store follow `source`, which has these cases. Returns the cause of each failure, by case."""
    from dist_ad.report.page import write_quality_page

    source, ledger = Path(absolute(str(source))), Ledger(root)
    modality.store(root, create=True)
    with ledger.lock():
        held = _held(store := modality.store(root))
        unreached = _out_of_reach(cases, held)
        facts = {case.name: case.facts() for case in cases if case.name not in unreached}
        _check_secret(root, cases, [case for name, case in held.items() if name not in facts or part != WHOLE])
        ledger.begin(source, facts.keys(), state := digest(facts), held.keys(), part)
        taken = ledger.offered(source)[1]
    tried, failures = store.add([case for case in cases if case.name in facts], part, workers, taken)
    with ledger.lock():
        ledger.note_refusals(tried, failures, {name: {"case": facts[name]} for name in failures})
        if ledger.end_part(source, state, part):
            absent = {case.source for case in cases if case.name in unreached}
            offered = {name: case.source for name, case in held.items() if name in unreached or case.source in absent}
            _follow(modality, root, source, offered | {name: own["source"] for name, own in facts.items()}, state)
        refused = ledger.refused()
        with replacing_ours(root / "quality.html", ledger.aside) as draft:
            write_quality_page(draft, *modality.store(root).tiles(refused), refused)
    return failures | unreached


def verify(modality: AnyModality, root: Path) -> tuple[int, dict[str, str]]:
    """The number of cases, and the cause for each that is damaged or missing."""
    names = (store := modality.store(root)).names()
    faults = for_each("verify", {name: partial(store.check, name) for name in names}) | Ledger(root).missing(names)
    if not faults:
        Ledger(root).check_is_finished(names)
    return len(names), faults


def stored[C: Case[Any]](
    modality: Modality[C, Any, Any, Any], source: Path, folder: Path
) -> tuple[list[C], list[C], Store[C]]:
    """The cases of `source`, those that were refused before it became a store, and that store, or one in `folder`."""
    cases = find_cases(modality, source)
    if content_of(source):
        # An earlier release may have added plain digests beside the pseudonyms.
        cases = [replace(case, patient=pseudonyms.pseudonym(case.patient)) for case in cases]
        return cases, _refused(store := modality.store(source), was_stored=False), store
    failures = shard(modality, source, cases, root := folder / f"{modality.store_prefix}-{digest(str(source))[:8]}")
    log.info(f"The scans are shown in {root / 'quality.html'}")
    store = modality.store(root)

    def as_stored(case: C) -> C:
        if case.name not in failures:
            return store.case(case.name)
        return replace(case, patient=pseudonyms.pseudonym(case.patient), problem=failures[case.name])

    return list(map(as_stored, cases)), [], store


def listed[C: Case[Any]](modality: Modality[C, Any, Any, Any], listing: Path) -> list[C]:
    """The cases that one of the shard stage's lists names."""
    return read_listing(listing, modality.store(listing.parent / "store"))
