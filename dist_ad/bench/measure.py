"""Times one contender, in a process of its own so that its peak memory is its own."""

import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, baddbmm_flop

from dist_ad.bench.workloads import Work
from dist_ad.config.execution import Runtime
from dist_ad.networks.runtime import Device
from dist_ad.pipeline.detector import JobSettings

Builder = Callable[[Any, Device], Work]

MOST_REPEATS = 5
ENOUGH_SECONDS = 10
#: The side of the matrices whose product shows what a device can do.
MATRIX_SIDE = {"cpu": 2048, "cuda": 8192}


@dataclass(frozen=True)
class Measurement:
    work: str
    seconds: float
    peak_gib: float
    #: The work's matrix products and convolutions, at the rate of one large product.
    floor_seconds: float | None = None


def _median_seconds(work: Work, device: Device) -> float:
    for _ in range(3):
        work.warm_up()
    times: list[float] = []
    while len(times) < MOST_REPEATS and sum(times) < ENOUGH_SECONDS:
        device.synchronise()
        started = time.perf_counter()
        work.run()
        device.synchronise()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * work.times


def _peak_gib(device: Device) -> float:
    if device.place.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30


def count_operations(work: Work) -> int:
    in_place = {torch.ops.aten.baddbmm_: baddbmm_flop.__wrapped__}  # type: ignore[attr-defined]
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        work.run()
    return counter.get_total_flops()


def _floor_seconds(build: Builder, job: JobSettings, device: Device) -> float:
    side = MATRIX_SIDE[device.place.type]
    matrix = torch.randn(side, side, device=device.place, dtype=torch.bfloat16 if device.bf16 else torch.float32)
    rate = 2 * side**3 / _median_seconds(Work.of(lambda: matrix @ matrix.T), device)
    return count_operations(build(job, Device(device.place, device.bf16))) / rate


def measure(build: Builder, job: JobSettings, runtime: Runtime, with_floor: bool = False) -> Measurement:
    warnings.simplefilter("ignore")
    device = Device.choose(runtime)
    seconds = _median_seconds(work := build(job, device), device)
    title, peak = work.title, _peak_gib(device)
    del work
    return Measurement(title, seconds, peak, _floor_seconds(build, job, device) if with_floor else None)


def in_own_process(build: Builder, job: JobSettings, runtime: Runtime, with_floor: bool = False) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, build, job, runtime, with_floor).result()
