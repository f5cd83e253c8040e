"""Runs a detector over B-scans: in batches on the device, with reading and writing in threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from dist_ad.distributed import stop
from dist_ad.distributed.threads import MOST_WORKERS, helpers
from dist_ad.errors import UserError
from dist_ad.models.runtime import Device
from dist_ad.oct.detector import Detector, Finding
from dist_ad.oct.scan import BScan, Entry
from dist_ad.progress import Progress

BATCH = 8


@torch.no_grad()
def examine(
    detector: Detector,
    entries: Sequence[Entry],
    device: Device,
    use: Callable[[Entry, BScan, Finding], object],
    progress: Progress,
) -> dict[str, str]:
    """Returns the cause of each failure, by case. It ends early when asked to stop. Threads call `use`."""
    failures = {}

    def read(entry: Entry) -> tuple[BScan, Any]:
        scan = entry.read()
        return scan, detector.view(scan)

    def finish(entry: Entry, scan: BScan, view: Any, output: Any) -> None:
        use(entry, scan, detector.finding(scan, view, output))

    def gather(jobs: Sequence[tuple[Entry, Future[Any]]], are_last: bool) -> list[tuple[Entry, Any]]:
        done = []
        for entry, job in jobs:
            try:
                done.append((entry, job.result()))
            except UserError as error:
                failures[entry.name] = str(error)
            if are_last or entry.name in failures:
                progress.advance()
        return done

    batches = [entries[first : first + BATCH] for first in range(0, len(entries), BATCH)]
    with helpers(min(torch.get_num_threads(), MOST_WORKERS)) as pool:
        reading = [(entry, pool.submit(read, entry)) for entry in entries[:BATCH]]
        finishing: list[tuple[Entry, Future[None]]] = []
        for following in [*batches[1:], []]:
            if stop.requested.is_set():
                break
            ready = gather(reading, are_last=False)
            reading = [(entry, pool.submit(read, entry)) for entry in following] if device.place.type == "cuda" else []
            gather(finishing, are_last=True)
            with device.autocast():
                outputs = detector.infer([view for _, (_, view) in ready], device) if ready else []
            finishing = [
                (e, pool.submit(finish, e, own[0], own[1], out)) for (e, own), out in zip(ready, outputs, strict=True)
            ]
            # On a CPU the threads wait their turn, since they would only take cores from the network.
            reading = reading or [(entry, pool.submit(read, entry)) for entry in following]
        gather(finishing, are_last=True)
    return failures
