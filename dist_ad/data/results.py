"""The folder that `detect` writes: a subfolder for each case, which a rerun skips. See docs/outputs.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from dist_ad.errors import Interrupted, UserError
from dist_ad.files import (
    RESULTS_MARKER,
    check_format,
    digest,
    read_json,
    remove,
    remove_drafts,
    replacing,
    walk_inputs,
    write_json,
)

if TYPE_CHECKING:
    from dist_ad.distributed.world import World

FORMAT_VERSION = 1
RESULT = "result.json"
OUR_FILES = ("scores.csv", "volumes.csv", "metrics.json", "report.html")
SCAN_ENDINGS = (".nii", ".nii.gz", ".dcm", ".jpeg", ".jpg", ".png", ".tif", ".tiff")


class Input(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def stamp(self) -> str: ...


In = TypeVar("In", bound=Input)


class ResultsFolder:
    def __init__(self, root: Path) -> None:
        if not (root / RESULTS_MARKER).is_file():
            raise UserError(f"{root} holds no results of 'dist-ad detect': it has no {RESULTS_MARKER}.")
        self.root = root
        #: The model and the settings that every result here comes from.
        self.recipe = read_json(root / RESULTS_MARKER)
        check_format(str(root), self.recipe.get("format_version"), FORMAT_VERSION)

    @staticmethod
    def prepare(root: Path, recipe: Mapping[str, Any], cases: Sequence[Input]) -> None:
        recipe = {"format_version": FORMAT_VERSION, **recipe}
        if not (root / RESULTS_MARKER).is_file():
            if held := [name for name in (*OUR_FILES, "plan.json") if (root / name).exists()]:
                raise UserError(f"{root} already holds a {held[0]}. Give another folder.")
            # A folder of results is passed over in every search for scans.
            if any(Path(case.source).is_relative_to(root.absolute()) for case in cases) or any(
                file.name.lower().endswith(SCAN_ENDINGS)
                for _, files in (walk_inputs(root) if root.is_dir() else ())
                for file in files
            ):
                raise UserError(f"{root} holds scans. Give the results a folder of their own.")
            write_json(root / RESULTS_MARKER, recipe)
        elif read_json(root / RESULTS_MARKER) != recipe:
            raise UserError(f"{root} holds results of another model or other settings. Give another folder.")
        remove_drafts(root, *(case.name for case in cases))

    def holds(self, case: Input, image_digest: Callable[[], str]) -> bool:
        """Raises if the case's folder holds anything but an earlier result for the same input."""
        folder = self.root / case.name
        if not folder.exists():
            return False
        if not (folder / RESULT).is_file():
            raise UserError(f"{folder} is in the way, and is not a result. Give another output folder.")
        result = read_json(folder / RESULT)
        if result["source"] != case.source and result["image"] != image_digest():
            raise UserError(
                f"{folder} holds the result for another scan, {result['source']}. Give another output folder."
            )
        return result["stamp"] == case.stamp

    @contextmanager
    def writing(self, result: Mapping[str, Any]) -> Iterator[Path]:
        with replacing(self.root / result["case"]) as draft:
            write_json(draft / RESULT, result)
            yield draft

    def all(self) -> list[dict[str, Any]]:
        return [read_json(path) for path in sorted(self.root.glob(f"[!.]*/{RESULT}"))]

    def retire_outdated(self, cases: Sequence[Input]) -> list[dict[str, Any]]:
        """Moves aside the results for an earlier form or an earlier name of one of `cases`, and returns the rest."""
        stamps, rows, kept = {case.name: case.stamp for case in cases}, self.all(), []
        sources = {case.name: case.source for case in cases}

        def origin(row: Mapping[str, Any]) -> tuple[str, str, int | None]:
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

    def digest(self) -> str:
        """Changes when a case is added or scored again."""
        return digest([(row["case"], row["stamp"]) for row in self.all()])


def unfinished(cases: Sequence[In], is_done: Callable[[In], bool], ranks: "World") -> tuple[list[In], dict[str, str]]:
    """The cases to do, which are the same on every rank, and the cause for each that cannot be done."""
    failures, missing = {}, []
    # Rank 0's view counts, since a network file system may show others an older one.
    for case in cases if ranks.is_main else ():
        try:
            missing += [] if is_done(case) else [case.name]
        except UserError as error:
            failures[case.name] = str(error)
    names = set(ranks.gather(missing)[0])
    return [case for case in cases if case.name in names], failures


def conclude(failures: Mapping[str, str], stopped: bool, ranks: "World") -> dict[str, str]:
    """The failures of all ranks, on every rank."""
    if any(ranks.gather(stopped)):
        raise Interrupted
    return {case: cause for own in ranks.gather(failures) for case, cause in own.items()}
