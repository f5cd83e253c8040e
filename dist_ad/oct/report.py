"""What an OCT report says."""

from pathlib import Path
from typing import Any

from dist_ad.evaluation.metrics import summary
from dist_ad.oct.evaluate import TITLES
from dist_ad.oct.results import OVERVIEW, Results
from dist_ad.report.page import CaseCard, provenance, write_page

LEGEND = "Each B-scan lies beside its map, in orange. Turquoise outlines the true mask, where there is one."


def _card(results: Results, result: dict[str, Any], dice: dict[str, float]) -> CaseCard:
    area = f"{result['area_pixels']} pixels" if result["area_mm2"] is None else f"{result['area_mm2']:.3f} mm²"
    name, facts = result["case"], {"Score": f"{result['score']:.3g}", "Marked": area}
    facts |= {"Dice": f"{dice[name]:.2f}" if name in dice else ""} if dice else {}
    return CaseCard(name, bool(result["flagged"]), facts, result["source"], [], [], [results.root / name / OVERVIEW])


def write_report(path: Path, results: Results, metrics: dict[str, Any]) -> None:
    recipe, model = results.recipe, results.recipe["model"]
    about = provenance(model)
    for title, key, rule in (("Threshold", "threshold", "rule"), ("Pixel threshold", "pixel_threshold", "pixel_rule")):
        origin = f"calibrated by the rule '{model['calibration'][rule]}' on {model['calibration']['on']}"
        about[title] = f"{recipe[key]:.4g}, {origin if recipe[key] == model[key] else 'given'}"
    if figures := summary(metrics, TITLES):
        scans = f"{metrics['abnormal_scans']} abnormal, {metrics['normal_scans']} normal"
        scans += f"; {metrics['scans_without_result']} more have no result" * bool(metrics["scans_without_result"])
        figures = {"Scans": f"{metrics['data']}: {scans}"} | figures
    ranked = sorted(results.all(), key=lambda result: -result["score"])
    cards = [_card(results, result, metrics.get("dice_by_case", {})) for result in ranked]
    write_page(path, "Retinal OCT anomaly report", {"Accuracy": figures, "Model": about}, metrics, LEGEND, cards)
