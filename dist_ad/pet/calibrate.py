"""Chooses the threshold from validation scans."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dist_ad.config.pet import Calibration, Growing
from dist_ad.data.splits import Label
from dist_ad.errors import UserError
from dist_ad.evaluation.calibration import LADDER, block_peaks, by_dice, by_robust_tail, by_specificity
from dist_ad.pet.lesions import dice_by_threshold
from dist_ad.pet.model import Maps
from dist_ad.pet.scan import BODY_SUV, Scan

#: About the size of a false alarm. Lesions reach too large a share of larger blocks.
BLOCK_MM = 20


def choose_rule(settings: Calibration, labels: Iterable[Label]) -> str:
    known = set(labels)
    allowed = {"masks": "lesions" in known, "normal": "normal" in known, "unlabelled": True}
    if settings.rule == "auto":
        return next(rule for rule, possible in allowed.items() if possible)
    if not allowed[settings.rule]:
        needed = "with a lesion in its mask" if settings.rule == "masks" else "that is known to be normal"
        raise UserError(f"calibration.rule={settings.rule} needs a validation scan {needed}, and there is none.")
    return settings.rule


def calibrate(
    rule: str, cases: Iterable[tuple[Label, Scan, Maps]], settings: Calibration, growing: Growing
) -> tuple[float, dict[str, Any]]:
    """The threshold, and how it was found."""
    found: dict[str, Any]
    if rule == "masks":
        curves = [
            dice_by_threshold(maps.score, scan.suv, maps.healed, growing, scan.mask)
            for label, scan, maps in cases
            if label == "lesions" and scan.mask is not None
        ]
        mean_dice = np.mean(curves, axis=0)
        threshold = by_dice(mean_dice)
        found = {"scans": len(curves), "validation_dice": float(mean_dice[threshold == LADDER][0])}
    elif rule == "normal":
        scores = [float(maps.score.max()) for label, _, maps in cases if label == "normal"]
        threshold = by_specificity(scores, settings.specificity)
        found = {"scans": len(scores), "specificity": min(settings.specificity, len(scores) / (len(scores) + 1))}
    else:
        peaks = []
        for _, scan, maps in cases:
            block = (BLOCK_MM / scan.suv.grid.spacing_mm).round().clip(min=1).astype(int).tolist()
            peaks.append(block_peaks(maps.score, maps.assessed & (scan.suv.voxels > BODY_SUV), block))
        threshold, found = by_robust_tail(peaks), {"scans": len(peaks)}
    return max(threshold, float(LADDER[0])), {"rule": rule, **found}
