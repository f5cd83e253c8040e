"""Scores cases with a trained model. Ranks divide the cases, and a rerun does only the missing ones."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dist_ad.data.case import AnyScan, Case
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import MOST_WORKERS, helpers
from dist_ad.distributed.world import ALONE, World
from dist_ad.errors import Interrupted, OutOfMemory, UserError, log, within_memory
from dist_ad.files import array_digest
from dist_ad.networks.runtime import Device
from dist_ad.pipeline.modality import Prediction
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.predictor import Predictor
from dist_ad.pipeline.results import Record, claimed, tally
from dist_ad.progress import Progress


def _unfinished[C: Case[Any]](
    cases: Sequence[C], is_done: Callable[[C], bool], ranks: World
) -> tuple[list[C], dict[str, str]]:
    """The cases to do, which are the same on every rank, and the cause for each that cannot be done."""
    failures, missing = {}, []
    # Rank 0's view counts, since a network file system may show others an older one.
    for case in cases if ranks.is_main else ():
        try:
            with within_memory():
                missing += [] if is_done(case) else [case.name]
        except UserError as error:
            failures[case.name] = str(error)
    names = set(ranks.gather(missing)[0])
    return [case for case in cases if case.name in names], failures


@torch.no_grad()
def predict_each[S: AnyScan, P: Prediction, C: Case[Any]](
    predictor: Predictor[S, Any, Any, P],
    cases: Sequence[C],
    use: Callable[[C, S, P], object],
    progress: Progress,
    needs_mask: bool = False,
) -> dict[str, str]:
    """Returns the cause of each failure, by case. It ends early when asked to stop. Threads read, and call `use`."""
    failures: dict[str, str] = {}
    size, team = predictor.batch_size, predictor.team
    # On a CPU, the threads round a batch wait their turn, since they would only take cores from the network.
    overlaps = predictor.device.place.type == "cuda" or size == 1

    def read(case: C) -> tuple[S, S, Any]:
        return (scan := case.read(needs_mask)), *predictor.prepared(scan)

    def finish(case: C, prepared: tuple[S, S, Any], output: Any) -> None:
        prediction = predictor.checked(*prepared, output)
        if team.is_main:
            use(case, prepared[0], prediction)

    def fail(case: C, error: UserError) -> None:
        # The team's other ranks have gone on with the scan, and cannot be told.
        if isinstance(error, OutOfMemory) and team.size > 1:
            raise error
        failures[case.name] = str(error)
        progress.advance()

    def infer(batch: list[tuple[C, Any]]) -> list[tuple[C, Any, Any]]:
        try:
            with within_memory():
                outputs = predictor.infer([view for _, (*_, view) in batch]) if batch else []
            return [(case, prepared, output) for (case, prepared), output in zip(batch, outputs, strict=True)]
        except UserError as error:
            if len(batch) == 1:
                fail(batch[0][0], error)
                return []
        # One scan must not fail the rest of its batch.
        return [done for one in batch for done in infer([one])]

    def wait_for(jobs: list[tuple[C, Future[Any]]], are_last: bool) -> Iterator[tuple[C, Any]]:
        while jobs:
            case, job = jobs.pop(0)
            try:
                with within_memory():
                    yield case, job.result()
            except UserError as error:
                fail(case, error)
            else:
                if are_last:
                    progress.advance()

    with helpers(2 if size == 1 else min(torch.get_num_threads(), MOST_WORKERS)) as pool:
        reading = [(case, pool.submit(read, case)) for case in cases[:size]]
        finishing: list[tuple[C, Future[None]]] = []
        for first in range(size, len(cases) + size, size):
            if any(team.gather(stop.requested.is_set())):
                break
            ready = list(wait_for(reading, are_last=False))
            following = ((case, pool.submit(read, case)) for case in cases[first : first + size])
            reading += following if overlaps else []
            list(wait_for([] if overlaps else finishing, are_last=True))
            inferred = infer(ready)
            list(wait_for(finishing, are_last=True))
            finishing += [(done[0], pool.submit(finish, *done)) for done in inferred]
            reading += following
        list(wait_for(finishing, are_last=True))
    return failures


def predict_missing[S: AnyScan, P: Prediction, C: Case[Any]](
    title: str,
    predictor: Predictor[S, Any, Any, P],
    device: Device,
    cases: Sequence[C],
    is_done: Callable[[C], bool],
    use: Callable[[C, S, P], object],
    cache: Path | None,
    needs_mask: bool = False,
) -> tuple[dict[str, str], bool]:
    """Every rank must call this, and gets the cause of each failure, by case, and whether it was asked to stop."""
    ranks, size = world.current(), predictor.batch_size
    missing, failures = _unfinished(cases, is_done, ranks)
    log.info(f"{title}: {len(missing)} of {len(cases)} case(s) to score ({device})")
    if predictor.divides_a_scan and 0 < len(missing) < ranks.size:
        log.info(f"{title}: {ranks.size} ranks share each scan")
        team, mine = ranks, missing
    else:
        # Whole batches in a row: a file is then read by few ranks, and rounding does not depend on their number.
        span = ranks.spans(-(-len(missing) // size))[ranks.rank]
        team, mine = ALONE, missing[span.start * size : span.stop * size]
    with Progress(title, len(mine), visible=ranks.is_main) as progress:
        failures |= predict_each(predictor.ready(device, team, cache), mine, use, progress, needs_mask)
    stopped = any(ranks.gather(progress.done < len(mine)))
    return {case: cause for own in ranks.gather(failures) for case, cause in own.items()}, stopped


def detect(
    model: Model, cases: Sequence[Case[Any]], out: Path, cache: Path | None = None, skipped: Sequence[Record] = ()
) -> tuple[dict[str, str], str]:
    """Returns the cause of each failure, by case, and on rank 0 how many cases have each status."""
    modality, ranks, device = model.detector.modality, world.current(), Device.choose(model.options.runtime)
    predictor, failures = model.predictor, dict[str, str]()

    def save(case: Case[Any], scan: AnyScan, prediction: Prediction) -> None:
        results.save(case, scan, modality.verdict(scan, prediction, model.recipe))

    def doubts_about(case: Case[Any], scored: str | None) -> str | None:
        part, view = predictor.prepared(case.read(False))
        is_same = scored in (None, array_digest(part.image))
        return modality.doubts(predictor.inspect(part, view), model.recipe) if is_same else None

    with claimed(out, model.recipe, cases) if ranks.is_main else nullcontext():
        ranks.barrier()
        results = modality.results(out)
        try:
            is_done = partial(results.holds, doubts_about=doubts_about)
            failures, stopped = predict_missing("detect", predictor, device, cases, is_done, save, cache)
        finally:
            counts = tally(results.write_tables(cases, failures, skipped)) if ranks.is_main else ""
    if stopped:
        raise Interrupted
    return failures, counts
