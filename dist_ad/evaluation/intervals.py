"""How sure a figure is. Everything here counts patients, since one patient's scans are not independent."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import stats

from dist_ad.evaluation.metrics import PooledPrecision, auroc, average_precision, weighted_auroc

RESAMPLES = 2000
#: A fraction of things that are counted; events for each scan; or any other figure from 0 to 1.
Kind = Literal["proportion", "rate", "mean"]


class Difference(NamedTuple):
    value: float
    low: float
    high: float
    p: float


def _bootstrap(statistic: Callable[[np.ndarray], float], patients: Sequence[str]) -> np.ndarray:
    """`statistic` is given each scan's weight. Resamples for which it has no value are left out."""
    # In the order that they come, since their keys differ from one user to the next.
    names = {patient: number for number, patient in enumerate(dict.fromkeys(patients))}
    owners, rng = np.array([names[patient] for patient in patients]), np.random.default_rng(0)
    counts = (np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names)) for _ in range(RESAMPLES))
    values = np.array([statistic(count[owners]) for count in counts])
    return values[~np.isnan(values)]


def _interval(statistic: Callable[[np.ndarray], float], patients: Sequence[str]) -> list[float] | None:
    """The 95% percentile bootstrap."""
    return np.quantile(_bootstrap(statistic, patients), [0.025, 0.975]).tolist() if len(set(patients)) > 1 else None


def _clopper_pearson(fraction: float, count: float) -> list[float]:
    hits, misses = fraction * count, (1 - fraction) * count
    low = stats.beta.ppf(0.025, hits, misses + 1) if hits else 0
    return [float(low), float(stats.beta.ppf(0.975, hits + 1, misses) if misses else 1)]


def _open_at_the_ends(interval: list[float] | None, patients: int) -> list[float] | None:
    """For a figure from 0 to 1. Where every patient gives 0, or 1, so does every resample, and that is no certainty."""
    is_stuck = interval and (interval[1] < 1e-9 or interval[0] > 1 - 1e-9)
    return _clopper_pearson(round(interval[0]), patients) if interval and is_stuck else interval


def ratio_interval(
    counts: Sequence[float], totals: Sequence[float], patients: Sequence[str], kind: Kind = "mean"
) -> list[float] | None:
    """Of sum(counts) / sum(totals), where each scan has one of each."""
    above, below = np.array(counts), np.array(totals)
    if (count := len(set(compress(patients, totals)))) < 2:
        return None
    if kind == "proportion":
        # Korn and Graubard (1998): the exact interval, for as many independent cases as would vary as much.
        fraction, owners = above.sum() / below.sum(), np.unique(patients, return_inverse=True)[1]
        variance = (np.bincount(owners, above - fraction * below) ** 2).sum() / below.sum() ** 2
        cases = min(fraction * (1 - fraction) / variance, below.sum()) if variance > 1e-15 else count
        return _clopper_pearson(fraction, cases)
    if kind == "rate" and not above.any():
        return [0, -math.log(0.025) / count]
    interval = _interval(lambda w: w @ above / (w @ below or np.nan), patients)
    return interval if kind == "rate" else _open_at_the_ends(interval, count)


def ratio_figures(
    name: str, counts: Sequence[float], totals: Sequence[float], patients: Sequence[str], kind: Kind = "mean"
) -> dict[str, Any]:
    value = sum(counts) / sum(totals) if any(totals) else None
    return {name: value, f"{name}_interval": ratio_interval(counts, totals, patients, kind)}


def _auroc_of(scores: Sequence[float], abnormal: Sequence[bool]) -> Callable[[np.ndarray], float]:
    levels, labels = np.unique(scores, return_inverse=True)[1], np.array(abnormal)
    return lambda weights: weighted_auroc(levels, labels, weights)


def auroc_interval(scores: Sequence[float], abnormal: Sequence[bool], patients: Sequence[str]) -> list[float] | None:
    if len(set(abnormal)) < 2:
        return None
    # So many pairs of patients are independent.
    pairs = min(len({own for own, ill in zip(patients, abnormal, strict=True) if ill == side}) for side in (0, 1))
    return _open_at_the_ends(_interval(_auroc_of(scores, abnormal), patients), pairs)


def precision_interval(pooled: PooledPrecision) -> list[float] | None:
    with_lesions = sum(bool(true.any()) for _, true in pooled.by_patient.values())
    if (exact := pooled.value()) is None or with_lesions < 2:
        return None
    counts = np.stack(list(pooled.by_patient.values()), 1)
    every, true = counts[..., counts[0].any(0)].astype(float)
    # Wider bins make more ties, which shift every resample alike.
    shift = exact - average_precision(every.sum(0), true.sum(0))
    found = _interval(lambda w: average_precision(w @ every, w @ true) + shift, list(pooled.by_patient))
    return found and _open_at_the_ends(np.clip(found, 0, 1).tolist(), with_lesions)


def paired_t_test(differences: Sequence[float], patients: Sequence[str]) -> Difference | None:
    if len(set(patients)) < 2:
        return None
    owners = np.unique(patients, return_inverse=True)[1]
    means = np.bincount(owners, differences) / np.bincount(owners)
    if np.ptp(means) < 1e-12:
        return Difference(float(means[0]), float(means[0]), float(means[0]), float(not means[0]))
    test = stats.ttest_1samp(means, 0)
    return Difference(*map(float, (means.mean(), *test.confidence_interval(), test.pvalue)))


def paired_auroc(
    first: Sequence[float], second: Sequence[float], abnormal: Sequence[bool], patients: Sequence[str]
) -> Difference | None:
    if len(set(abnormal)) < 2 or len(set(patients)) < 2:
        return None
    ours, theirs = _auroc_of(first, abnormal), _auroc_of(second, abnormal)
    values, ones = _bootstrap(lambda weights: ours(weights) - theirs(weights), patients), np.ones(len(first))
    p = min(1, 2 * (1 + min((values <= 0).sum(), (values >= 0).sum())) / (1 + len(values)))
    return Difference(*map(float, (ours(ones) - theirs(ones), *np.quantile(values, [0.025, 0.975]), p)))


def case_figures(cases: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What every modality reports of its labelled cases, each with its patient, abnormal, score and dice."""
    scores, abnormal, patients = ([case[key] for case in cases] for key in ("score", "abnormal", "patient"))
    dices, owners = ([case[key] for case in cases if case["dice"] is not None] for key in ("dice", "patient"))
    figures = {"auroc": auroc(scores, abnormal), "auroc_interval": auroc_interval(scores, abnormal, patients)}
    return figures | ratio_figures("dice", dices, [1] * len(dices), owners)


def with_numbered_patients(cases: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a file that is passed on: the digest of a short id could be guessed."""
    numbers: dict[str, int] = {}
    return [case | {"patient": numbers.setdefault(case["patient"], len(numbers))} for case in cases]
