"""The Modality interface. A modality finds and stores cases, writes maps, and says how they are judged and shown."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ad.config.section import Section
from dist_ad.data.case import AnyScan, Case, Label
from dist_ad.data.store import Store
from dist_ad.errors import UserError
from dist_ad.evaluation.competence import Check, Readings, reason
from dist_ad.sources.manifest import Columns
from dist_ad.sources.survey import Finding, Survey
from dist_ad.stage import Contents

if TYPE_CHECKING:
    import numpy as np

    from dist_ad.pipeline.results import Results

#: As JSON: the model's description under "model", and the thresholds and other options that it is used with.
Recipe = Mapping[str, Any]
#: A case has a verdict, or a score that the model cannot vouch for, or no score.
STATUSES = OK, UNRELIABLE, FAILED = "ok", "unreliable", "failed"


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a detector makes of a scan, before any threshold. The map is on the scan's own grid."""

    score: float
    map: "np.ndarray"
    readings: Readings = field(default_factory=dict, kw_only=True)

    def measures(self) -> dict[str, float]:
        """What TensorBoard shows for each validation scan."""
        return {"validation/score_by_case": self.score}


@dataclass(frozen=True, eq=False)
class Result:
    """What a prediction comes to at a model's thresholds."""

    score: float
    #: None for a scan that the model cannot judge.
    flagged: bool | None
    map: "np.ndarray"
    mask: "np.ndarray"
    #: The tests that it failed, if any.
    reason: str = field(default="", kw_only=True)

    @property
    def status(self) -> str:
        return UNRELIABLE if self.reason else OK


class Modality[C: Case[Any], S: AnyScan, P: Prediction, R: Result](ABC):
    """Its types are those of a case, a scan, a prediction and a result. Importing one loads no heavy library."""

    name: str
    title: str
    #: The detector that `dist-ad demo` trains, and its run folder.
    demo: tuple[str, str]
    columns: Columns
    #: What its stores say that they hold, and the start of the name of one that a run makes.
    store_content: str
    store_prefix: str
    prediction_type: type[P]
    calibration_type: type[Section]
    #: Whether calibration goes on without the scans that a detector refuses, whatever `data.skip_bad_cases` says.
    calibrates_on_the_rest = False
    #: The figures by which runs are compared. The first is the main one.
    compared: tuple[str, ...]
    #: The tests that a scan's readings must pass for it to get a verdict.
    checks: Sequence[Check] = ()

    @abstractmethod
    def survey(self, source: Path) -> Survey:
        """What a folder or a manifest holds."""

    @abstractmethod
    def cases(self, findings: Sequence[Finding]) -> list[C]: ...

    def files_of(self, path: Path) -> list[Path]:
        """A source's file, and any others that it refers to."""
        return [path]

    @abstractmethod
    def store(self, root: Path, create: bool = False) -> Store[C]: ...

    @abstractmethod
    def write_phantoms(self, root: Path, settings: Any, external: bool) -> None: ...

    @abstractmethod
    def calibrate(self, examples: Iterable[tuple[Label, S, P]], rules: Any, settings: Any) -> dict[str, Any]:
        """The thresholds of a model with these `settings`, and under "calibration" how they were found."""

    @abstractmethod
    def result(self, scan: S, prediction: P, recipe: Recipe) -> R: ...

    @abstractmethod
    def results(self, root: Path) -> "Results[C, S, R]": ...

    def verdict(self, scan: S, prediction: P, recipe: Recipe) -> R:
        """The result, without its flag if the scan fails a check."""
        result, why = self.result(scan, prediction, recipe), self.doubts(prediction.readings, recipe)
        return replace(result, flagged=None, reason=why) if why else result

    def doubts(self, readings: Readings, recipe: Recipe) -> str:
        return reason(self.checks, readings, recipe["model"]["competence"])

    def convert(self, source: Path, out: Path, workers: int | None) -> int:
        """Write each case as NIfTI files, and return their number."""
        raise UserError(f"{self.title} scans cannot be converted to NIfTI.")

    def export(self, results: Path, source: Path, folder: Path) -> int:
        """Write each mask as a DICOM SEG, and return their number."""
        raise UserError(f"{results} holds {self.title} results, for which no DICOM SEG can be written.")

    def as_key(self, _: Contents) -> str:
        return self.name


AnyModality = Modality[Any, Any, Any, Any]
