"""The folder that `detect` writes: a subfolder for each case, which a rerun skips. See docs/outputs.md."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout

from dist_ad.data.case import AnyScan, Case
from dist_ad.distributed import stop
from dist_ad.errors import UserError, log
from dist_ad.files import (
    RESULTS_MARKER,
    array_digest,
    check_format,
    digest,
    digest_path,
    discard,
    read_json,
    remove,
    remove_drafts,
    replacing,
    walk_inputs,
    write_csv,
    write_json,
)
from dist_ad.keeping import keep_users_work, replacing_ours, set_aside
from dist_ad.pipeline import upgrade
from dist_ad.pipeline.modality import FAILED, OK, STATUSES, UNRELIABLE, Recipe, Result

if TYPE_CHECKING:
    from dist_ad.pipeline.evaluate import Judge

FORMAT_VERSION = 2
RESULT, FAILURES = "result.json", "failures.json"
OUR_FILES = ("scores.csv", "volumes.csv", "metrics.json", "report.html", FAILURES)
SCAN_ENDINGS = (".nii", ".nii.gz", ".dcm", ".jpeg", ".jpg", ".png", ".tif", ".tiff")
LAST_COLUMNS = "status", "reason", "edited"
NOT_REACHED = "The command stopped before it came to this case. Run it again."

#: A case's result.json, or its entry in FAILURES.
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
    keys = "weights_digest", "settings", "detector_version", "competence"
    return {**recipe, "model": [recipe["model"][key] for key in keys]}


def _claim(root: Path, recipe: Recipe, cases: Sequence[Case[Any]]) -> None:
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


@contextmanager
def claimed(root: Path, recipe: Recipe, cases: Sequence[Case[Any]]) -> Iterator[None]:
    """Makes `root` a folder of this recipe's results. A second command on it waits for the first."""
    _claim(root, recipe, cases)
    lock = FileLock(root / ".lock")
    for attempt in stop.between(count()):
        with suppress(Timeout):
            lock.acquire(timeout=1)
            break
        if not attempt:
            log.info(f"Waiting for another command that is writing into {root}")
    try:
        # Two commands may have found the folder empty.
        _claim(root, recipe, cases)
        remove_drafts(root)
        yield
    finally:
        lock.release()


def tally(records: Iterable[Record]) -> str:
    counts = Counter(record["status"] for record in records)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def _digests(folder: Path) -> dict[str, str]:
    return {entry.name: digest_path(entry) for entry in sorted(folder.iterdir()) if entry.name != RESULT}


def _sealed(record: Record) -> Record:
    """With a digest of itself, by which an edit is seen."""
    content = {key: value for key, value in record.items() if key != "digest"}
    return content | {"digest": digest(content)}


