"""Chooses the threshold from validation scans."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dist_ad.data.case import Label
from dist_ad.errors import log
from dist_ad.evaluation.calibration import LADDER, block_peaks, by_dice, by_robust_tail, by_specificity
from dist_ad.pet.cohort import as_outlined, choose_rule
from dist_ad.pet.lesions import dice_by_threshold
from dist_ad.pet.modality import PetPrediction
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.pet.settings import Calibration, Growing

#: About the size of a false positive. Lesions reach too large a fraction of larger blocks.
BLOCK_MM = 20


def calibrate(
    examples: Iterable[tuple[Label, Scan, PetPrediction]], settings: Calibration, growing: Growing
) -> dict[str, Any]:
    labels, curves, normal, peaks, top = set(), [], [], [], 0.0
    for label, scan, prediction in examples:
        labels.add(as_outlined(label, scan.mask is not None))
        top = max(top, prediction.score)
        if label == "normal":
            normal.append(prediction.score)
        elif scan.mask is not None and settings.rule in ("auto", "masks"):
            curves.append(dice_by_threshold(prediction.map, scan.suv, prediction.healed, growing, scan.mask))
        if settings.rule == "unlabelled" or labels == {"unknown"}:
            block = (BLOCK_MM / scan.suv.grid.spacing_mm).round().clip(min=1).astype(int).tolist()
            peaks.append(block_peaks(prediction.map, prediction.assessed & (scan.suv.voxels > BODY_SUV), block))
    if top < LADDER[0]:
        log.warning(f"No scan scores over {top:.3g}, and a threshold is at least {LADDER[0]}. Is the map too faint?")
    how: dict[str, Any] = {"rule": choose_rule(settings.rule, labels)}
    if how["rule"] == "masks":
        threshold = by_dice(mean_dice := np.mean(curves, axis=0))
        how |= {"scans": len(curves), "validation_dice": float(mean_dice[threshold == LADDER][0])}
    elif how["rule"] == "normal":
        threshold = by_specificity(normal, settings.specificity)
        how |= {"scans": len(normal), "specificity": min(settings.specificity, len(normal) / (len(normal) + 1))}
    else:
        threshold, how["scans"] = by_robust_tail(peaks), len(peaks)
    return {"threshold": max(threshold, float(LADDER[0])), "calibration": how}
