"""Training, validation and test sets that share no patient."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from dist_ad.config.data import Data
from dist_ad.data.case import Case
from dist_ad.errors import UserError, log, refuse_or_skip
from dist_ad.files import digest

MOST_NAMED = 20
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {split: split for split in SPLITS} | {"training": "train", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("valid", "validation"), "val")
NOT_NORMAL = "It is not known to be normal, and training takes only scans that are."

#: By the case's name.
Reasons = dict[str, str]


def _drawn(cases: Iterable[Case[Any]]) -> list[str]:
    """The patients, in the order of the draw. That follows from their cases' names, as their keys differ by secret."""
    first_cases = {case.patient: case.name for case in sorted(cases, key=lambda case: case.name, reverse=True)}
    return sorted(first_cases, key=lambda patient: digest(first_cases[patient]))


def _carve[C: Case[Any]](pool: list[C], fractions: dict[str, float], pinned: Mapping[str, str]) -> dict[str, list[C]]:
    """Give each named split its fraction of the patients, and training the rest."""
    patients = _drawn(pool)
    counts = {split: max(1, round(part * len(patients))) for split, part in fractions.items() if part}
    if sum(counts.values()) >= len(patients):
        raise UserError(
            f"{len(patients)} patient(s) are too few to divide among train, {', '.join(counts)}. "
            "Each folder directly inside the source, or inside a split's folder, is one patient, unless a manifest "
            "or the files' headers say otherwise."
        )
    destination: dict[str, str] = {}
    for split in ("train", *counts):
        destination |= {case.patient: split for case in pool if pinned.get(case.name) == split}
    places = [split for split, n in counts.items() for _ in range(n - list(destination.values()).count(split))]
    destination |= zip([patient for patient in patients if patient not in destination], places, strict=False)
    return {split: [c for c in pool if destination.get(c.patient, "train") == split] for split in ("train", *counts)}


def assign_splits[C: Case[Any]](
    cases: Sequence[C],
    val_fraction: float,
    test_fraction: float,
    dropped: Reasons | None = None,
    pinned: Mapping[str, str] | None = None,
) -> dict[str, list[C]]:
    """`dropped` gathers why a case is in no split. The patients of `pinned` cases are not drawn again."""
    splits = {split: [case for case in cases if case.split == split] for split in SPLITS}
    loose, without = [case for case in cases if case.split is None], partial(_without_held_out, dropped)
    if len(loose) == len(cases):
        splits |= _carve(loose, {"val": val_fraction, "test": test_fraction}, pinned or {})
    elif loose:
        raise UserError(f"{loose[0].name} lies outside the train, val and test folders, or its row has no split.")
    elif not splits["train"]:
        raise UserError(f"All scans lie in folders named val or test (as {cases[0].name} does), and none in train.")
    elif not splits["val"]:
        splits |= _carve(without(splits["train"], splits["test"]), {"val": val_fraction}, pinned or {})
    splits["train"] = without(splits["train"], splits["val"] + splits["test"])
    # Thresholds are set on validation scans, so these must not be test scans either.
    splits["val"] = without(splits["val"], splits["test"], "validation")
    for split in ("train", "val"):
        if not splits[split]:
            raise UserError(f"No '{split}' scan is left: all of their patients are in another split too.")
    return splits


def _without_held_out[C: Case[Any]](
    reasons: Reasons | None, cases: list[C], held_out: list[C], use: str = "training"
) -> list[C]:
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
    if reasons is not None:
        reasons |= {name: f"Its {shared} is in another split too." for name, shared in dropped.items()}
    return kept


@dataclass(frozen=True)
class Cohort[C: Case[Any]]:
    """Which of a source's cases a job can use, and in which split."""

    data: Data
    #: The split that an earlier draw gave a case, by its name.
    pinned: Mapping[str, str] = field(default_factory=dict, compare=False, kw_only=True)
    #: Whether it matters to training which scans are of one patient.
    training_sees_patients: ClassVar[bool] = False

    def unsuitable(self, cases: Sequence[C], training: Sequence[C]) -> dict[str, str]:
        """The cause for each of `cases` that a model of `training` could not score."""
        return {}

    def divide(self, cases: Sequence[C], dropped: Reasons | None = None) -> dict[str, list[C]]:
        """A case that it leaves out of training with no reason in `dropped` is NOT_NORMAL."""
        return assign_splits(cases, self.data.val_share, self.data.test_share, dropped, self.pinned)

    def belonging_to(self, split: str, skipped: Sequence[C], usable: Sequence[C], members: Sequence[C]) -> list[C]:
        """The `skipped` cases that would have been among the `members` of that split."""
        if any(case.split == split for case in members):
            return [case for case in skipped if case.split == split]
        pool = [case for case in (*usable, *skipped) if case.split in (None, "train")]
        patients = {case.patient for case in members}
        drawn, is_member = {case.patient for case in usable}, split == "val"
        # A patient with no usable scan goes with the one who was drawn before.
        for patient in _drawn(pool):
            if is_member := patient in patients if patient in drawn else is_member:
                patients.add(patient)
        return [case for case in skipped if case.patient in patients and case.split in (None, "train")]

    def describe(self, training: Sequence[C]) -> dict[str, Any]:
        """What the model's description is to say of its training scans."""
        return {}

    def sort_out(self, cases: Sequence[C], training: Sequence[C] | None = None) -> tuple[list[C], list[C]]:
        """The usable cases, and the others with their problems. Raises if there are any, unless the job may skip."""
        causes = {case.name: case.problem for case in cases if case.problem}
        readable = [case for case in cases if not case.problem]
        causes |= self.unsuitable(readable, training or [case for case in readable if case.split in (None, "train")])
        refuse_or_skip(causes, len(cases), self.data.skip_bad_cases)
        skipped = [replace(case, problem=causes[case.name]) for case in cases if case.name in causes]
        return [case for case in cases if case.name not in causes], skipped
