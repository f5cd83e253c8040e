"""Compares the results of `detect` with the true masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dist_ad.config.pet import Growing
from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.evaluation.metrics import PooledPrecision, dice, mean
from dist_ad.pet.lesions import dice_by_threshold
from dist_ad.pet.results import Results
from dist_ad.pet.scan import Study
from dist_ad.progress import Progress

#: What each figure is called when shown to a person.
TITLES = {
    "dice": "Dice at the calibrated threshold",
    "best_dice_upper_bound": "Best achievable Dice (an upper bound: its threshold is chosen on these scans)",
    "auprc": "AUPRC over all voxels",
    "suv_threshold_auprc": "AUPRC of a plain SUV threshold",
    "flagged_share_with_lesions": "Share of scans with lesions that are flagged",
    "flagged_share_without_lesions": "Share of lesion-free scans that are flagged",
}


def evaluate(results: Results, studies: Sequence[Study]) -> dict[str, Any]:
    """Dice is the mean over scans with lesions. AUPRC pools the voxels of every scan that has a label."""
    by_input = {(study.source, study.stamp): study for study in studies}
    growing, every = Growing(**results.recipe["growing"]), results.all()
    ours, baseline = PooledPrecision(), PooledPrecision()
    case_dice, curves = {}, []
    flagged: dict[bool, list[float]] = {True: [], False: []}
    if unmatched := [result for result in every if (result["source"], result["stamp"]) not in by_input]:
        raise UserError(
            f"The input of {unmatched[0]['case']} ({unmatched[0]['source']}) is not among the given scans, or its "
            "files have changed. Give the folder that was scored, or run 'dist-ad detect' on it again."
        )
    with Progress("evaluate", len(every)) as progress:
        for result in stop.between(every):
            study, case = by_input[result["source"], result["stamp"]], result["case"]
            scan = study.read()
            if scan.mask is not None or study.normal:
                score = results.voxels(case, "anomaly")
                truth = np.zeros(score.shape, bool) if scan.mask is None else scan.mask
                ours.add(score, truth)
                baseline.add(scan.suv.voxels, truth)
                flagged[bool(truth.any())].append(result["flagged"])
                if truth.any():
                    case_dice[case] = dice(results.voxels(case, "mask") > 0, truth)
                    curves.append(dice_by_threshold(score, scan.suv, results.voxels(case, "healed"), growing, truth))
            progress.advance()
    mean_dice = mean(list(case_dice.values()))
    return {
        "scans": len(every),
        "scans_with_lesions": len(flagged[True]),
        "scans_without_lesions": len(flagged[False]),
        "threshold": results.recipe["threshold"],
        "dice": mean_dice,
        "best_dice_upper_bound": None if mean_dice is None else max(mean_dice, float(np.mean(curves, axis=0).max())),
        "auprc": ours.value(),
        "suv_threshold_auprc": baseline.value(),
        "flagged_share_with_lesions": mean(flagged[True]),
        "flagged_share_without_lesions": mean(flagged[False]),
        "dice_by_case": case_dice,
    }
