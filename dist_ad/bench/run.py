"""`dist-ad bench`: each contender runs in a process of its own, so that its peak memory is its own."""

import logging
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from dist_ad.bench.contests import CONTESTS, Builder
from dist_ad.config.common import JobSettings, Runtime
from dist_ad.config.load import JOBS, foreign_keys, load_job, runtime_of
from dist_ad.errors import UserError
from dist_ad.models.runtime import Device

log = logging.getLogger(__name__)

MOST_REPEATS = 5
ENOUGH_SECONDS = 10


def _measure(build: Builder, job: JobSettings, runtime: Runtime) -> tuple[float, float]:
    """The median time, and the peak memory in GiB."""
    warnings.simplefilter("ignore")
    device = Device.choose(runtime)
    work = build(job, device)
    for _ in range(2):
        work.warm_up()
    times: list[float] = []
    while len(times) < MOST_REPEATS and sum(times) < ENOUGH_SECONDS:
        device.synchronise()
        started = time.perf_counter()
        work.run()
        device.synchronise()
        times.append(time.perf_counter() - started)
    if device.place.type == "cuda":
        return statistics.median(times), torch.cuda.max_memory_allocated() / 2**30
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return statistics.median(times), peak / 2**30


def _in_own_process(build: Builder, job: JobSettings, runtime: Runtime) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, build, job, runtime).result()


def _for_job(job: str, overrides: Sequence[str]) -> list[str]:
    """Without the keys that belong to other jobs alone."""
    return [override for override in overrides if override.partition("=")[0] not in foreign_keys(JOBS[job])]


def _compare(name: str, overrides: Sequence[str], kernel_source: Path | None) -> dict[str, Any]:
    contest, device = CONTESTS[name], Device.choose(runtime_of(overrides))
    sizes = contest.on_a_cpu if device.place.type == "cpu" else []
    job = load_job(contest.job, [*contest.overrides, *sizes, *_for_job(contest.job, overrides)])
    seconds, peak_gib = _in_own_process(contest.ours, job, job.runtime)
    log.info(f"{name}: ours ({device}): {seconds:.3f} s, {peak_gib:.1f} GiB")
    peer = {}
    if not find_spec(contest.peer_package):
        log.warning(f"{contest.peer_package} is not installed, so {name} has no peer. Install the 'bench' extra.")
    else:
        for label, build, runtime in contest.peer(job.runtime, kernel_source):
            try:
                peer[label], peer_gib = _in_own_process(build, job, runtime)
                log.info(f"{name}: {contest.peer_package} ({label}): {peer[label]:.3f} s, {peer_gib:.1f} GiB")
            except Exception as error:  # Too little memory or no compiler rules out one setting, not the run.
                log.warning(f"{name}: {contest.peer_package} ({label}) failed: {str(error).strip()[:200]}")
    fastest = min(peer, key=peer.__getitem__, default=None)
    return {
        "name": name,
        "work": contest.describe(job),
        "device": device.place.type,
        "seconds": seconds,
        "peak_gib": peak_gib,
        "peer_seconds": peer[fastest] if fastest else None,
        "peer_settings": fastest,
        "peer_shipped_seconds": peer.get("as shipped"),
    }


def bench(names: Sequence[str], overrides: Sequence[str], kernel_source: Path | None) -> list[dict[str, Any]]:
    if unknown := set(names) - set(CONTESTS):
        raise UserError(f"There is no benchmark '{unknown.pop()}'. Choose from: {', '.join(CONTESTS)}.")
    if kernel_source and not (kernel_source / "fast_transformers" / "causal_product").is_dir():
        raise UserError(f"{kernel_source} is not the unpacked source of pytorch-fast-transformers.")
    rows = [_compare(name, overrides, kernel_source) for name in names or CONTESTS]
    table = Table("Work (random weights and inputs)", "Ours", "Peak", "Peer as shipped", "Peer tuned", "Ratio")
    for row in rows:
        shipped, tuned = (f"{row[key]:.3f} s" if row[key] else "-" for key in ("peer_shipped_seconds", "peer_seconds"))
        ratio = f"{row['peer_seconds'] / row['seconds']:.1f}x" if row["peer_seconds"] else "-"
        table.add_row(row["work"], f"{row['seconds']:.3f} s", f"{row['peak_gib']:.1f} GiB", shipped, tuned, ratio)
    Console().print(table)
    return rows
