"""The Detector interface. A detector is its settings, the stages that make its weights, and a prediction for a scan."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, model_validator

from dist_ad.config.data import Data
from dist_ad.config.execution import Execution
from dist_ad.config.section import AbsolutePath, Section
from dist_ad.config.training import Start
from dist_ad.data.case import AnyScan
from dist_ad.data.splits import Cohort
from dist_ad.pipeline.modality import Modality
from dist_ad.stage import WEIGHTS, Contents, Stage

if TYPE_CHECKING:
    from dist_ad.pipeline.predictor import Predictor


class ModelSettings(Section):
    """All that a trained model needs to score a scan. They are saved in the model folder."""

    #: The endings of the keys that fix the weights' shapes or their inputs' meaning, and that `init_from` must match.
    fixed_by_weights: ClassVar[tuple[str, ...]] = ()
    #: The job's key for any of those that it names otherwise.
    keys_in_job: ClassVar[dict[str, str]] = {}

    def before_thresholds(self) -> Self:
        """With defaults for whatever changes no prediction, so that models which differ only there share that work."""
        return self


class JobSettings(Execution):
    job: str
    data: Data
    size: Literal["demo", "small", "paper"] = "paper"
    method: Literal["default", "paper"] = "default"
    seed: NonNegativeInt = 0
    init_from: AbsolutePath | None = None
    calibration: Section

    @property
    @abstractmethod
    def model(self) -> ModelSettings: ...

    @property
    @abstractmethod
    def cohort(self) -> Cohort[Any]: ...

    @property
    def start(self) -> Start:
        return Start(seed=self.seed, init_from=self.init_from and Path(self.init_from, WEIGHTS))

    @model_validator(mode="after")
    def _engine_suits(self) -> Self:
        if (str(self.method), self.engine) == ("f_anogan", "zero3"):
            raise ValueError("f_anogan differentiates twice, which engine=zero3 cannot. Use zero2")
        return self


class Detector[J: JobSettings, M: ModelSettings, S: AnyScan](ABC):
    """Its types are those of its job's settings, of its model's settings, and of a scan."""

    modality: Modality[Any, S, Any, Any]
    Job: type[J]
    Settings: type[M]
    #: Raise it when a change to the code changes the predictions. The next launch then scores its scans again.
    version = 1

    def __init__(self, name: str, package: str) -> None:
        self.name, self.package = name, package

    @abstractmethod
    def stages(self, job: J) -> Iterable[Stage]:
        """Its own, in an order that can be run. Sharding comes before them, and scoring after."""

    @abstractmethod
    def build(self, settings: M) -> "Predictor[S, Any, Any, Any]":
        """With untrained weights."""

    def as_key(self, _: Contents) -> list[object]:
        return [self.name, self.version]


AnyDetector = Detector[Any, Any, Any]
