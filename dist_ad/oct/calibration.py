"""Chooses a model's two thresholds: for a scan's score, and for a pixel of its map."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from dist_ad.data.case import Label
from dist_ad.errors import UserError, log
from dist_ad.evaluation.calibration import by_specificity, by_youden, vouched_specificity
from dist_ad.evaluation.metrics import PooledPrecision, auroc
from dist_ad.oct.scan import BScan
from dist_ad.oct.settings import Calibration
from dist_ad.pipeline.modality import Prediction

LEAST_THRESHOLD = 1e-6


def calibrate(examples: Iterable[tuple[Label, BScan, Prediction]], settings: Calibration) -> dict[str, Any]:
    scores: dict[str, list[float]] = {"normal": [], "lesions": [], "unknown": []}
    pixels, uses_labels = {kind: PooledPrecision() for kind in ("normal", "unknown", "masked")}, settings.rule == "auto"
    for label, scan, prediction in examples:
        nothing = np.zeros(prediction.map.shape, bool)
        scores[label].append(prediction.score)
        if label != "lesions":
            pixels[label].add(prediction.map, nothing)
        if scan.mask is not None or label == "normal":
            pixels["masked"].add(prediction.map, nothing if scan.mask is None else scan.mask)
    if scores["lesions"] and not scores["normal"]:
        raise UserError("None of the scans to calibrate on is known to be normal, and calibration needs some.")
    kind = "normal" if scores["normal"] else "unknown"
    if kind == "unknown":
        log.warning("None of the scans to calibrate on has a label, so all are taken to be normal.")
    normal, abnormal = scores[kind], scores["lesions"]

    how: dict[str, Any] = {"normal_scans": len(normal), "abnormal_scans": len(abnormal) if uses_labels else 0}
    if abnormal and uses_labels:
        threshold = by_youden(normal, abnormal)
        how |= {"rule": "youden", "auroc": auroc(normal + abnormal, [False] * len(normal) + [True] * len(abnormal))}
    else:
        threshold = by_specificity(normal, settings.specificity)
        how |= {"rule": "normal", "specificity": vouched_specificity(len(normal), settings.specificity)}
        if how["specificity"] < settings.specificity:
            log.warning(f"{len(normal)} normal scans can vouch for a specificity of {how['specificity']:.3f} at most.")
    if uses_labels and pixels["masked"].value() is not None:
        dice, pixel_threshold = pixels["masked"].best_dice()
        how |= {"pixel_rule": "masks", "dice": dice}
    else:
        pixel_threshold = pixels[kind].level_above(settings.pixel_specificity)
        how |= {"pixel_rule": "normal", "pixel_specificity": settings.pixel_specificity}
    thresholds = {"threshold": threshold, "pixel_threshold": pixel_threshold}
    return {name: max(value, LEAST_THRESHOLD) for name, value in thresholds.items()} | {"calibration": how}
