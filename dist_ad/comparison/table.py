"""A row for each run, with its paired differences from the run before it and from the last."""

from collections.abc import Sequence
from typing import Any

from dist_ad.comparison.runs import Run
from dist_ad.evaluation.intervals import Difference, paired_auroc, paired_t_test

TITLES = {"dice": "Dice", "best_dice_upper_bound": "Best Dice (upper bound)", "miou": "mIoU", "auroc": "Scan AUROC"}
TITLES |= {"auprc": "AUPRC", "pixel_ap": "AUPRC", "false_alarms_per_scan": "False positives per scan"}
VALIDATION_COLUMNS = {"dice": "Dice", "auroc": "AUROC", "pooled_dice": "pooled Dice"}
REFERENCES, ENDINGS = ("previous", "last"), ("", "_low", "_high", "_p")


def main_figure(runs: Sequence[Run]) -> str:
    return runs[0].modality.compared[0]


def columns(runs: Sequence[Run]) -> dict[str, str]:
    measured = [key for key in runs[0].modality.compared if any(run.metrics[key] is not None for run in runs)]
    return {key: TITLES.get(key, key.replace("_", " ").capitalize()) for key in measured}


def validation_columns(runs: Sequence[Run]) -> dict[str, str]:
    return {
        figure: f"Validation {title}"
        for figure, title in VALIDATION_COLUMNS.items()
        if figure == main_figure(runs) or any(run.validation[figure] is not None for run in runs)
    }


def _difference(run: Run, other: Run, figure: str) -> Difference | None:
    """Only runs that saw the same scans with the same labels can be paired."""
    ours, theirs = run.cases, other.cases
    identities = [[(c["image"], c["abnormal"], c["dice"] is None) for c in cases] for cases in (ours, theirs)]
    if run is other or identities[0] != identities[1]:
        return None
    if figure == "auroc":
        first, abnormal, patients = ([case[key] for case in ours] for key in ("score", "abnormal", "patient"))
        return paired_auroc(first, [case["score"] for case in theirs], abnormal, patients)
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a["dice"] is not None]
    return paired_t_test([a["dice"] - b["dice"] for a, b in pairs], [a["patient"] for a, _ in pairs])


def paired_figures(runs: Sequence[Run]) -> list[str]:
    return [figure for figure in dict.fromkeys([main_figure(runs), "dice"]) if figure in columns(runs)]


def rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Plain numbers, with None for what could not be measured."""
    table = []
    for number, run in enumerate(runs):
        row = {"run": run.label, "data": run.metrics["data"]}
        row |= {f"validation_{figure}": run.validation[figure] for figure in validation_columns(runs)}
        for key in columns(runs):
            low, high = run.metrics.get(f"{key}_interval") or (None, None)
            row |= {key: run.metrics[key], f"{key}_low": low, f"{key}_high": high}
        for figure in paired_figures(runs):
            for name, other in zip(REFERENCES, (runs[max(0, number - 1)], runs[-1]), strict=True):
                values = _difference(run, other, figure) or [None] * 4
                row |= {f"{figure}_minus_{name}{end}": x for end, x in zip(ENDINGS, values, strict=True)}
        table.append(row)
    return table
