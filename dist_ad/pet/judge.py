"""PET's own figures: lesions found, false positives, and what a plain SUV threshold would reach."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dist_ad.evaluation.intervals import Kind, ratio_figures
from dist_ad.evaluation.metrics import PooledPrecision, mean
from dist_ad.pet.lesions import dice_by_threshold, match
from dist_ad.pet.scan import PetCase, Scan
from dist_ad.pet.settings import Growing
from dist_ad.pipeline.evaluate import Judge, Judged

#: The kinds of true lesion: for each measure, how to say it, and its edges.
KINDS = {"volume_ml": ("{} ml", (0, 2, 10, np.inf)), "suv_max": ("SUVmax {}", (0, 4, 8, np.inf))}
_BANDS = {
    f"lesion_sensitivity_{key}_from_{low}": (key, low, high, name.format(band))
    for key, (name, edges) in KINDS.items()
    for low, high in pairwise(edges)
    for band in [f"{low} to {high}" if high < np.inf else f"over {low}"]
}
UNREAD = {"lesions": [], "false_alarms": 1}

TITLES = {
    "dice": "Dice at the calibrated threshold",
    "best_dice_upper_bound": "Best achievable Dice (an upper bound: its threshold is chosen on these scans)",
    "auprc": "AUPRC over all voxels",
    "suv_threshold_auprc": "AUPRC of a plain SUV threshold",
    "lesion_sensitivity": "Lesion sensitivity",
    **{name: f"Lesion sensitivity, {band[3]}" for name, band in _BANDS.items()},
    "false_alarms_per_scan": "False positives per scan",
    "false_alarms_per_lesion_free_scan": "False positives per lesion-free scan",
    "auroc": "AUROC of the scans' scores",
    "flagged_share_with_lesions": "Fraction of scans with lesions that are flagged",
    "flagged_share_without_lesions": "Fraction of lesion-free scans that are flagged",
}


def _lesion_figures(cases: Sequence[dict[str, Any]]) -> dict[str, Any]:
    figures: dict[str, Any] = {"lesions": sum(len(case["lesions"]) for case in cases)}

    def add(name: str, values_by_case: list[list[float]], kind: Kind) -> None:
        counts, totals = list(map(sum, values_by_case)), list(map(len, values_by_case))
        figures.update(ratio_figures(name, counts, totals, [case["patient"] for case in cases], kind))

    for name, (key, low, high, _) in ({"lesion_sensitivity": ("volume_ml", 0, np.inf, "")} | _BANDS).items():
        add(name, [[own["found"] for own in case["lesions"] if low <= own[key] < high] for case in cases], "proportion")
    add("false_alarms_per_scan", [[case["false_alarms"]] for case in cases], "rate")
    add("false_alarms_per_lesion_free_scan", [[] if c["abnormal"] else [c["false_alarms"]] for c in cases], "rate")
    return figures


class PetJudge(Judge[PetCase, Scan]):
    titles, auprc_key, count_keys = TITLES, "auprc", ("scans_with_lesions", "scans_without_lesions")

    def __init__(self, growing: Growing, healed_of: Callable[[str], np.ndarray]) -> None:
        self.growing, self.healed_of = growing, healed_of
        self.plain_suv, self.curves = PooledPrecision(), list[np.ndarray]()

    def add(self, judged: Judged[PetCase, Scan]) -> dict[str, Any]:
        if (truth := judged.truth) is None:
            return {}
        self.plain_suv.add((suv := judged.scan.suv).voxels, truth)
        lesions, false_positives = match(judged.mask, truth, suv)
        if lesions:
            healed = self.healed_of(judged.record["case"]) if judged.is_ok else suv.voxels
            self.curves.append(dice_by_threshold(judged.map, suv, healed, self.growing, truth))
        return {"false_alarms": false_positives if judged.is_ok else int(not lesions), "lesions": lesions}

    def figures(self, cases: Sequence[dict[str, Any]], voxels: PooledPrecision) -> dict[str, Any]:
        dice = mean([case["dice"] for case in cases if case["dice"] is not None])
        flags, patients = ([case[key] for case in cases] for key in ("flagged", "patient"))
        flagged: dict[str, Any] = {}
        for name, abnormal in (("flagged_share_with_lesions", True), ("flagged_share_without_lesions", False)):
            chosen = [int(case["abnormal"] == abnormal) for case in cases]
            flagged |= ratio_figures(name, np.multiply(flags, chosen).tolist(), chosen, patients, "proportion")
        return {
            "best_dice_upper_bound": None if dice is None else max(dice, float(np.mean(self.curves, axis=0).max())),
            "suv_threshold_auprc": self.plain_suv.value(),
            # A scan with a class and no mask has no known lesions. A normal one that could not be read has none at all.
            **_lesion_figures([UNREAD | case for case in cases if "lesions" in case or not case["abnormal"]]),
            **flagged,
        }
