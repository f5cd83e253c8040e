"""Measures of a mask or a map against the true mask."""

import numpy as np


def dice(mask: np.ndarray, truth: np.ndarray) -> float:
    total = np.count_nonzero(mask) + np.count_nonzero(truth)
    return 2 * int(np.count_nonzero(mask & truth)) / int(total) if total else 1.0


class PooledPrecision:
    """Average precision over the voxels of any number of scans, in fixed memory.

    Scores are binned by their leading bits, to about one part in 4,000. Negative ones count as zero.
    """

    DROPPED_BITS = 11

    def __init__(self) -> None:
        self._all, self._true = np.zeros((2, 1 << (31 - self.DROPPED_BITS)), np.int64)

    def add(self, scores: np.ndarray, truth: np.ndarray) -> None:
        bins = scores.astype(np.float32, copy=False).view(np.int32).clip(min=0) >> self.DROPPED_BITS
        self._all += np.bincount(bins.ravel("K"), minlength=len(self._all))
        self._true += np.bincount(bins[truth], minlength=len(self._all))

    def value(self) -> float | None:
        hits, flagged = self._true[::-1], self._all[::-1].cumsum()
        return float((hits * (hits.cumsum() / flagged.clip(min=1))).sum() / hits.sum()) if hits.any() else None
