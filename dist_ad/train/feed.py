"""Reads a rank's micro-batches ahead of the loop. It uses threads, which a scheduler's signal cannot kill."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

import torch

from dist_ad.data.order import Draw
from dist_ad.distributed.threads import ahead
from dist_ad.train.task import Batch, Samples

STEPS_AHEAD = 3

MicroBatches = list[tuple[Batch, list[Draw]]]


def load_batch(samples: Samples, draws: Sequence[Draw], place: torch.device) -> Batch:
    rows = [samples.draw(draw) for draw in draws]
    batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    if place.type == "cuda":
        return {name: tensor.pin_memory().to(place, non_blocking=True) for name, tensor in batch.items()}
    return batch


class Feed:
    def __init__(self, samples: Samples, steps: Iterable[list[list[Draw]]], place: torch.device) -> None:
        self.samples, self.steps, self.place = samples, steps, place
        self.seconds_waited = 0.0

    def _load(self, step: list[list[Draw]]) -> MicroBatches:
        return [(load_batch(self.samples, draws, self.place), draws) for draws in step]

    def _take(self, loading: Future[MicroBatches]) -> MicroBatches:
        started = time.perf_counter()
        loaded = loading.result()
        self.seconds_waited += time.perf_counter() - started
        return loaded

    def __iter__(self) -> Iterator[MicroBatches]:
        # On a CPU, more readers would only take cores from the step.
        readers = STEPS_AHEAD if self.place.type == "cuda" else 1
        for loading in ahead(self._load, self.steps, STEPS_AHEAD, readers):
            yield self._take(loading)
