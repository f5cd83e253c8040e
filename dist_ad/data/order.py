"""Which samples a step trains on. The order follows from the seed alone, and is divided among ranks afterwards."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dist_ad.files import seed_from


@dataclass(frozen=True)
class Draw:
    """One use of one sample."""

    index: int
    #: Seeds everything random about this use: augmentation, dropout and so on.
    seed: int
    #: Its place in the global batch.
    slot: int = 0
    #: Its fraction of the step's loss; 0 for a filler that only keeps a rank in step with the others.
    weight: float = 1.0


@lru_cache(maxsize=4)
def _permutation(seed: int, epoch: int, samples: int) -> np.ndarray:
    return np.random.default_rng(seed_from(seed, "epoch", epoch)).permutation(samples)


def global_batch(seed: int, samples: int, batch_size: int, step: int) -> list[Draw]:
    """Epochs follow one another without a gap, so a batch may span two and no sample is dropped."""
    draws = []
    for slot in range(batch_size):
        position = step * batch_size + slot
        epoch, place = divmod(position, samples)
        index = int(_permutation(seed, epoch, samples)[place])
        draws.append(Draw(index, seed_from(seed, "draw", position), slot, 1 / batch_size))
    return draws


def accumulation(batch_size: int, ranks: int, most: int | None) -> tuple[int, int]:
    """The size and number of a step's micro-batches. Every rank takes equally many, or a collective would hang."""
    largest_part = -(-batch_size // ranks)
    size = min(most or largest_part, largest_part)
    return size, -(-largest_part // size)


def micro_batches(batch: list[Draw], rank: int, ranks: int, most: int | None) -> list[list[Draw]]:
    """This rank's part of `batch`."""
    size, count = accumulation(len(batch), ranks, most)
    mine, filler = batch[rank::ranks], Draw(batch[0].index, batch[0].seed, weight=0)
    return [mine[number * size : (number + 1) * size] or [filler] for number in range(count)]
