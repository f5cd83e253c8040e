"""The folder that `detect` writes: a subfolder for each case, which a rerun skips. See docs/outputs.md."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dist_ad.data.case import AnyScan, Case
from dist_ad.errors import UserError
from dist_ad.files import (
    RESULTS_MARKER,
    array_digest,
    check_format,
    digest,
    read_json,
    remove,
    remove_drafts,
    replacing,
    walk_inputs,
    write_csv,
    write_json,
)
from dist_ad.pipeline import upgrade
from dist_ad.pipeline.modality import Recipe, Result

if TYPE_CHECKING:
    from dist_ad.pipeline.evaluate import Judge

FORMAT_VERSION = 2
RESULT = "result.json"
OUR_FILES = ("scores.csv", "volumes.csv", "metrics.json", "report.html")
SCAN_ENDINGS = (".nii", ".nii.gz", ".dcm", ".jpeg", ".jpg", ".png", ".tif", ".tiff")


#: A case's result.json.
Record = dict[str, Any]


def read_recipe(root: Path) -> Recipe:
    """The model and the options that every result in the folder comes from."""
    if not (root / RESULTS_MARKER).is_file():
        raise UserError(f"{root} holds no results of 'dist-ad detect': it has no {RESULTS_MARKER}.")
    recipe = read_json(root / RESULTS_MARKER)
    check_format(str(root), version := recipe.pop("format_version", None), FORMAT_VERSION)
    return upgrade.recipe(recipe, version)


def _decisive(recipe: Recipe) -> Recipe:
    """Without what only says where the model came from."""
    return {**recipe, "model": [recipe["model"][key] for key in ("weights_digest", "settings", "detector_version")]}


def claim_folder(root: Path, recipe: Recipe, cases: Sequence[Case[Any]]) -> None:
    if not (root / RESULTS_MARKER).is_file():
        if held := [name for name in (*OUR_FILES, "plan.json") if (root / name).exists()]:
            raise UserError(f"{root} already holds a {held[0]}. Give another folder.")
        # A folder of results is passed over in every search for scans.
        names = (file.name.lower() for _, files in (walk_inputs(root) if root.is_dir() else ()) for file in files)
        holds_a_case = any(Path(case.source).is_relative_to(root.absolute()) for case in cases)
        if holds_a_case or any(name.endswith(SCAN_ENDINGS) for name in names):
            raise UserError(f"{root} holds scans. Give the results a folder of their own.")
        write_json(root / RESULTS_MARKER, {"format_version": FORMAT_VERSION, **recipe})
    elif _decisive(read_recipe(root)) != _decisive(recipe):
        raise UserError(f"{root} holds results of another model or other settings. Give another folder.")
    remove_drafts(root, *(case.name for case in cases))


class Results[C: Case[Any], S: AnyScan, R: Result](ABC):
    #: The columns of scores.csv after the four that every modality has.
    columns: tuple[str, ...]
    #: For the report: what its pictures show, and their files in each case's folder.
    legend: str
    pictures: tuple[str, ...]

    def __init__(self, root: Path) -> None:
        self.root, self.recipe = root, read_recipe(root)

    @abstractmethod
    def write(self, folder: Path, case: C, scan: S, result: R) -> Record:
        """Write a case's files, and return what its record is to say beyond what all records do."""

    @abstractmethod
    def map(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def mask(self, name: str) -> np.ndarray: ...

    @abstractmethod
    def facts(self, record: Record) -> tuple[dict[str, str], list[dict[str, str]], list[str]]:
        """For the report: the case's columns in the ranking, its table, and its warnings."""

    @abstractmethod
    def judge(self) -> "Judge[C, S]": ...

    def save(self, case: C, scan: S, result: R) -> None:
        record: Record = {"case": case.name, "source": case.source, "stamp": case.stamp}
        record |= {"image": array_digest(scan.image), "score": result.score, "flagged": int(result.flagged)}
        with replacing(self.root / case.name) as draft:
            draft.mkdir()
            write_json(draft / RESULT, record | self.write(draft, case, scan, result))

    def holds(self, case: C) -> bool:
        """Raises if the case's folder holds anything but an earlier result for the same input."""
        if not (folder := self.root / case.name).exists():
            return False
        if not (folder / RESULT).is_file():
            raise UserError(f"{folder} is in the way, and is not a result. Give another output folder.")
        record = read_json(folder / RESULT)
        if (source := record["source"]) != case.source and record["image"] != array_digest(case.read(False).image):
            raise UserError(f"{folder} holds the result for another scan, {source}. Give another output folder.")
        return record["stamp"] == case.stamp

    def all(self) -> list[Record]:
        return [read_json(path) for path in sorted(self.root.glob(f"[!.]*/{RESULT}"))]

    def _retire_outdated(self, cases: Sequence[C]) -> list[Record]:
        """Moves aside the results for an earlier form or an earlier name of one of `cases`, and returns the rest."""
        stamps, rows, kept = {case.name: case.stamp for case in cases}, self.all(), []
        sources = {case.name: case.source for case in cases}

        def origin(row: Record) -> tuple[str, str, int | None]:
            return row["source"], row["image"], row.get("frame")

        fresh = {origin(row) for row in rows if stamps.get(row["case"]) == row["stamp"]}
        for row in rows:
            if stamps[row["case"]] == row["stamp"] if row["case"] in stamps else origin(row) not in fresh:
                kept.append(row)
            # Another scan's result under this name stays, and goes on refusing it.
            elif sources.get(row["case"], row["source"]) == row["source"]:
                (aside := self.root / ".outdated" / row["case"]).parent.mkdir(exist_ok=True)
                remove(aside)
                (self.root / row["case"]).rename(aside)
        return kept

    def write_tables(self, cases: Sequence[C]) -> list[Record]:
        """Returns the records that scores.csv lists."""
        records = self._retire_outdated(cases)
        write_csv(self.root / "scores.csv", ("case", "source", "score", "flagged", *self.columns), records)
        return records

    def digest(self) -> str:
        """Changes when a case is added or scored again."""
        return digest([(row["case"], row["stamp"]) for row in self.all()])


AnyResults = Results[Any, Any, Any]


class InputFinder[C: Case[Any]]:
    """Finds the case that a result came from, even if its files have moved since."""

    def __init__(self, cases: Sequence[C]) -> None:
        self._by_name, self._by_place = {case.name: case for case in cases}, defaultdict(list)
        for case in cases:
            self._by_place[case.source, case.frame].append(case)

    def unchanged(self, record: Record) -> C | None:
        at_its_place = self._by_place[record["source"], record.get("frame")]
        return next((case for case in at_its_place if case.stamp == record["stamp"]), None)

    def find(self, record: Record, needs_mask: bool = True) -> tuple[C, Any]:
        """The case, and its scan."""
        candidates = [*self._by_place[record["source"], record.get("frame")], self._by_name.get(record["case"])]
        for case in sorted(filter(None, candidates), key=lambda case: case.stamp != record["stamp"]):
            if array_digest((scan := case.read(needs_mask)).image) == record["image"]:
                return case, scan
        raise UserError(
            f"The input of {record['case']} ({record['source']}) is not among the given scans, or it has changed. "
            "Give the folder that was scored, run 'dist-ad detect' on it again, or delete that case's results."
        )
