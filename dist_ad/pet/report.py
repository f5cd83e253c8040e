"""What a PET report says."""

from pathlib import Path
from typing import Any

from dist_ad.evaluation.metrics import summary
from dist_ad.pet.evaluate import TITLES
from dist_ad.pet.lesion_slices import MOST_LESIONS
from dist_ad.pet.overview import DISPLAY_SUV
from dist_ad.pet.results import OVERVIEW, SLICES, Results
from dist_ad.report.page import CaseCard, provenance, write_page

LEGEND = (
    f"PET is shown from SUV 0 to {DISPLAY_SUV}, and maps up to twice the threshold. Orange outlines what was found "
    "(green over the CT), turquoise the true mask where there is one, and grey the model's field of view. R, L, A, P "
    "and H are the patient's right, left, front, back and head. Slices go through each of the first "
    f"{MOST_LESIONS} lesions. Positions are in mm toward the right, front and head."
)
LESION_COLUMNS = {
    "suv_max": "SUVmax",
    "suv_mean": "SUVmean",
    "suv_peak": "SUVpeak",
    "volume_ml": "Volume (ml)",
    "tlg": "TLG",
    "x_mm": "x",
    "y_mm": "y",
    "z_mm": "z",
    "score": "Score",
}


def _card(results: Results, result: dict[str, Any], dice: dict[str, float]) -> CaseCard:
    facts = {"Score": f"{result['score']:.1f}", "Lesions": str(result["lesions"])}
    facts["Volume"] = f"{result['tumour_volume_ml']:.1f} ml"
    facts |= {"Dice": f"{dice[result['case']]:.2f}" if result["case"] in dice else ""} if dice else {}
    table = [
        {"Lesion": str(row["lesion"])} | {title: f"{row[key]:.1f}" for key, title in LESION_COLUMNS.items()}
        for row in result["lesion_table"]
    ]
    name, warnings = result["case"], result["notes"]["warnings"]
    pictures = [results.root / name / picture for picture in (OVERVIEW, SLICES)]
    return CaseCard(name, bool(result["flagged"]), facts, result["source"], warnings, table, pictures)


def write_report(path: Path, results: Results, metrics: dict[str, Any]) -> None:
    recipe, model = results.recipe, results.recipe["model"]
    calibration, sampling = model["calibration"], recipe["sampling"]
    origin = f"calibrated by the rule '{calibration['rule']}' on {calibration['scans']} validation scans"
    about = provenance(model) | {
        "Reconstructions": f"{sampling['sequences']} sequences x {sampling['decodes']} decodes",
        "Threshold": f"{recipe['threshold']:.2f}, {origin if recipe['threshold'] == model['threshold'] else 'given'}",
    }
    if "sampling" not in model["settings"]:
        del about["Reconstructions"]
    figures = summary(metrics, TITLES)
    if figures:
        scans = f"{metrics['scans_with_lesions']} with lesions, {metrics['scans_without_lesions']} without"
        scans += f"; {missing} more have no result" if (missing := metrics.get("scans_without_result")) else ""
        figures = {"Scans": f"{metrics['data']}: {scans}"} | figures
    ranked = sorted(results.all(), key=lambda result: -result["score"])
    cards = [_card(results, result, metrics.get("dice_by_case", {})) for result in ranked]
    write_page(path, "PET/CT anomaly report", {"Accuracy": figures, "Model": about}, metrics, LEGEND, cards)
