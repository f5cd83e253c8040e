"""Ways to choose a threshold from validation scans, by what is known about them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage, stats

from dist_ad.errors import UserError

#: The thresholds that a sweep tries: six to an octave, over all that our scores reach in practice.
LADDER = 0.5 * 2 ** (np.arange(67) / 6)
#: The tail's distribution starts this far below 0. Most of a map is near 0, where ratios say nothing about its tail.
TAIL_ORIGIN = 1
#: Lower quantiles are shaped by the segmentation of lesions, and higher ones by lesions.
TAIL_QUANTILES = (0.75, 0.95)
#: A normal scan is odd if its score is so many times the next one's, or so many quartile ranges of the scores'
#: logarithms above their upper quartile. With fewer than LEAST_PEERS scans, neither says much.
ODD_RATIO, ODD_RANGES, LEAST_PEERS = 2.5, 4, 8


def odd_ones(scores: Mapping[str, float]) -> list[str]:
    """The few scans that stand far above the rest: at most one in ten."""
    names = sorted((name for name in scores if scores[name] > 0), key=scores.__getitem__, reverse=True)
    if len(names) < LEAST_PEERS:
        return []
    logs = np.log([scores[name] for name in names])
    lower, upper = np.quantile(logs, [0.25, 0.75])
    steps, fence = -np.diff(logs), upper + ODD_RANGES * (upper - lower)
    # Where all scores lie close together, even a step beyond the fence must be a fifth.
    is_far = (steps > math.log(ODD_RATIO)) | ((logs[:-1] > fence) & (steps > math.log(1.2)))
    return names[: max(np.flatnonzero(is_far[: max(1, len(names) // 10)]) + 1, default=0)]


def by_dice(mean_dice: np.ndarray, tolerance: float = 0) -> float:
    """The best rung of LADDER. Neighbours are averaged, so that a few scans cannot pick a narrow spike.

    The next one up gives fewer false positives, and is taken if it loses less than `tolerance`.
    """
    best = int(ndimage.convolve1d(mean_dice, [0.25, 0.5, 0.25], mode="nearest").argmax())
    is_as_good = tolerance and best + 1 < len(LADDER) and mean_dice[best + 1] > mean_dice[best] - tolerance
    return float(LADDER[best + bool(is_as_good)])


def by_specificity(normal_scores: Sequence[float], specificity: float) -> float:
    """The score that a new normal scan stays under with at least this probability, as far as so many scans can tell."""
    rank = min(math.ceil(specificity * (len(normal_scores) + 1) - 1e-9), len(normal_scores))
    return float(sorted(normal_scores)[rank - 1])


def vouched_specificity(normal_scans: int, specificity: float) -> float:
    """What `by_specificity` can promise from so many scans."""
    return min(specificity, normal_scans / (normal_scans + 1))


def by_youden(normal_scores: Sequence[float], abnormal_scores: Sequence[float]) -> float:
    """The most sensitivity plus specificity, midway between the two scores on either side of it."""
    levels = np.unique([*normal_scores, *abnormal_scores])
    groups = normal_scores, abnormal_scores
    specificity, missed = (np.searchsorted(np.sort(scores), levels, "right") / len(scores) for scores in groups)
    best = int((specificity - missed).argmax())
    return float(levels[best : best + 2].mean())


def block_peaks(scores: np.ndarray, region: np.ndarray, block: Sequence[int]) -> np.ndarray:
    """The highest score in each block of voxels that lies mostly in `region`."""
    peaks, inside = scores, region.astype(int)
    for axis, side in enumerate(block):
        starts = np.arange(0, scores.shape[axis], side)
        peaks, inside = np.maximum.reduceat(peaks, starts, axis), np.add.reduceat(inside, starts, axis)
    return peaks[inside > inside.max() / 2]


def by_robust_tail(peaks_of_scans: Sequence[np.ndarray]) -> float:
    """The level that normal tissue passes once in two scans, from scans that may hold lesions.

    A Frechet distribution through TAIL_QUANTILES of the blocks' peaks is extrapolated to the far tail. Lesions
    raise the result by their number, never by their brightness: by about 14% if they reach 1 block in 100.
    """
    peaks = np.concatenate(peaks_of_scans)
    peaks = peaks[peaks > 0]
    if len(peaks) < 4 * len(peaks_of_scans):
        raise UserError("The validation maps are nearly empty, so no threshold can be estimated. Train for longer.")
    lower, upper = np.log(TAIL_ORIGIN + np.quantile(peaks, TAIL_QUANTILES))
    at_lower, at_upper, at_tail = stats.gumbel_r.ppf([*TAIL_QUANTILES, 1 - len(peaks_of_scans) / (2 * len(peaks))])
    return math.exp(lower + (upper - lower) * (at_tail - at_lower) / (at_upper - at_lower)) - TAIL_ORIGIN
