"""Training, validation and test sets that share no patient."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dist_ad.errors import UserError
from dist_ad.files import digest

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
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
            "For NIfTI, each folder directly inside the source, or inside a split's folder, is one patient."
        )
    destination = dict(zip(patients, [split for split, n in counts.items() for _ in range(n)], strict=False))
    return {split: [c for c in pool if destination.get(c.patient, "train") == split] for split in ("train", *counts)}


def assign_splits(cases: Sequence[Case], val_share: float, test_share: float) -> dict[str, list[Case]]:
    splits = {split: [case for case in cases if case.split == split] for split in SPLITS}
    loose = [case for case in cases if case.split is None]
    if len(loose) == len(cases):
        splits |= _carve(loose, {"val": val_share, "test": test_share})
    elif loose:
        raise UserError(f"{loose[0].name} lies outside the train, val and test folders. Move it into one.")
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
    kept = []
    for case in cases:
        if case.patient in patients or case.image_digest in images:
            shared = "patient" if case.patient in patients else "image"
            log.warning(f"{case.name} is dropped from {use}: its {shared} is in another split too.")
        else:
            kept.append(case)
    return kept
