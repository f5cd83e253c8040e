"""Compares the results of `detect` with the scans' labels and masks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.evaluation.intervals import case_figures, precision_interval, ratio_figures, with_numbered_patients
from dist_ad.evaluation.metrics import PooledPrecision, auroc, dice, warn_of_missing
from dist_ad.files import array_digest
from dist_ad.oct.results import Results, by_volume, volume_score
from dist_ad.oct.roi import white_border
from dist_ad.oct.scan import Entry
from dist_ad.progress import Progress

CASE_KEYS = ("case", "image", "score", "flagged", "patient", "abnormal", "dice")
#: What each figure is called when shown to a person.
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
    "pixel_ap": "Average precision over all pixels",
}


def _scan_figures(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    abnormal, patients, greys = ([row[key] for row in rows] for key in ("abnormal", "patient", "grey"))
    volumes, has_abnormal = by_volume(rows).values(), any(abnormal)

    def ratio(name: str, part_and_whole: Callable[[int, int], tuple[int, int]]) -> dict[str, Any]:
        pairs = [part_and_whole(row["flagged"], int(row["abnormal"])) for row in rows]
        return ratio_figures(name, [part for part, _ in pairs], [whole for _, whole in pairs], patients)

    outlined = [row for row in rows if row["dice"] is not None]
    overlaps = [row["dice"] / (2 - row["dice"]) for row in outlined]
    return {
        "normal_scans": abnormal.count(False),
        "abnormal_scans": abnormal.count(True),
        "patients": len(set(patients)),
        **case_figures(rows),
        "background_grey_auroc": auroc(greys, abnormal),
        **ratio("f1", lambda flagged, ill: (2 * flagged * ill, flagged + ill if has_abnormal else 0)),
        **ratio("accuracy", lambda flagged, ill: (int(flagged == ill), 1)),
        **ratio("sensitivity", lambda flagged, ill: (flagged * ill, ill)),
        **ratio("specificity", lambda flagged, ill: ((1 - flagged) * (1 - ill), 1 - ill)),
        **ratio_figures("miou", overlaps, [1] * len(outlined), [row["patient"] for row in outlined]),
        "volume_auroc": auroc(
            [volume_score([row["score"] for row in own]) for own in volumes],
            [any(row["abnormal"] for row in own) for own in volumes],
        ),
    }


def evaluate(results: Results, entries: Sequence[Entry]) -> dict[str, Any]:
    """The pixel figures cover the scans that have a mask, and those known to be normal."""
    by_input, by_name = {(e.source, e.frame): e for e in entries}, {entry.name: entry for entry in entries}
    every, threshold = results.all(), results.recipe["pixel_threshold"]
    labelled, case_dice, pixels, (overlap, marked) = [], {}, PooledPrecision(), (0, 0)
    normal_cases = []
    with Progress("evaluate", len(every)) as progress:
        for result in stop.between(every):
            entry = by_input.get((result["source"], result["frame"])) or by_name.get(result["case"])
            if not entry or array_digest((scan := entry.read()).pixels) != result["image"]:
                raise UserError(
                    f"The input of {result['case']} ({result['source']}) is not among the given scans, or it has "
                    "changed. Give the folder that was scored, or delete that case's results."
                )
            if scan.label != "unknown":
                grey = float(np.median(scan.pixels[~white_border(scan.pixels)]))
                labelled.append(
                    result
                    | {
                        "abnormal": scan.label == "lesions",
                        "patient": entry.patient,
                        "grey": grey,
                        "position": entry.position,
                    }
                )
            if scan.mask is not None:
                pixels.add(values := results.map(result["case"]), scan.mask, entry.patient)
                overlap += int(np.count_nonzero(scan.mask & (values >= threshold)))
                marked += int(scan.mask.sum()) + result["area_pixels"]
                if scan.mask.any():
                    case_dice[result["case"]] = dice(values >= threshold, scan.mask)
            elif scan.label == "normal":
                normal_cases.append((result, entry.patient))
            progress.advance()
    warn_of_missing(len(every), len(entries))
    # Without a lesion there are no pixel figures, and no need to read these maps.
    for result, patient in stop.between(normal_cases if case_dice else []):
        pixels.add(values := results.map(result["case"]), np.zeros(values.shape, bool), patient)
        marked += result["area_pixels"]
    labelled = [row | {"dice": case_dice.get(row["case"])} for row in labelled]
    return {
        "scans": len(every),
        "scans_without_result": len(entries) - len(every),
        "threshold": results.recipe["threshold"],
        "pixel_threshold": threshold,
        **_scan_figures(labelled),
        "pooled_dice": 2 * overlap / marked if case_dice else None,
        "best_pooled_dice_upper_bound": max(pixels.best_dice()[0], 2 * overlap / marked) if case_dice else None,
        "pixel_ap": pixels.value(),
        "pixel_ap_interval": precision_interval(pixels),
        "dice_by_case": case_dice,
        "recall_and_precision": pixels.curve(),
        "cases": with_numbered_patients([{key: row[key] for key in CASE_KEYS} for row in labelled]),
    }
