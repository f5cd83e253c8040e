"""What the report on a folder of results says."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dist_ad.evaluation.metrics import summary
from dist_ad.pipeline.modality import FAILED, OK, AnyModality
from dist_ad.pipeline.results import AnyResults
from dist_ad.report.page import CaseCard, write_page

NOTES = {
    "edited": "Its mask was edited. The figures are of the edited mask, and the pictures of the model's.",
    "unchecked": "An earlier release scored it without checking that it can be judged. Run 'dist-ad detect' again.",
}


def threshold_texts(used: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, str]:
    """Each threshold that is `used`, and where it comes from, by its title."""
    how, texts = model["calibration"], {}
    for key in (key for key in used if key.endswith("threshold") and used[key] is not None):
        origin = f"calibrated by the rule '{how.get(key.replace('threshold', 'rule'))}' on {how['on']}"
        texts[key.replace("_", " ").capitalize()] = f"{used[key]:.4g}, {origin if used[key] == model[key] else 'given'}"
    return texts


def write_report(path: Path, modality: AnyModality, results: AnyResults, metrics: Mapping[str, Any]) -> None:
    recipe, model, judge = results.recipe, results.recipe["model"], results.judge()
    about = {"Model": f"{model['kind']}, by dist_ad {model['dist_ad']}", "Trained on": model["trained_on"]}
    about |= {"Weights": model["weights_digest"]} | threshold_texts(recipe, model)
    for name, options in recipe.items():
        if name != "model" and isinstance(options, dict):
            about[name.capitalize()] = ", ".join(f"{key}={value}" for key, value in options.items())
    if figures := summary(metrics, judge.titles):
        scans = "{} with lesions, {} without".format(*(metrics[key] for key in judge.count_keys))
        scans += f"; {missing} more have no result" if (missing := metrics.get("scans_without_result")) else ""
        figures = {"Scans": f"{metrics['data']}: {scans}"} | figures
    cards, dices = [], metrics.get("dice_by_case", {})
    for record in sorted(results.all(), key=lambda record: -(record["score"] or 0)):
        name, status = record["case"], record["status"]
        facts, table, warnings = ({}, [], []) if status == FAILED else results.facts(record)
        if status == OK:
            facts |= {"Dice": f"{dices[name]:.2f}" if name in dices else ""} if dices else {}
        else:
            facts, table = {key: facts[key] for key in facts.keys() & {"Score"}}, []
        warnings = [*warnings, *(note for key, note in NOTES.items() if key in record)]
        pictures = [] if status == FAILED else [results.root / name / picture for picture in results.pictures]
        verdict = ("flagged" if record["flagged"] else "") if status == OK else status
        cards.append(CaseCard(name, verdict, record["reason"], facts, record["source"], warnings, table, pictures))
    sections = {"Accuracy": figures, "Model": about}
    write_page(path, f"{modality.title} anomaly report", sections, metrics, results.legend, cards)
