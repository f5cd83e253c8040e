"""The papers' kinds of figure, for whatever the runs allow."""

import base64
import io
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from dist_ad.comparison.runs import Run
from dist_ad.comparison.table import columns, main_figure

#: Beyond these many runs, curves and panels could not be told apart.
MOST_CURVES, MOST_PANELS = 24, 12
COLOURS = {"normal": "#1f77b4", "abnormal": "#ff7f0e", "unknown": "#7a8ca3"}


def _grid(runs: Sequence[Run], figure: str) -> Figure | None:
    """For a sweep over two keys."""
    choices = [dict(part.partition("=")[::2] for part in run.label.split(",")) for run in runs]
    if any(list(choice) != list(choices[0]) or len(choice) != 2 or not all(choice.values()) for choice in choices):
        return None
    levels = {key: list(dict.fromkeys(choice[key] for choice in choices)) for key in choices[0]}
    (row_key, row_levels), (column_key, column_levels) = levels.items()
    picture = Figure((10, 1.6 + 0.45 * len(row_levels)), layout="constrained")
    panels = {"Validation": [run.validation for run in runs], "Test": [run.metrics[figure] for run in runs]}
    for axes, (title, values) in zip(picture.subplots(1, 2, sharey=True), panels.items(), strict=True):
        cells = np.full((len(row_levels), len(column_levels)), np.nan)
        for choice, value in zip(choices, values, strict=True):
            row, column = row_levels.index(choice[row_key]), column_levels.index(choice[column_key])
            cells[row, column] = value
            axes.text(column, row, "" if value is None else f"{value:.3f}", ha="center", va="center")
        axes.imshow(cells, cmap="Blues", alpha=0.6, aspect="auto")
        axes.set_xticks(range(len(column_levels)), column_levels)
        axes.set_yticks(range(len(row_levels)), row_levels)
        axes.set(title=title, xlabel=column_key)
    picture.supylabel(row_key, fontsize=10)
    return picture


def _precision_and_recall(runs: Sequence[Run]) -> Figure:
    picture = Figure((10, 5.5), layout="constrained")
    axes = picture.subplots()
    for number, run in enumerate(runs):
        recall, precision = np.transpose(run.metrics["recall_and_precision"])
        axes.plot(recall, precision, color=f"C{number % 10}", linestyle=("-", "--", ":")[number // 10])
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
    picture.legend(axes.lines, [run.label for run in runs], loc="outside right upper", fontsize=8)
    return picture


def _panels(runs: Sequence[Run]) -> Figure:
    across = min(3, len(runs))
    picture = Figure((10, (down := -(-len(runs) // across)) * (4.5 if across == 1 else 3)), layout="constrained")
    for number, run in enumerate(runs, 1):
        picture.add_subplot(down, across, number).set_title(run.label, fontsize=9)
    return picture


def _scores(runs: Sequence[Run]) -> Figure:
    picture = _panels(runs)
    for axes, run in zip(picture.axes, runs, strict=True):
        scores, abnormal = (np.array([case[key] for case in run.cases]) for key in ("score", "abnormal"))
        ranks = scores.argsort().argsort()
        for kind, chosen in (("normal", ~abnormal), ("abnormal", abnormal)):
            axes.scatter(ranks[chosen], scores[chosen], s=9, color=COLOURS[kind], label=kind)
        axes.axhline(run.metrics["threshold"], color="grey", linewidth=0.8, label="threshold")
        axes.set(xlabel="Rank", ylabel="Score")
    picture.axes[0].legend(fontsize=8)
    return picture


def _embeddings(runs: Sequence[Run]) -> Figure:
    picture = _panels(runs)
    for axes, run in zip(picture.axes, runs, strict=True):
        for label, kind in (("normal", "normal"), ("lesions", "abnormal"), ("unknown", "unknown")):
            if points := [(point["x"], point["y"]) for point in run.embedding if point["label"] == label]:
                x, y = np.transpose(points)
                axes.scatter(x, y, s=9, color=COLOURS[kind], label=kind)
        axes.set(xticks=[], yticks=[])
    picture.axes[0].legend(fontsize=8)
    return picture


def _drawn(runs: Sequence[Run]) -> Iterator[tuple[str, Figure | None]]:
    if (figure := main_figure(runs)) in columns(runs):
        yield f"{columns(runs)[figure]} over the sweep", _grid(runs, figure)
    if 0 < len(curves := [run for run in runs if run.metrics["recall_and_precision"]]) <= MOST_CURVES:
        yield f"Precision and recall over all {'voxels' if runs[0].is_pet else 'pixels'}", _precision_and_recall(curves)
    if 0 < len(labelled := [run for run in runs if run.cases]) <= MOST_PANELS:
        yield "Each scan's score", _scores(labelled)
    if embedded := [run for run in runs if run.embedding][:MOST_PANELS]:
        yield "t-SNE of the latents", _embeddings(embedded)


def figures(runs: Sequence[Run]) -> dict[str, str]:
    """Data URLs, by title."""
    urls = {}
    # A run's name is text, whatever dollar signs it holds.
    with rc_context({"text.parse_math": False}):
        for title, picture in _drawn(runs):
            if picture:
                picture.savefig(png := io.BytesIO(), format="png", dpi=130, metadata={"Software": None})
                urls[title] = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return urls
