"""Which of a source's studies a job can use, and in which split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from dist_ad.config.pet import PetJobSettings
from dist_ad.data.splits import Case, assign_splits
from dist_ad.errors import UserError, refuse_or_skip
from dist_ad.imaging.tracers import tracer_name
from dist_ad.pet.scan import Scan, Study
from dist_ad.pet.store import find_cases


def model_tracer(chosen: str | None, stated: Iterable[str | None]) -> str:
    return tracer_name(chosen) if chosen else (Counter(filter(None, stated)).most_common(1) or [("FDG", 0)])[0][0]


def other_tracer(stated: str | None, expected: str | None, key: str) -> str | None:
    if stated and expected and stated != tracer_name(expected):
        return f"Its tracer is {stated}, and the model's is {expected}. If one is wrong, set {key}=, or use a manifest."
    return None


def check_tracer(scan: Scan, expected: str | None) -> Scan:
    if cause := other_tracer(scan.notes.get("tracer"), expected, "tracer"):
        raise UserError(cause)
    return scan


def usable(job: PetJobSettings, studies: Sequence[Study], failures: dict[str, str]) -> list[Study]:
    """Raises if any is bad, unless the job may skip those."""
    causes, key = {}, "baseline" if job.job == "pet_baseline" else "performer.network"
    for study in studies:
        lacks_ct = job.use_ct and not study.has_ct
        cause = failures.get(study.name) or study.problem
        if cause or lacks_ct:
            causes[study.name] = cause or f"It has no CT. Add it, or set {key}.use_ct=false."
    refuse_or_skip(causes, len(studies), job.data.skip_bad_cases)
    return [study for study in studies if study.name not in causes]


def check_source(job: PetJobSettings) -> None:
    """All that can be told from names and headers, before a job is queued."""
    studies = usable(job, find_cases(Path(job.data.source)), {})
    cases = [Case(study.name, study.patient, study.split, "unknown", study.stamp) for study in studies]
    assign_splits(cases, job.data.val_share, job.data.test_share)
