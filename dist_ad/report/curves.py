"""Curves from the contents of metrics.json, for one run or for several by name."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from dist_ad.evaluation.metrics import as_counted

Metrics = Mapping[str, Any]
COLOURS = {"normal": "#1f77b4", "abnormal": "#ff7f0e", "unknown": "#7a8ca3"}


def data_url(draw: Callable[[], Figure | None]) -> str | None:
    # A run's name is text, whatever dollar signs it holds.
    with rc_context({"text.parse_math": False}):
        if not (picture := draw()):
            return None
        picture.savefig(png := io.BytesIO(), format="png", dpi=130, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _scores_and_labels(cases: Sequence[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([case["score"] for case in cases]), np.array([case["abnormal"] for case in cases], bool)


def roc_points(metrics: Metrics) -> np.ndarray:
    scores, abnormal = _scores_and_labels(as_counted(metrics["cases"]))
    return np.array(roc_curve(abnormal, scores)[:2])


def _lines(axes: Axes, lines: Sequence[np.ndarray | None], **labels: str) -> None:
    for number, line in enumerate(lines):
        x, y = ([], []) if line is None else line
        axes.plot(x, y, color=f"C{number % 10}", linestyle=("-", "--", ":")[number // 10 % 3])
    axes.set(xlim=(-0.02, 1.02), ylim=(0, 1.02), **labels)


def draw_scores(axes: Axes, metrics: Metrics) -> None:
    scores, abnormal = _scores_and_labels([case for case in metrics["cases"] if case["flagged"] is not None])
    ranks = scores.argsort().argsort()
    for kind, chosen in (("normal", ~abnormal), ("abnormal", abnormal)):
        axes.scatter(ranks[chosen], scores[chosen], s=9, color=COLOURS[kind], label=kind)
    axes.axhline(metrics["threshold"], color="grey", linewidth=0.8, label="threshold")
    axes.set(xlabel="Rank", ylabel="Score")


def curves(runs: Mapping[str, Metrics]) -> Figure | None:
    """The ROC of the scans' scores, and precision and recall over their maps. A lone run also shows its scores."""
    if not (runs := {name: metrics for name, metrics in runs.items() if metrics.get("cases")}):
        return None
    rocs = [None if metrics["auroc"] is None else roc_points(metrics) for metrics in runs.values()]
    maps = [np.transpose(own) if (own := metrics["recall_and_precision"]) else None for metrics in runs.values()]
    wanted = [
        (rocs, {"title": "Scans", "xlabel": "1 - specificity", "ylabel": "Sensitivity"}),
        (maps, {"title": "Voxels or pixels", "xlabel": "Recall", "ylabel": "Precision"}),
    ]
    wanted = [(lines, labels) for lines, labels in wanted if any(line is not None for line in lines)]
    if not (count := len(wanted) + (len(runs) == 1)):
        return None
    picture = Figure((11, 3.4 if len(runs) == 1 else 4.8), layout="constrained")
    panels = picture.subplots(1, count, squeeze=False)[0]
    for axes, (lines, labels) in zip(panels, wanted, strict=False):
        _lines(axes, lines, **labels)
    if len(runs) > 1:
        picture.legend(panels[0].lines, list(runs), loc="outside right upper", fontsize=8)
    else:
        draw_scores(panels[-1], *runs.values())
        panels[-1].legend(fontsize=8)
    return picture
