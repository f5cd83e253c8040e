"""What a PET report says."""

from pathlib import Path
from typing import Any

from dist_ad.evaluation.metrics import summary
from dist_ad.pet.evaluate import TITLES
from dist_ad.pet.results import OVERVIEW, Results
from dist_ad.report.page import CaseCard, write_page

LEGEND = (
    "Projections show SUV 0 to 8. Orange outlines what was found (green in the slice), turquoise the true mask where "
    "there is one, and grey the model's field of view. Positions are in mm toward the right, front and head."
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


def _card(results: Results, result: dict[str, Any], dice: float | None) -> CaseCard:
    facts = {"Score": f"{result['score']:.1f}", "Tumour volume": f"{result['tumour_volume_ml']:.1f} ml"}
    facts |= {} if dice is None else {"Dice": f"{dice:.2f}"}
    table = [
        {"Lesion": str(row["lesion"])} | {title: f"{row[key]:.1f}" for key, title in LESION_COLUMNS.items()}
        for row in result["lesion_table"]
    ]
    name, warnings = result["case"], result["notes"]["warnings"]
    facts["Source"] = result["source"]
    return CaseCard(name, bool(result["flagged"]), facts, warnings, table, results.root / name / OVERVIEW)


def write_report(path: Path, results: Results, metrics: dict[str, Any]) -> None:
    recipe, model = results.recipe, results.recipe["model"]
    calibration, sampling = model["calibration"], recipe["sampling"]
    origin = f"calibrated by the rule '{calibration['rule']}' on {calibration['scans']} validation scans"
    about = {
        "Trained on": model["trained_on"],
        "Weights": model["weights_digest"],
        "Reconstructions": f"{sampling['sequences']} sequences x {sampling['decodes']} decodes",
        "Threshold": f"{recipe['threshold']:.2f}, {origin if recipe['threshold'] == model['threshold'] else 'given'}",
    }
    if "sampling" not in model["settings"]:
        del about["Reconstructions"]
    figures = summary(metrics, TITLES)
    if figures:
        scans = f"{metrics['scans_with_lesions']} with lesions, {metrics['scans_without_lesions']} without"
        figures = {"Scans": f"{metrics['data']}: {scans}"} | figures
    ranked = sorted(results.all(), key=lambda result: -result["score"])
    cards = [_card(results, result, metrics.get("dice_by_case", {}).get(result["case"])) for result in ranked]
    write_page(path, "PET/CT anomaly report", {"Accuracy": figures, "Model": about}, LEGEND, cards)
