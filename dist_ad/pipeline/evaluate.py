"""Compares the results of `detect` with the scans' labels and masks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dist_ad.data.case import AnyScan, Case, Label
from dist_ad.distributed import stop
from dist_ad.errors import log
from dist_ad.evaluation.intervals import case_figures, precision_interval, with_numbered_patients
from dist_ad.evaluation.metrics import PooledPrecision, dice
from dist_ad.pipeline.modality import AnyModality
from dist_ad.pipeline.results import AnyResults, InputFinder, Record
from dist_ad.progress import Progress


@dataclass(frozen=True)
class Judged[C: Case[Any], S: AnyScan]:
    """One result beside its truth. Its files are read when they are asked for."""

    results: AnyResults
    record: Record
    case: C
    scan: S
    label: Label

    @cached_property
    def map(self) -> np.ndarray:
        return self.results.map(self.record["case"])

    @cached_property
    def mask(self) -> np.ndarray:
        return self.results.mask(self.record["case"])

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
    def figures(self, cases: Sequence[dict[str, Any]], voxels: PooledPrecision) -> dict[str, Any]: ...


def evaluate(modality: AnyModality, results: AnyResults, cases: Sequence[Case[Any]]) -> dict[str, Any]:
    """Dice is the mean over scans with lesions. The AUPRC covers the scans that have a mask or are normal."""
    records, inputs, judge, voxels = results.all(), InputFinder(cases), results.judge(), PooledPrecision()
    labelled, clear = [], []
    with Progress("evaluate", len(records)) as progress:
        for record in stop.between(records):
            case, scan = inputs.find(record)
            judged, overlap = Judged(results, record, case, scan, case.label_of(scan)), None
            if judged.truth is not None and judged.truth.any():
                voxels.add(judged.map, judged.truth, case.patient)
                overlap = dice(judged.mask, judged.truth)
            elif judged.truth is not None:
                clear.append((record["case"], case.patient))
            entry = {key: record[key] for key in ("case", "image", "score", "flagged")}
            entry |= {"patient": case.patient, "abnormal": judged.label == "lesions", "dice": overlap}
            entry |= judge.add(judged)
            if judged.label != "unknown":
                labelled.append(entry)
            progress.advance()
    if missing := max(0, len(cases) - len(records)):
        log.warning(f"{missing} of the {len(cases)} scans have no result, and are not in the figures.")
    dice_by_case = {entry["case"]: entry["dice"] for entry in labelled if entry["dice"] is not None}
    # Without a lesion there are no figures over voxels, and no need to read these maps.
    for name, patient in stop.between(clear if dice_by_case else []):
        voxels.add(values := results.map(name), np.zeros(values.shape, bool), patient)
    abnormal = sum(entry["abnormal"] for entry in labelled)
    return {
        "modality": modality.name,
        "scans": len(records),
        "scans_without_result": missing,
        **dict(zip(judge.count_keys, (abnormal, len(labelled) - abnormal), strict=True)),
        **{key: value for key, value in results.recipe.items() if key.endswith("threshold")},
        **case_figures(labelled),
        judge.auprc_key: voxels.value(),
        f"{judge.auprc_key}_interval": precision_interval(voxels),
        **judge.figures(labelled, voxels),
        "dice_by_case": dice_by_case,
        "recall_and_precision": voxels.curve(),
        "cases": with_numbered_patients(labelled),
    }
