"""Work on many cases over this process's cores. Decompression and NumPy release the GIL, so threads scale."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.progress import Progress

#: Each worker holds a whole scan in memory.
MOST_WORKERS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(title: str, work: Mapping[str, Callable[[], object]], workers: int | None = None) -> dict[str, str]:
    """Do each case's work, and return the cause of each failure. A bad case does not stop the others."""
    failures = {}
    pool = ThreadPoolExecutor(workers or min(cores(), MOST_WORKERS))
    try:
        results = {case: pool.submit(function) for case, function in work.items()}
        with Progress(title, len(work)) as progress:
            for case, result in stop.between(results.items()):
                try:
                    result.result()
                except UserError as error:
                    failures[case] = str(error)
                progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return failures
