"""Compares the results of `detect` with the scans' labels and masks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dist_ad.data.case import AnyScan, Case, Label
from dist_ad.data.inputs import InputFinder
from dist_ad.distributed import stop
from dist_ad.errors import UserError, log
from dist_ad.evaluation.intervals import case_figures, precision_interval, with_numbered_patients
from dist_ad.evaluation.metrics import PooledPrecision, as_counted, auroc, dice, mean
from dist_ad.files import array_digest
from dist_ad.pipeline.modality import FAILED, OK, UNRELIABLE, AnyModality
from dist_ad.pipeline.results import AnyResults, Record
from dist_ad.progress import Progress


@dataclass(frozen=True)
class Judged[C: Case[Any], S: AnyScan]:
    """One result beside its truth. Its files are read when they are asked for. Without a verdict, it marks nothing."""

    results: AnyResults
    record: Record
    case: C
    scan: S
    label: Label

    @property
    def is_ok(self) -> bool:
        return self.record["status"] == OK

    @cached_property
    def map(self) -> np.ndarray:
        return self.results.map(self.record["case"]) if self.is_ok else np.zeros(self.scan.image.shape, np.float32)

    @cached_property
    def mask(self) -> np.ndarray:
        return self.results.mask(self.record["case"]) if self.is_ok else np.zeros(self.scan.image.shape, bool)

    @cached_property
    def truth(self) -> np.ndarray | None:
        """None where neither a mask nor a label says."""
        is_plainly_normal = self.scan.mask is None and self.label == "normal"
        return np.zeros(self.scan.image.shape, bool) if is_plainly_normal else self.scan.mask


class Judge[C: Case[Any], S: AnyScan](ABC):
    """A modality's own figures."""

    #: What each figure is called when shown to a person.
    titles: Mapping[str, str]
    #: The keys in metrics.json of the AUPRC, and of the numbers of scans with and without lesions.
    auprc_key: str
    count_keys: tuple[str, str]

    @abstractmethod
    def add(self, judged: Judged[C, S]) -> dict[str, Any]:
        """Take note of a result, and return what its entry under "cases" is to say beyond what all do."""

    @abstractmethod
    def figures(self, cases: Sequence[dict[str, Any]], voxels: PooledPrecision) -> dict[str, Any]:
        """`cases` may hold some that could not be read, and so were not added."""


def _copies(records: Sequence[Record]) -> list[list[Record]]:
    """The records, grouped where they are of one image. With other anatomy beside it, it scores otherwise."""
    by_image: dict[object, list[list[Record]]] = {}
    for number, record in enumerate(records):
        groups = by_image.setdefault((record.get("image", number), record["status"]), [])
        same = next((own for own in groups if math.isclose(own[0]["score"], record["score"], rel_tol=0.01)), None)
        same.append(record) if same else groups.append([record])
    return [group for groups in by_image.values() for group in groups]


def _beside_truth(results: AnyResults, record: Record, inputs: InputFinder[Any]) -> Judged[Any, Any] | None:
    """None for a failed case that is not among the inputs, and without a scan for one that cannot be read."""
    if record["status"] != FAILED:
        case, scan = inputs.find(record)
        return Judged(results, record, case, scan, case.label_of(scan))
    for case in inputs.likely(record):
        with suppress(UserError):
            return Judged(results, record, case, scan := case.read(), case.label_of(scan))
        return Judged(results, record, case, None, case.label)
    return None


def _once_each(copies: Sequence[Judged[Any, Any]]) -> Iterator[Judged[Any, Any]]:
    """The copy of which most is known, unless their labels disagree."""
    names = " and ".join(judged.record["case"] for judged in copies)
    if len({judged.label for judged in copies} - {"unknown"}) > 1:
        log.warning(f"{names} are one image under two labels, and are left out of the figures.")
    elif copies:
        if copies[1:]:
            log.warning(f"{names} are one image, which counts once.")
        yield max(copies, key=lambda judged: (judged.label != "unknown", judged.scan and judged.scan.mask is not None))


