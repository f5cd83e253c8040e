"""Chooses the thresholds for a voxel and for a scan from validation scans."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dist_ad.data.case import Label
from dist_ad.errors import log
from dist_ad.evaluation.calibration import (
    LADDER,
    block_peaks,
    by_dice,
    by_robust_tail,
    by_specificity,
    vouched_specificity,
)
from dist_ad.pet.cohort import as_outlined, choose_rule
from dist_ad.pet.lesions import SURE_ODDS, dice_by_threshold
from dist_ad.pet.modality import PetPrediction
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.pet.settings import Calibration, PetModelSettings

#: About the size of a false positive. Lesions reach too large a fraction of larger blocks.
BLOCK_MM = 20
#: In a map of log odds, one rung up about halves the false positives, which is worth this much Dice.
DICE_TOLERANCE = 0.01

Json = dict[str, Any]


def _scan_threshold(normal: Sequence[float], rules: Calibration, even_odds: float | None) -> tuple[float | None, Json]:
    if normal and rules.rule != "unlabelled":
        specificity = vouched_specificity(len(normal), rules.specificity)
        how = {"scan_rule": "normal", "normal_scans": len(normal), "specificity": specificity}
        return by_specificity(normal, rules.specificity), how
    return (even_odds + math.log(SURE_ODDS), {"scan_rule": "unlabelled"}) if even_odds else (None, {})


def calibrate(
    examples: Iterable[tuple[Label, Scan, PetPrediction]], rules: Calibration, settings: PetModelSettings
) -> Json:
    labels, curves, normal, peaks, top = set(), [], [], [], 0.0
    growing, even_odds = settings.growing, settings.even_odds
    for label, scan, prediction in examples:
        labels.add(as_outlined(label, scan.mask is not None))
        top = max(top, prediction.score)
        if label == "normal":
            normal.append(prediction.score)
        elif scan.mask is not None and rules.rule in ("auto", "masks"):
            curves.append(dice_by_threshold(prediction.map, scan.suv, prediction.healed, growing, scan.mask))
        if not even_odds and (rules.rule == "unlabelled" or labels == {"unknown"}):
            block = (BLOCK_MM / scan.suv.grid.spacing_mm).round().clip(min=1).astype(int).tolist()
            peaks.append(block_peaks(prediction.map, prediction.assessed & (scan.suv.voxels > BODY_SUV), block))
    if top < LADDER[0]:
        log.warning(f"No scan scores over {top:.3g}, and a threshold is at least {LADDER[0]}. Is the map too faint?")
    scan_threshold, how = _scan_threshold(normal, rules, even_odds)
    how["rule"] = choose_rule(rules.rule, labels)
    if how["rule"] == "masks":
        threshold = by_dice(mean_dice := np.mean(curves, axis=0), DICE_TOLERANCE if even_odds else 0)
        how |= {"scans": len(curves), "validation_dice": float(mean_dice[threshold == LADDER][0])}
    elif even_odds:
        threshold = even_odds
    elif how["rule"] == "normal":
        threshold, how["scans"] = by_specificity(normal, rules.specificity), len(normal)
    else:
        threshold, how["scans"] = by_robust_tail(peaks), len(peaks)
    return {"threshold": max(threshold, float(LADDER[0])), "scan_threshold": scan_threshold, "calibration": how}
