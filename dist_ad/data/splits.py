"""Training, validation and test sets that share no patient."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from dist_ad.errors import UserError
from dist_ad.files import digest, read_json, replacing, write_csv, write_json

log = logging.getLogger(__name__)

MOST_NAMED = 20
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {split: split for split in SPLITS} | {"training": "train", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("valid", "validation"), "val")
Label = Literal["normal", "lesions", "unknown"]


@dataclass(frozen=True)
class Case:
    name: str
    patient: str
    #: The split that the user gave it, if any.
    split: str | None
    label: Label
    #: Identifies the image, under whatever name.
    image_digest: str


def _carve(pool: list[Case], shares: dict[str, float]) -> dict[str, list[Case]]:
    """Give each named split its share of the patients, and training the rest."""
    patients = sorted({case.patient for case in pool}, key=digest)
    counts = {split: max(1, round(share * len(patients))) for split, share in shares.items() if share}
    if sum(counts.values()) >= len(patients):
        raise UserError(
            f"{len(patients)} patient(s) are too few to divide among train, {', '.join(counts)}. "
            "Each folder directly inside the source, or inside a split's folder, is one patient, unless a manifest "
            "or the files' headers say otherwise."
        )
    destination = dict(zip(patients, [split for split, n in counts.items() for _ in range(n)], strict=False))
    return {split: [c for c in pool if destination.get(c.patient, "train") == split] for split in ("train", *counts)}


def assign_splits(cases: Sequence[Case], val_share: float, test_share: float) -> dict[str, list[Case]]:
    splits = {split: [case for case in cases if case.split == split] for split in SPLITS}
    loose = [case for case in cases if case.split is None]
    if len(loose) == len(cases):
        splits |= _carve(loose, {"val": val_share, "test": test_share})
    elif loose:
        raise UserError(f"{loose[0].name} lies outside the train, val and test folders, or its row has no split.")
    elif not splits["train"]:
        raise UserError(f"All scans lie in folders named val or test (as {cases[0].name} does), and none in train.")
    elif not splits["val"]:
        splits["train"] = _without_held_out(splits["train"], splits["test"])
        splits |= _carve(splits["train"], {"val": val_share})
    splits["train"] = _without_held_out(splits["train"], splits["val"] + splits["test"])
    # Thresholds are set on validation scans, so these must not be test scans either.
    splits["val"] = _without_held_out(splits["val"], splits["test"], "validation")
    for split in ("train", "val"):
        if not splits[split]:
            raise UserError(f"No '{split}' scan is left: all of their patients are in another split too.")
    return splits


def _without_held_out(cases: list[Case], held_out: list[Case], use: str = "training") -> list[Case]:
    patients, images = {case.patient for case in held_out}, {case.image_digest for case in held_out}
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


class Store(Protocol):
    root: Path

    def __contains__(self, name: str, /) -> bool: ...
    def record(self, name: str, /) -> dict[str, Any]: ...
    def content_digest(self, name: str, /) -> str: ...


def _write_listing(path: Path, split: str, cases: Sequence[Case], scans: Store) -> None:
    listed = {case.name: {"content": scans.content_digest(case.name)} for case in cases}
    if path.stem == "test":
        # Results name their input files, so they are out of date when those move; and intervals count patients.
        listed = {
            name: own | {key: scans.record(name)[key] for key in ("stamp", "patient")} for name, own in listed.items()
        }
    write_json(path, {"split": split, "cases": listed})


def _link_store(folder: Path, scans: Store) -> None:
    with replacing(folder / "store") as link:
        link.symlink_to(os.path.relpath(scans.root, folder) if scans.root.parent == folder.parent else scans.root)


def write_listings(folder: Path, every: Sequence[Case], splits: dict[str, list[Case]], scans: Store) -> None:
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


def write_external_listing(folder: Path, cases: Sequence[Case], scans: Store, seen: Sequence[Case]) -> None:
    """`seen` went into training or calibration. Two sites' patients may share a number, so only images count."""
    images = {case.image_digest for case in seen}
    if repeated := [case.name for case in cases if case.image_digest in images]:
        raise UserError(f"data.external holds {len(repeated)} training or validation scan(s), such as {repeated[0]}.")
    log.info(f"external: {len(cases)} scan(s) of {len({case.patient for case in cases})} patient(s)")
    _write_listing(folder / "test.json", "external", cases, scans)
    _link_store(folder, scans)


def read_listing(listing: Path, scans: Store) -> list[str]:
    """The cases that one of those lists names, which must not have changed."""
    cases = read_json(listing)["cases"]
    for name, case in cases.items():
        if name not in scans or scans.content_digest(name) != case["content"]:
            raise UserError(f"{name} in {scans.root.resolve()} has changed. Delete {listing.parent} and run again.")
    return list(cases)
