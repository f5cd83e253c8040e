"""Chooses a model's two thresholds: for a scan's score, and for a pixel of its map."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from dist_ad.config.oct import Calibration
from dist_ad.errors import Interrupted, UserError, refuse_or_skip
from dist_ad.evaluation.calibration import by_specificity, by_youden
from dist_ad.evaluation.metrics import PooledPrecision, auroc
from dist_ad.models.runtime import Device
from dist_ad.oct.detector import Detector, Finding
from dist_ad.oct.examine import examine
from dist_ad.oct.scan import BScan, Entry
from dist_ad.progress import Progress

log = logging.getLogger(__name__)

LEAST_THRESHOLD = 1e-6


class _Evidence:
    def __init__(self) -> None:
        self.scores: dict[str, list[float]] = {"normal": [], "lesions": [], "unknown": []}
        self.pixels = {kind: PooledPrecision() for kind in ("normal", "unknown", "masked")}
        self._lock = threading.Lock()

    def add(self, _: Entry, scan: BScan, finding: Finding) -> None:
        nothing = np.zeros(finding.map.shape, bool)
        with self._lock:
            self.scores[scan.label].append(finding.score)
            if scan.label != "lesions":
                self.pixels[scan.label].add(finding.map, nothing)
            if scan.mask is not None or scan.label == "normal":
                self.pixels["masked"].add(finding.map, nothing if scan.mask is None else scan.mask)


def calibrate(
    detector: Detector, entries: Sequence[Entry], settings: Calibration, device: Device, origin: str
) -> dict[str, Any]:
    """The part of a model's description that holds its thresholds, and how they were found."""
    evidence = _Evidence()
    with Progress("calibrate", len(entries)) as progress:
        failures = examine(device.prepare(detector), entries, device, evidence.add, progress)
    if progress.done < len(entries):
        raise Interrupted
    refuse_or_skip(failures, len(entries), may_skip=True)
    scores, uses_labels = evidence.scores, settings.rule == "auto"
    if scores["lesions"] and not scores["normal"]:
        raise UserError(f"No scan of {origin} is known to be normal, and calibration needs some.")
    kind = "normal" if scores["normal"] else "unknown"
    if kind == "unknown":
        log.warning(f"No scan of {origin} has a label, so all are taken to be normal.")
    normal, abnormal = scores[kind], scores["lesions"]

    how: dict[str, Any] = {"on": origin, "normal_scans": len(normal), "abnormal_scans": len(abnormal) * uses_labels}
    if abnormal and uses_labels:
        threshold = by_youden(normal, abnormal)
        how |= {"rule": "youden", "auroc": auroc(normal + abnormal, [False] * len(normal) + [True] * len(abnormal))}
    else:
        threshold = by_specificity(normal, settings.specificity)
        how |= {"rule": "normal", "specificity": min(settings.specificity, len(normal) / (len(normal) + 1))}
        if how["specificity"] < settings.specificity:
            log.warning(f"{len(normal)} normal scans can vouch for a specificity of {how['specificity']:.3f} at most.")
    if uses_labels and evidence.pixels["masked"].value() is not None:
        dice, pixel_threshold = evidence.pixels["masked"].best_dice()
        how |= {"pixel_rule": "masks", "dice": dice}
    else:
        pixel_threshold = evidence.pixels[kind].level_above(settings.pixel_specificity)
        how |= {"pixel_rule": "normal", "pixel_specificity": settings.pixel_specificity}
    log.info(
        f"calibrate: threshold {threshold:.4g} by the rule '{how['rule']}', and pixel threshold {pixel_threshold:.4g} "
        f"by the rule '{how['pixel_rule']}'" + (f"; AUROC {how['auroc']:.3f} on these scans" if "auroc" in how else "")
    )
    thresholds = {"threshold": threshold, "pixel_threshold": pixel_threshold}
    return {name: max(value, LEAST_THRESHOLD) for name, value in thresholds.items()} | {"calibration": how}