class Results[C: Case[Any], S: AnyScan, R: Result](ABC):
    #: Its own columns of scores.csv, and those among them that are totals, which only a case with a verdict has.
    columns: tuple[str, ...]
    totals: tuple[str, ...]
    mask_file: str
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

    @abstractmethod
    def measured_again(self, record: Record) -> Record:
        """What has changed of the record, given a mask file that may have been edited."""

    def identity(self, case: C) -> Record:
        return {"case": case.name, "source": case.source, "stamp": case.stamp}

    def save(self, case: C, scan: S, result: R) -> None:
        record = self.identity(case) | {"stamp": case.full_stamp, "image": array_digest(scan.image)}
        record |= {"score": result.score} | self._verdict(case, result.flagged, result.reason)
        with replacing(folder := self.root / case.name) as draft:
            draft.mkdir()
            record |= self.write(draft, case, scan, result)
            write_json(draft / RESULT, _sealed(record | {"files": _digests(draft)}))
            if folder.exists():
                earlier = self._record(folder)
                is_ours = earlier == _sealed(earlier) and earlier["files"] == _digests(folder)
                discard(folder) if is_ours else keep_users_work(folder)

    def _verdict(self, case: C, flagged: int | None, reason: str) -> Record:
        if reason:
            log.warning(f"{case.name} is {UNRELIABLE}. {reason}")
        return {
            "flagged": None if reason else int(bool(flagged)),
            "status": UNRELIABLE if reason else OK,
            "reason": reason,
        }

    def _record(self, folder: Path) -> Record:
        return upgrade.record(read_json(folder / RESULT))

    def holds(self, case: C, doubts_about: Callable[[C, str | None], str | None]) -> bool:
        """Raises if the case's folder holds anything but an earlier result for the same input."""
        if not (folder := self.root / case.name).exists():
            return False
        if not (folder / RESULT).is_file():
            raise UserError(f"{folder} is in the way, and is not a result. Give another output folder.")
        record = self._record(folder)
        if (source := record["source"]) != case.source and record["image"] != array_digest(case.read(False).image):
            raise UserError(f"{folder} holds the result for another scan, {source}. Give another output folder.")
        if (is_current := case.has_stamp(record["stamp"]) and not case.problem) and record.pop("unchecked", False):
            # A picture that is now put right was scored as it stood.
            if (doubts := doubts_about(case, record.get("image"))) is None:
                return False
            write_json(folder / RESULT, record | self._verdict(case, record["flagged"], doubts))
        return is_current

    def _scored(self) -> list[Record]:
        return [self._record(path.parent) for path in sorted(self.root.glob(f"[!.]*/{RESULT}"))]

    def _failed(self) -> list[Record]:
        return read_json(self.root / FAILURES) if (self.root / FAILURES).is_file() else []

    def _as_edited(self, record: Record) -> Record:
        mask = self.root / record["case"] / self.mask_file
        if not mask.is_file() or digest_path(mask) == record["files"].get(self.mask_file):
            return record
        changes = self.measured_again(record)
        return record | changes | {"edited": 1} if changes else record

    def all(self) -> list[Record]:
        """A record for every case that was offered. The figures are those of its mask as it now is."""
        return sorted([*map(self._as_edited, self._scored()), *self._failed()], key=lambda record: record["case"])

    def _retire_outdated(self, cases: Mapping[str, C], failed: Container[str]) -> set[str]:
        """Sets aside the results for an earlier form or name of one of `cases`. Returns those that have a result."""

        def origin(row: Record) -> tuple[str, str, int | None]:
            return row["source"], row["image"], row.get("frame")

        rows = self._scored()
        current = {row["case"] for row in rows if (case := cases.get(row["case"])) and case.has_stamp(row["stamp"])}
        current -= {name for name in current if name in failed}
        fresh = {origin(row) for row in rows if row["case"] in current}
        files = {case.source: case for case in cases.values() if case.frame is not None}
        for row in (row for row in rows if row["case"] not in current):
            is_lost_frame = row["source"] in files and not files[row["source"]].has_stamp(row["stamp"])
            # Another scan's result under this name stays, and goes on refusing it.
            if (
                cases[row["case"]].source == row["source"]
                if row["case"] in cases
                else origin(row) in fresh or is_lost_frame
            ):
                set_aside(self.root / row["case"])
        return current

    def write_table(self, name: str, columns: Sequence[str], rows: Iterable[Record]) -> None:
        with replacing_ours(self.root / name) as draft:
            write_csv(draft, columns, (dict.fromkeys(columns) | row for row in rows))

    def write_tables(self, cases: Sequence[C], failures: Mapping[str, str], skipped: Sequence[Record]) -> list[Record]:
        """`skipped` are cases that a job could not store, each with its reason. Returns what scores.csv lists."""
        by_name = {case.name: case for case in cases}
        done, places = self._retire_outdated(by_name, failures), {case.source for case in cases}
        offered = {*by_name, *(row["case"] for row in skipped)}
        failed = [
            *(row for row in self._failed() if row["source"] not in places and row["case"] not in offered),
            *skipped,
        ]
        failed += [
            self.identity(c) | {"reason": failures.get(c.name, NOT_REACHED)} for c in cases if c.name not in done
        ]
        failed = [row | {"score": None, "flagged": None, "status": FAILED} for row in failed]
        write_json(self.root / FAILURES, failed) if failed else remove(self.root / FAILURES)
        records = self.all()
        rows = (row if row["status"] == OK else row | dict.fromkeys(self.totals) for row in records)
        self.write_table("scores.csv", ("case", "source", "score", "flagged", *self.columns, *LAST_COLUMNS), rows)
        return records

    def digest(self) -> str:
        """Changes when a case is added, scored again, turned away or edited."""
        changes = [
            (row["case"], row.get("stamp"), row["status"], row.get("edited") and digest(row)) for row in self.all()
        ]
        return digest([own[:2] if own[2:] == (OK, None) else own for own in changes])


AnyResults = Results[Any, Any, Any]
