"""Compares the results of `detect` with the true masks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dist_ad.config.pet import Growing
from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.evaluation.intervals import case_figures, precision_interval, ratio_figures, with_numbered_patients
from dist_ad.evaluation.metrics import PooledPrecision, dice, mean, warn_of_missing
from dist_ad.pet.lesions import dice_by_threshold, match
from dist_ad.pet.results import Results
from dist_ad.pet.scan import Study
from dist_ad.progress import Progress

#: The kinds of true lesion: for each measure, how to say it, and its edges.
KINDS = {"volume_ml": ("{} ml", (0, 2, 10, np.inf)), "suv_max": ("SUVmax {}", (0, 4, 8, np.inf))}
_BANDS = {
    f"lesion_sensitivity_{key}_from_{low}": (
        key,
        low,
        high,
        name.format(f"{low} to {high}" if high < np.inf else f"over {low}"),
    )
    for key, (name, edges) in KINDS.items()
    for low, high in pairwise(edges)
}

#: What each figure is called when shown to a person.
TITLES = {
    "dice": "Dice at the calibrated threshold",
    "best_dice_upper_bound": "Best achievable Dice (an upper bound: its threshold is chosen on these scans)",
    "auprc": "AUPRC over all voxels",
    "suv_threshold_auprc": "AUPRC of a plain SUV threshold",
    "lesion_sensitivity": "Share of lesions found",
    **{name: f"Share of lesions found, {band[3]}" for name, band in _BANDS.items()},
    "false_alarms_per_scan": "False alarms a scan",
    "false_alarms_per_lesion_free_scan": "False alarms a lesion-free scan",
    "auroc": "AUROC of the scans' scores",
    "flagged_share_with_lesions": "Share of scans with lesions that are flagged",
    "flagged_share_without_lesions": "Share of lesion-free scans that are flagged",
}


def _lesion_figures(cases: Sequence[dict[str, Any]]) -> dict[str, Any]:
    figures: dict[str, Any] = {"lesions": sum(len(case["lesions"]) for case in cases)}

    def add(name: str, values_by_case: list[list[float]]) -> None:
        counts, totals = list(map(sum, values_by_case)), list(map(len, values_by_case))
        figures.update(ratio_figures(name, counts, totals, [case["patient"] for case in cases]))

    for name, (key, low, high, _) in ({"lesion_sensitivity": ("volume_ml", 0, np.inf, "")} | _BANDS).items():
        add(name, [[own["found"] for own in case["lesions"] if low <= own[key] < high] for case in cases])
    add("false_alarms_per_scan", [[case["false_alarms"]] for case in cases])
    add("false_alarms_per_lesion_free_scan", [[] if case["abnormal"] else [case["false_alarms"]] for case in cases])
    return figures


def evaluate(results: Results, studies: Sequence[Study]) -> dict[str, Any]:
    """Dice is the mean over scans with lesions. The other figures cover every scan that has a label."""
    growing, (every, unmatched) = Growing(**results.recipe["growing"]), results.with_inputs(studies)
    if unmatched:
        raise UserError("{}: {}".format(*min(unmatched.items())))
    warn_of_missing(len(every), len(studies))
    ours, baseline, curves = PooledPrecision(), PooledPrecision(), []
    cases: list[dict[str, Any]] = []
    with Progress("evaluate", len(every)) as progress:
        for result, study in stop.between(every):
            name, scan = result["case"], study.read()
            if scan.mask is not None or study.normal:
                score, mask, patient = (
                    results.voxels(name, "anomaly"),
                    results.voxels(name, "mask") > 0,
                    study.patient,
                )
                truth = np.zeros(score.shape, bool) if scan.mask is None else scan.mask
                ours.add(score, truth, patient)
                baseline.add(scan.suv.voxels, truth)
                lesions, false_alarms = match(mask, truth, scan.suv)
                case = {key: result[key] for key in ("case", "image", "score", "flagged")} | {"patient": patient}
                case |= {"abnormal": bool(lesions), "dice": dice(mask, truth) if lesions else None}
                cases.append(case | {"false_alarms": false_alarms, "lesions": lesions})
                if lesions:
                    curves.append(dice_by_threshold(score, scan.suv, results.voxels(name, "healed"), growing, truth))
            progress.advance()
    flagged = {kind: [case["flagged"] for case in cases if case["abnormal"] == kind] for kind in (True, False)}
    figures = case_figures(cases)
    return {
        "scans": len(every),
        "scans_without_result": max(0, len(studies) - len(every)),
        "scans_with_lesions": len(flagged[True]),
        "scans_without_lesions": len(flagged[False]),
        "threshold": results.recipe["threshold"],
        **figures,
        "best_dice_upper_bound": max(figures["dice"], float(np.mean(curves, axis=0).max())) if curves else None,
        "auprc": ours.value(),
        "auprc_interval": precision_interval(ours),
        "suv_threshold_auprc": baseline.value(),
        **_lesion_figures(cases),
        "flagged_share_with_lesions": mean(flagged[True]),
        "flagged_share_without_lesions": mean(flagged[False]),
        "dice_by_case": {case["case"]: case["dice"] for case in cases if case["abnormal"]},
        "recall_and_precision": ours.curve(),
        "cases": with_numbered_patients(cases),
    }
