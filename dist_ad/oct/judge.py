"""OCT's own figures: of B-scans as classes, of whole volumes, and of all pixels pooled."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dist_ad.evaluation.intervals import ratio_figures
from dist_ad.evaluation.metrics import PooledPrecision, auroc
from dist_ad.oct.anatomy.roi import white_border
from dist_ad.oct.scan import BScan, OctCase
from dist_ad.pipeline.evaluate import Judge, Judged

TITLES = {
    "auroc": "AUROC",
    "background_grey_auroc": "AUROC of the background's grey alone (a control, which should be near 0.5)",
    "f1": "F1 at the calibrated threshold",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "volume_auroc": "AUROC of whole volumes",
    "dice": "Dice, mean over scans with lesions",
    "pooled_dice": "Dice, pooled over all pixels",
    "miou": "IoU, mean over scans with lesions",
    "best_pooled_dice_upper_bound": "Best pooled Dice (an upper bound: its threshold is chosen on these scans)",
    "pixel_ap": "AUPRC over all pixels",
}


def volume_score(scores: Sequence[float]) -> float:
    """As high as it scores over a few B-scans in a row, so that one odd B-scan among many does not flag it."""
    length = 1 if len(scores) < 4 else 2 if len(scores) < 20 else 3
    return float(np.lib.stride_tricks.sliding_window_view(np.array(scores), length).min(1).max())


def by_volume(results: Sequence[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    volumes = defaultdict(list)
    for result in sorted(results, key=lambda result: result["position"]):
        if result["volume"]:
            volumes[result["volume"]].append(result)
    return dict(sorted(volumes.items()))


def _scan_figures(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    abnormal, patients = ([row[key] for row in rows] for key in ("abnormal", "patient"))
    read = [row for row in rows if "grey" in row]
    volumes, has_abnormal = by_volume(read).values(), any(abnormal)

    def ratio(name: str, part_and_whole: Callable[[int, int], tuple[int, int]]) -> dict[str, Any]:
        pairs = [part_and_whole(row["flagged"], int(row["abnormal"])) for row in rows]
        parts, wholes = [part for part, _ in pairs], [whole for _, whole in pairs]
        return ratio_figures(name, parts, wholes, patients, "mean" if name == "f1" else "proportion")

    with_masks = [row for row in rows if row["dice"] is not None]
    overlaps = [row["dice"] / (2 - row["dice"]) for row in with_masks]
    volume_scores = [volume_score([row["score"] for row in own]) for own in volumes]
    return {
        "patients": len(set(patients)),
        "background_grey_auroc": auroc([row["grey"] for row in read], [row["abnormal"] for row in read]),
        **ratio("f1", lambda flagged, ill: (2 * flagged * ill, flagged + ill if has_abnormal else 0)),
        **ratio("accuracy", lambda flagged, ill: (int(flagged == ill), 1)),
        **ratio("sensitivity", lambda flagged, ill: (flagged * ill, ill)),
        **ratio("specificity", lambda flagged, ill: ((1 - flagged) * (1 - ill), 1 - ill)),
        **ratio_figures("miou", overlaps, [1] * len(with_masks), [row["patient"] for row in with_masks]),
        "volume_auroc": auroc(volume_scores, [any(row["abnormal"] for row in own) for own in volumes]),
    }


class OctJudge(Judge[OctCase, BScan]):
    titles, auprc_key, count_keys = TITLES, "pixel_ap", ("abnormal_scans", "normal_scans")

    def __init__(self) -> None:
        self.more: dict[str, dict[str, Any]] = {}
        #: Over the scans that have a mask or are normal: the pixels in both masks, and in each.
        self.overlap = self.marked = 0

    def add(self, judged: Judged[OctCase, BScan]) -> dict[str, Any]:
        record, pixels = judged.record, judged.scan.pixels
        grey = float(np.median(inner if (inner := pixels[~white_border(pixels)]).size else pixels))
        self.more[record["case"]] = {"grey": grey, "volume": record["volume"], "position": judged.case.position}
        if judged.truth is not None and judged.truth.any():
            self.overlap += int(np.count_nonzero(judged.truth & judged.mask))
            self.marked += int(judged.truth.sum() + judged.mask.sum())
        elif judged.truth is not None and judged.is_ok:
            self.marked += record["area_pixels"]
        return {}

    def figures(self, cases: Sequence[dict[str, Any]], voxels: PooledPrecision) -> dict[str, Any]:
        pooled = None if voxels.value() is None else 2 * self.overlap / self.marked
        best = None if pooled is None else max(voxels.best_dice()[0], pooled)
        rows = [case | self.more.get(case["case"], {}) for case in cases]
        return _scan_figures(rows) | {"pooled_dice": pooled, "best_pooled_dice_upper_bound": best}
