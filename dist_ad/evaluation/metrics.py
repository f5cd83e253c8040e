"""Measures of scores, masks and maps against the truth."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

OF_OK_SCANS = {"auroc_of_ok_scans": "AUROC of the ok scans alone", "dice_of_ok_scans": "Dice of the ok scans alone"}
CAVEATS = {
    "unreliable_scans": "Unreliable scans, which count as wrong answers, and in the AUROC by their scores",
    "failed_scans": "Failed scans, which count as wrong answers",
    "repeated_scans": "Second copies of an image, which do not count",
    "edited_masks": "Masks that were edited, and count as they now are",
}


def mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None


def summary(metrics: Mapping[str, Any], titles: Mapping[str, str]) -> dict[str, str]:
    """The figures that could be measured, as text, by their titles."""

    def text(key: str) -> str:
        interval = metrics.get(f"{key}_interval")
        return f"{metrics[key]:.3f}" + (" (95% over patients: {:.3f} to {:.3f})".format(*interval) if interval else "")

    figures = {title: text(key) for key, title in {**titles, **OF_OK_SCANS}.items() if metrics.get(key) is not None}
    return figures and figures | {title: str(metrics[key]) for key, title in CAVEATS.items() if metrics.get(key)}


def as_counted(cases: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A case without a verdict has the wrong flag. One without a score has one beyond all on the wrong side."""
    top = max((case["score"] or 0 for case in cases), default=0)
    wrong = {True: {"flagged": 0, "score": -1}, False: {"flagged": 1, "score": top + 1}}
    return [case | {key: own for key, own in wrong[case["abnormal"]].items() if case[key] is None} for case in cases]


def dice(mask: np.ndarray, truth: np.ndarray) -> float:
    total = np.count_nonzero(mask) + np.count_nonzero(truth)
    return 2 * int(np.count_nonzero(mask & truth)) / int(total) if total else 1.0


def weighted_auroc(levels: np.ndarray, abnormal: np.ndarray, weights: np.ndarray) -> float:
    """`levels` number the distinct scores in rising order."""
    positives, negatives = (np.bincount(levels, weights * chosen) for chosen in (abnormal, ~abnormal))
    pairs = positives.sum() * negatives.sum()
    return float((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs) if pairs else np.nan


def auroc(scores: Sequence[float], abnormal: Sequence[bool]) -> float | None:
    """None unless there are both kinds of scan."""
    if len(set(abnormal)) < 2:
        return None
    return weighted_auroc(np.unique(scores, return_inverse=True)[1], np.array(abnormal), np.ones(len(scores)))


def average_precision(every: np.ndarray, true: np.ndarray) -> float:
    """From the counts in bins of rising score."""
    hits, flagged = true[::-1], every[::-1].cumsum()
    return float((hits * (hits.cumsum() / flagged.clip(min=1))).sum() / hits.sum()) if hits.any() else np.nan


class PooledPrecision:
    """Average precision over the voxels of any number of scans, in fixed memory.

    Scores are binned by their leading bits, to about one part in 4,000. Negative ones count as zero.
    """

    DROPPED_BITS = 11
    #: So many bins make one of a patient's own.
    MERGED_BINS = 256

    def __init__(self) -> None:
        self._all, self._true = np.zeros((2, 1 << (31 - self.DROPPED_BITS)), np.int64)
        self.by_patient: dict[str, np.ndarray] = {}

    def add(self, scores: np.ndarray, truth: np.ndarray, patient: str | None = None) -> None:
        bins = scores.astype(np.float32, copy=False).view(np.int32).clip(min=0) >> self.DROPPED_BITS
        every, true = (np.bincount(chosen, minlength=len(self._all)) for chosen in (bins.ravel("K"), bins[truth]))
        self._all += every
        self._true += true
        if patient is not None:
            merged = np.stack([counts.reshape(-1, self.MERGED_BINS).sum(1) for counts in (every, true)])
            self.by_patient[patient] = merged + self.by_patient.get(patient, 0)

    def value(self) -> float | None:
        return average_precision(self._all, self._true) if self._true.any() else None

    def curve(self, points: int = 100) -> list[list[float]]:
        """Recall and precision, at the highest thresholds that reach evenly spaced recalls."""
        hits, flagged = self._true[::-1].cumsum(), self._all[::-1].cumsum()
        if not hits[-1]:
            return []
        at = np.unique(np.searchsorted(hits, np.linspace(1, hits[-1], points)))
        return np.stack([hits[at] / hits[-1], hits[at] / flagged[at]], 1).round(4).tolist()

    def _lowest_score(self, bin_number: int) -> float:
        return float(np.array(bin_number << self.DROPPED_BITS, np.int32).view(np.float32))

    def best_dice(self) -> tuple[float, float]:
        """The highest Dice over all the voxels together, and the threshold that scores must reach to give it."""
        hits, flagged = self._true[::-1].cumsum(), self._all[::-1].cumsum()
        values = 2 * hits / (flagged + hits[-1]).clip(min=1)
        return float(values.max()), self._lowest_score(len(values) - 1 - int(values.argmax()))

    def level_above(self, fraction: float) -> float:
        """The lowest threshold that at least this fraction of the scores lie under."""
        return self._lowest_score(int(np.searchsorted(self._all.cumsum(), fraction * self._all.sum())) + 1)
