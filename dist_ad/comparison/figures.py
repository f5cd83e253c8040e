"""The papers' kinds of figure, for whatever the runs allow."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure

from dist_ad.comparison.runs import Run
from dist_ad.comparison.table import columns, main_figure
from dist_ad.report.curves import COLOURS, curves, data_url, draw_scores

#: Beyond these many runs, curves and panels could not be told apart.
MOST_CURVES, MOST_PANELS = 24, 12


def _grid(runs: Sequence[Run], figure: str) -> Figure | None:
    """For a sweep over two keys."""
    choices = [dict(part.partition("=")[::2] for part in run.label.split(",")) for run in runs]
    if any(list(choice) != list(choices[0]) or len(choice) != 2 or not all(choice.values()) for choice in choices):
        return None
    levels = {key: list(dict.fromkeys(choice[key] for choice in choices)) for key in choices[0]}
    (row_key, row_levels), (column_key, column_levels) = levels.items()
    picture = Figure((10, 1.6 + 0.45 * len(row_levels)), layout="constrained")
    panels = {"Validation": [run.validation[figure] for run in runs], "Test": [run.metrics[figure] for run in runs]}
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


def _panels(runs: Sequence[Run]) -> Figure:
    across = min(3, len(runs))
    picture = Figure((10, (down := -(-len(runs) // across)) * (4.5 if across == 1 else 3)), layout="constrained")
    for number, run in enumerate(runs, 1):
        picture.add_subplot(down, across, number).set_title(run.label, fontsize=9)
    return picture


def _scores(runs: Sequence[Run]) -> Figure:
    picture = _panels(runs)
    for axes, run in zip(picture.axes, runs, strict=True):
        draw_scores(axes, run.metrics)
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


def figures(runs: Sequence[Run]) -> dict[str, str]:
    """Data URLs, by title."""
    drawings: dict[str, Callable[[], Figure | None]] = {}
    if (figure := main_figure(runs)) in columns(runs):
        drawings[f"{columns(runs)[figure]} over the sweep"] = lambda: _grid(runs, figure)
    if len(runs) <= MOST_CURVES:
        drawings["Curves"] = lambda: curves({run.label: run.metrics for run in runs})
    if 1 < len(labelled := [run for run in runs if run.cases]) <= MOST_PANELS:
        drawings["Each scan's score"] = lambda: _scores(labelled)
    if embedded := [run for run in runs if run.embedding][:MOST_PANELS]:
        drawings["t-SNE of the latents"] = lambda: _embeddings(embedded)
    return {title: url for title, draw in drawings.items() if (url := data_url(draw))}
