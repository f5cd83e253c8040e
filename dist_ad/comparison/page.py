"""`dist-ad compare`: one page, and its numbers as CSV beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dist_ad.comparison import table
from dist_ad.comparison.figures import figures
from dist_ad.comparison.runs import read_runs
from dist_ad.errors import UserError
from dist_ad.files import write_csv
from dist_ad.keeping import replacing_ours
from dist_ad.progress import aligned
from dist_ad.report.page import render

TITLE = "Comparison of runs"


def _cell(row: Mapping[str, Any], key: str, sign: str = "") -> list[str]:
    """The figure, and what is known of its certainty."""
    if row[key] is None:
        return ["-"]
    low, high, p = (row.get(f"{key}_{end}") for end in ("low", "high", "p"))
    lines = [f"{row[key]:{sign}.3f}", *([] if low is None else [f"{low:{sign}.3f} to {high:{sign}.3f}"])]
    return lines if p is None else [*lines, "p < 0.001" if p < 0.001 else f"p = {p:.3f}"]


def _check_is_ours(page: Path, numbers: Path) -> None:
    if page.suffix.lower() != ".html":
        raise UserError(f"{page} must end in .html.")
    for path, mark in ((page, f"<title>{TITLE}<"), (numbers, "run,data,")):
        if path.exists() and mark.encode() not in path.read_bytes()[:1000]:
            raise UserError(f"{path} is not an earlier comparison, and would be lost. Give another name.")


def compare(folders: Sequence[Path], page: Path) -> str:
    """Returns the main figures as text."""
    _check_is_ours(page, numbers := page.with_suffix(".csv"))
    runs = read_runs(folders)
    rows, titles = table.rows(runs), table.columns(runs)
    own = {f"validation_{figure}": title for figure, title in table.validation_columns(runs).items()} | titles
    paired = {
        f"{figure}_minus_{name}": f"{titles[figure]} minus the {name} row's"
        for figure in table.paired_figures(runs)
        for name in table.REFERENCES
        if len(runs) > 1
    }
    tables = {
        heading: (list(chosen.values()), [(row["run"], [_cell(row, key, sign) for key in chosen]) for row in rows])
        for heading, chosen, sign in (("Figures", own, ""), ("Paired differences", paired, "+"))
        if chosen
    }
    data = {row["data"]: [other["run"] for other in rows if other["data"] == row["data"]] for row in rows}
    with replacing_ours(numbers) as draft:
        write_csv(draft, list(rows[0]), rows)
    with replacing_ours(page) as draft:
        render("comparison.html.jinja", draft, title=TITLE, tables=tables, data=data, figures=figures(runs))
    lines = [["", *own.values()], *([row["run"], *(_cell(row, key)[0] for key in own)] for row in rows)]
    return aligned(lines)
