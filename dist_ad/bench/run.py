"""`dist-ad bench`: each contender runs in a process of its own, so that its peak memory is its own."""

import logging
import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from dist_ad.bench import peers, workloads
from dist_ad.config.common import Runtime
from dist_ad.config.pet import PetJob
from dist_ad.errors import UserError
from dist_ad.models.runtime import Device

log = logging.getLogger(__name__)

Builder = Callable[[PetJob, Device], workloads.Work]

OURS: dict[str, Builder] = {"score": workloads.score, "performer_step": workloads.performer_step}
PEER_PACKAGES = {"score": "monai", "performer_step": "performer_pytorch"}
#: The paper's networks on inputs that take seconds. With more layers, performer-pytorch needs over 16 GB.
CPU_SIZES = {
    "score": ["field_of_view.shape=48,48,48"],
    "performer_step": ["field_of_view.shape=128,128,64", "performer.network.layers=2"],
}
MOST_REPEATS = 5
ENOUGH_SECONDS = 10


def _measure(build: Builder, job: PetJob, runtime: Runtime) -> tuple[float, float]:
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


def _in_own_process(build: Builder, job: PetJob, runtime: Runtime) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, build, job, runtime).result()


def _peer_settings(name: str, job: PetJob, kernel_source: Path | None) -> Iterator[tuple[str, Builder, Runtime]]:
    """The peer as shipped, then each way to tune it."""
    device = Device.choose(job.runtime)
    precisions = ["bf16"] if device.bf16 else ["fp32"]
    shipped: Builder = partial(peers.score, channels_last=False)
    tuned: Builder = partial(peers.score, channels_last=True)
    label = "channels-last"
    if name == "performer_step":
        on_gpu = device.place.type == "cuda"
        shipped = partial(peers.performer_step, tf32=False, kernel_source=kernel_source if on_gpu else None)
        label = "native kernel" if kernel_source else "no native kernel"
        tuned = partial(peers.performer_step, tf32=on_gpu, kernel_source=kernel_source)
        precisions = sorted({"fp32", *precisions})
    yield "as shipped", shipped, job.runtime.model_copy(update={"precision": "fp32", "compile": False})
    for precision in precisions:
        for compiled in (False, True):
            runtime = job.runtime.model_copy(update={"precision": precision, "compile": compiled})
            yield f"{precision}, {label}{', compiled' if compiled else ''}", tuned, runtime


def _compare(name: str, overrides: Sequence[str], kernel_source: Path | None) -> dict[str, Any]:
    device = Device.choose(workloads.paper_job(*overrides).runtime)
    job = workloads.paper_job(*(CPU_SIZES[name] if device.place.type == "cpu" else []), *overrides)
    seconds, peak_gib = _in_own_process(OURS[name], job, job.runtime)
    log.info(f"{name}: ours ({device}): {seconds:.3f} s, {peak_gib:.1f} GiB")
    peer = {}
    if not find_spec(PEER_PACKAGES[name]):
        log.warning(f"{PEER_PACKAGES[name]} is not installed, so {name} has no peer. Install the 'bench' extra.")
    else:
        for label, build, runtime in _peer_settings(name, job, kernel_source):
            try:
                peer[label], peer_gib = _in_own_process(build, job, runtime)
                log.info(f"{name}: {PEER_PACKAGES[name]} ({label}): {peer[label]:.3f} s, {peer_gib:.1f} GiB")
            except Exception as error:  # Too little memory or no compiler rules out one setting, not the run.
                log.warning(f"{name}: {PEER_PACKAGES[name]} ({label}) failed: {str(error).strip()[:200]}")
    fastest = min(peer, key=peer.__getitem__, default=None)
    return {
        "name": name,
        "work": workloads.describe(name, job),
        "device": device.place.type,
        "seconds": seconds,
        "peak_gib": peak_gib,
        "peer_seconds": peer[fastest] if fastest else None,
        "peer_settings": fastest,
        "peer_shipped_seconds": peer.get("as shipped"),
    }


def bench(names: Sequence[str], overrides: Sequence[str], kernel_source: Path | None) -> list[dict[str, Any]]:
    if unknown := set(names) - set(OURS):
        raise UserError(f"There is no benchmark '{unknown.pop()}'. Choose from: {', '.join(OURS)}.")
    if kernel_source and not (kernel_source / "fast_transformers" / "causal_product").is_dir():
        raise UserError(f"{kernel_source} is not the unpacked source of pytorch-fast-transformers.")
    rows = [_compare(name, overrides, kernel_source) for name in names or OURS]
    table = Table("Work (random weights and inputs)", "Ours", "Peak", "Peer as shipped", "Peer tuned", "Ratio")
    for row in rows:
        shipped, tuned = (f"{row[key]:.3f} s" if row[key] else "-" for key in ("peer_shipped_seconds", "peer_seconds"))
        ratio = f"{row['peer_seconds'] / row['seconds']:.1f}x" if row["peer_seconds"] else "-"
        table.add_row(row["work"], f"{row['seconds']:.3f} s", f"{row['peak_gib']:.1f} GiB", shipped, tuned, ratio)
    Console().print(table)
    return rows