def _entry(record: Record, patient: str, label: Label, image: str) -> dict[str, Any]:
    entry = {"case": record["case"], "image": image, "score": record["score"], "flagged": record["flagged"]}
    entry |= {} if record["status"] == OK else {"status": record["status"]}
    return entry | {"patient": patient, "abnormal": label == "lesions", "dice": None}


def evaluate(
    modality: AnyModality, results: AnyResults, cases: Sequence[Case[Any]], skipped: Mapping[str, Record] | None = None
) -> dict[str, Any]:
    """Dice is the mean over scans with lesions. The AUPRC covers the scans that have a mask or are normal.

    A case without a verdict counts as a wrong answer. `skipped` has the label and patient of those that a job left out.
    """
    records, inputs, judge, voxels = results.all(), InputFinder(cases), results.judge(), PooledPrecision()
    groups, labelled, clear, seen, distinct = _copies(records), [], [], set(), 0
    with Progress("evaluate", len(groups)) as progress:
        for group in stop.between(groups):
            copies = [judged for record in group if (judged := _beside_truth(results, record, inputs))]
            seen |= {judged.case.name for judged in copies}
            if (known := (skipped or {}).get(group[0]["case"])) and known["label"] != "unknown":
                labelled.append(_entry(group[0], known["patient"], known["label"], group[0]["case"]))
            distinct += not copies
            for judged in _once_each(copies):
                record, patient, distinct = judged.record, judged.case.patient, distinct + 1
                image = record.get("image") or (array_digest(judged.scan.image) if judged.scan else record["case"])
                entry, truth = _entry(record, patient, judged.label, image), judged.scan and judged.truth
                if truth is not None and truth.any():
                    voxels.add(judged.map, truth, patient)
                    entry["dice"] = dice(judged.mask, truth)
                elif truth is not None:
                    clear.append((record["case"], patient, truth.shape, judged.is_ok))
                if judged.label != "unknown":
                    labelled.append(entry | (judge.add(judged) if judged.scan else {}))
            progress.advance()
    if missing := len(cases) - len(seen):
        log.warning(f"{missing} of the {len(cases)} scans have no result, and are not in the figures.")
    labelled.sort(key=lambda entry: entry["case"])
    dice_by_case = {entry["case"]: entry["dice"] for entry in labelled if entry["dice"] is not None}
    # Without a lesion there are no figures over voxels, and no need to read these maps.
    for name, patient, shape, is_ok in stop.between(clear if dice_by_case else []):
        voxels.add(results.map(name) if is_ok else np.zeros(shape, np.float32), np.zeros(shape, bool), patient)
    abnormal, counted = sum(entry["abnormal"] for entry in labelled), as_counted(labelled)
    ok = [entry for entry in labelled if "status" not in entry] if counted != labelled else []
    return {
        "modality": modality.name,
        "scans": distinct,
        "scans_without_result": missing,
        "repeated_scans": len(records) - distinct,
        **{f"{status}_scans": sum(own["status"] == status for own in records) for status in (UNRELIABLE, FAILED)},
        "edited_masks": sum("edited" in record for record in records),
        **dict(zip(judge.count_keys, (abnormal, len(labelled) - abnormal), strict=True)),
        **{key: value for key, value in results.recipe.items() if key.endswith("threshold")},
        **case_figures(counted),
        "auroc_of_ok_scans": auroc([entry["score"] for entry in ok], [entry["abnormal"] for entry in ok]),
        "dice_of_ok_scans": mean([entry["dice"] for entry in ok if entry["dice"] is not None]),
        judge.auprc_key: voxels.value(),
        f"{judge.auprc_key}_interval": precision_interval(voxels),
        **judge.figures(counted, voxels),
        "dice_by_case": dice_by_case,
        "recall_and_precision": voxels.curve(),
        "cases": with_numbered_patients(labelled),
    }
