"""Work on many cases over this machine's cores."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from copy import copy
from functools import partial

from threadpoolctl import threadpool_limits

from dist_ad.distributed import stop
from dist_ad.errors import OutOfMemory, UserError, log, within_memory
from dist_ad.progress import Progress

#: Each worker holds a whole scan in memory.
MOST_WORKERS = 8
#: With fewer cases than this for each worker, processes take longer to start than they save.
CASES_WORTH_A_PROCESS = 6


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _without_openmp() -> None:
    """A helper that starts a team of its own crowds the cores, and OpenMP then slows every operation of the others."""
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # PyTorch sets a thread's team size at its first call there.
        threadpool_limits(1, "openmp")
        # The MKL inside PyTorch hides from threadpoolctl, and torch.set_num_threads would reach other threads too.
        if limit_mkl := getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None):
            limit_mkl(1)


def helpers(count: int) -> ThreadPoolExecutor:
    """Threads that each use one core."""
    return ThreadPoolExecutor(count, initializer=_without_openmp)


def ahead[T, R](read: Callable[[T], R], items: Iterable[T], count: int = 1, threads: int = 1) -> Iterator[Future[R]]:
    """The reading of each item in order, while helpers are up to `count` items further on."""
    pool, started = helpers(threads), deque[Future[R]]()
    try:
        for item in items:
            started.append(pool.submit(read, item))
            if len(started) > count:
                yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


def in_helpers[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Each item's result from a single thread, since a team would split PyTorch's sums and round them differently."""
    workers = min(cores(), MOST_WORKERS)
    return [started.result() for started in stop.between(ahead(function, items, workers, workers))]


def _serve_parent() -> None:
    """The parent alone answers signals, and no worker outlives it."""

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _letting_go(function: Callable[[], Sequence[str] | None]) -> Sequence[str] | None:
    """An error's traceback would keep the case's arrays for as long as its result is kept."""
    try:
        with within_memory():
            return function()
    except UserError as error:
        failure = copy(error)
    raise failure


def _alone(function: Callable[[], Sequence[str] | None]) -> Sequence[str] | None:
    with threadpool_limits(1, "blas"):
        return _letting_go(function)


def for_each(
    title: str,
    work: Mapping[str, Callable[[], Sequence[str] | None]],
    workers: int | None = None,
    apart: bool = False,
    may_repeat: bool = False,
) -> dict[str, str]:
    """Do each case's work, which may return warnings. Returns the cause of each failure; the other cases finish.

    Threads suit work that is mostly decompression and NumPy. `apart` allows processes, for work that is mostly Python.
    Work that `may_repeat` can be called twice.
    """
    failures, starved, workers = dict[str, str](), list[str](), workers or min(cores(), MOST_WORKERS)

    def note(case: str, outcome: Callable[[], Sequence[str] | None]) -> None:
        try:
            for warning in outcome() or ():
                log.warning(f"{case}: {warning}")
        except UserError as error:
            failures[case] = str(error)
            starved.extend([case] if isinstance(error, OutOfMemory) else [])

    in_processes = apart and workers > 1 and len(work) >= CASES_WORTH_A_PROCESS * workers
    spawn = multiprocessing.get_context("spawn")
    pool: Executor = ProcessPoolExecutor(workers, spawn, _serve_parent) if in_processes else helpers(workers)
    try:
        # The workers fill the cores, so a matrix product must not start more threads.
        most_threads = 1 if min(workers, len(work)) > 1 else None
        with threadpool_limits(most_threads, "blas"), Progress(title, len(work)) as progress:
            results = {case: pool.submit(_alone if in_processes else _letting_go, job) for case, job in work.items()}
            for case, result in stop.between(results.items()):
                note(case, result.result)
                progress.advance()
            # The memory may have gone to other cases, so each gets a second try by itself.
            for case in stop.between(starved.copy() if min(workers, len(work)) > 1 and may_repeat else []):
                del failures[case]
                note(case, partial(_letting_go, work[case]))
    except BrokenExecutor as error:
        advice = "Finished cases are kept. If it ran out of memory, try fewer --workers."
        raise UserError(f"A worker died at about case {progress.done + 1} of {len(work)}. {advice}") from error
    finally:
        pool.shutdown(cancel_futures=True)
    return failures
