"""Training, validation and test sets that share no patient."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_ad.config.data import Data
from dist_ad.data.case import Case
from dist_ad.data.store import Store
from dist_ad.errors import UserError, log, refuse_or_skip
from dist_ad.files import digest, read_json, replacing, write_csv, write_json

MOST_NAMED = 20
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {split: split for split in SPLITS} | {"training": "train", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("valid", "validation"), "val")


def _carve[C: Case[Any]](pool: list[C], fractions: dict[str, float]) -> dict[str, list[C]]:
    """Give each named split its fraction of the patients, and training the rest."""
    patients = sorted({case.patient for case in pool}, key=digest)
    counts = {split: max(1, round(part * len(patients))) for split, part in fractions.items() if part}
    if sum(counts.values()) >= len(patients):
        raise UserError(
            f"{len(patients)} patient(s) are too few to divide among train, {', '.join(counts)}. "
            "Each folder directly inside the source, or inside a split's folder, is one patient, unless a manifest "
            "or the files' headers say otherwise."
        )
    destination = dict(zip(patients, [split for split, n in counts.items() for _ in range(n)], strict=False))
    return {split: [c for c in pool if destination.get(c.patient, "train") == split] for split in ("train", *counts)}


def assign_splits[C: Case[Any]](cases: Sequence[C], val_fraction: float, test_fraction: float) -> dict[str, list[C]]:
    splits = {split: [case for case in cases if case.split == split] for split in SPLITS}
    loose = [case for case in cases if case.split is None]
    if len(loose) == len(cases):
        splits |= _carve(loose, {"val": val_fraction, "test": test_fraction})
    elif loose:
        raise UserError(f"{loose[0].name} lies outside the train, val and test folders, or its row has no split.")
    elif not splits["train"]:
        raise UserError(f"All scans lie in folders named val or test (as {cases[0].name} does), and none in train.")
    elif not splits["val"]:
        splits["train"] = _without_held_out(splits["train"], splits["test"])
        splits |= _carve(splits["train"], {"val": val_fraction})
    splits["train"] = _without_held_out(splits["train"], splits["val"] + splits["test"])
    # Thresholds are set on validation scans, so these must not be test scans either.
    splits["val"] = _without_held_out(splits["val"], splits["test"], "validation")
    for split in ("train", "val"):
        if not splits[split]:
            raise UserError(f"No '{split}' scan is left: all of their patients are in another split too.")
    return splits


def _without_held_out[C: Case[Any]](cases: list[C], held_out: list[C], use: str = "training") -> list[C]:
    patients, images = {case.patient for case in held_out}, {case.image_digest for case in held_out} - {None}
    kept, dropped = [], {}
    for case in cases:
        if case.patient in patients or case.image_digest in images:
            dropped[case.name] = "patient" if case.patient in patients else "image"
        else:
            kept.append(case)
    for name, shared in list(dropped.items())[:MOST_NAMED]:
        log.warning(f"{name} is dropped from {use}: its {shared} is in another split too.")
    if len(dropped) > MOST_NAMED:
        log.warning(f"So are {len(dropped) - MOST_NAMED} more. The shard stage's dropped.csv names them all.")
    return kept


@dataclass(frozen=True)
class Cohort[C: Case[Any]]:
    """Which of a source's cases a job can use, and in which split."""

    data: Data

    def unsuitable(self, cases: Sequence[C], training: Sequence[C]) -> dict[str, str]:
        """The cause for each of `cases` that a model of `training` could not score."""
        return {}

    def divide(self, cases: Sequence[C]) -> dict[str, list[C]]:
        return assign_splits(cases, self.data.val_share, self.data.test_share)

    def describe(self, training: Sequence[C]) -> dict[str, Any]:
        """What the model's description is to say of its training scans."""
        return {}

    def usable(self, cases: Sequence[C], failures: Mapping[str, str], training: Sequence[C] | None = None) -> list[C]:
        """Raises if any is bad, unless the job may skip those. `failures` are of further cases, left out of a store."""
        causes = {case.name: case.problem for case in cases if case.problem}
        readable = [case for case in cases if not case.problem]
        causes |= self.unsuitable(readable, training or [case for case in readable if case.split in (None, "train")])
        refuse_or_skip(causes | dict(failures), len(cases) + len(failures), self.data.skip_bad_cases)
        return [case for case in cases if case.name not in causes]


def _write_listing[C: Case[Any]](path: Path, split: str, cases: Sequence[C], scans: Store[C]) -> None:
    listed = {case.name: {"content": scans.content_digest(case.name)} for case in cases}
    for case in cases if path.stem == "test" else ():
        # Results name their input files, so they are out of date when those move; and intervals count patients.
        listed[case.name] |= {"stamp": case.stamp, "patient": case.patient}
    write_json(path, {"split": split, "cases": listed})


def _link_store[C: Case[Any]](folder: Path, scans: Store[C]) -> None:
    with replacing(folder / "store") as link:
        link.symlink_to(os.path.relpath(scans.root, folder) if scans.root.parent == folder.parent else scans.root)


def write_listings[C: Case[Any]](folder: Path, every: Sequence[C], splits: dict[str, list[C]], scans: Store[C]) -> None:
    """List and report each split's cases, and link the store. The validation scans stand for an empty test split."""
    for split, members in splits.items():
        log.info(f"shard: {split} has {len(members)} scan(s) of {len({case.patient for case in members})} patient(s)")
    if not splits["test"]:
        log.warning("There are no test scans, so the report will show the validation scans, which is optimistic.")
    used = {case.name for members in splits.values() for case in members}
    unused = ({"case": case.name, "split": case.split, "label": case.label} for case in every if case.name not in used)
    write_csv(folder / "dropped.csv", ("case", "split", "label"), unused)
    for split, members in splits.items():
        _write_listing(folder / f"{split}.json", split if members else "val", members or splits["val"], scans)
    _link_store(folder, scans)


def write_external_listing[C: Case[Any]](folder: Path, cases: Sequence[C], scans: Store[C], seen: Sequence[C]) -> None:
    """`seen` went into training or calibration. Two sites' patients may share a number, so only images count."""
    images = {case.image_digest for case in seen}
    if repeated := [case.name for case in cases if case.image_digest in images]:
        raise UserError(f"data.external holds {len(repeated)} training or validation scan(s), such as {repeated[0]}.")
    log.info(f"external: {len(cases)} scan(s) of {len({case.patient for case in cases})} patient(s)")
    _write_listing(folder / "test.json", "external", cases, scans)
    _link_store(folder, scans)


def read_listing[C: Case[Any]](listing: Path, scans: Store[C]) -> list[C]:
    """The cases that one of those lists names, which must not have changed."""
    cases = read_json(listing)["cases"]
    for name, case in cases.items():
        if name not in scans or scans.content_digest(name) != case["content"]:
            raise UserError(f"{name} in {scans.root.resolve()} has changed. Delete {listing.parent} and run again.")
    return list(map(scans.case, cases))
