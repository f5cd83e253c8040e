"""`oct_baseline`: the paper's baselines, each scored by its reconstruction."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from dist_ad.config.networks import BaselineNetwork
from dist_ad.config.training import Baseline, Training
from dist_ad.oct.modality import OctDetector
from dist_ad.oct.settings import OctJob, ReconstructionSettings, Score
from dist_ad.oct.stages import OctTraining, SquareViews
from dist_ad.stage import Stage, StageContext

if TYPE_CHECKING:
    from dist_ad.oct.predictor import Reconstructing
    from dist_ad.train.task import Task

TRAINING = Training(epochs=28, batch_size=16, learning_rate=1e-4, schedule="cosine", warmup_steps=50)
BaselineName = Literal["vit", "convnext", "vae", "f_anogan"]


class BaselineSettings(ReconstructionSettings):
    fixed_by_weights = (*BaselineNetwork.model_fields, "method")
    method: BaselineName
    baseline: BaselineNetwork


class BaselineJob(OctJob):
    method: BaselineName = "vae"  # type: ignore[assignment]
    #: Scans are resized to this square.
    side: int = Field(256, ge=32, le=2048, multiple_of=32)
    baseline: Baseline = Baseline(training=TRAINING)
    score: Score = Score(kind="l1")

    @property
    def model(self) -> BaselineSettings:
        return BaselineSettings.of(self, baseline=self.baseline.network)


class TrainBaseline(OctTraining):
    name = "baseline"
    method: str
    baseline: Baseline
    side: int

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from dist_ad.train.baseline_task import BaselineTask

        return BaselineTask(self.method, self.baseline, (self.side, self.side), 1, total_steps)


class BaselineDetector(OctDetector[BaselineJob, BaselineSettings]):
    Job, Settings = BaselineJob, BaselineSettings

    def stages(self, job: BaselineJob) -> Iterator[Stage]:
        yield SquareViews(side=job.side)
        yield TrainBaseline.of(job, training=job.baseline.training)

    def build(self, settings: BaselineSettings) -> "Reconstructing":
        from dist_ad.networks.baselines import build_baseline
        from dist_ad.oct.predictor import Reconstructing

        network = build_baseline(settings.method, settings.baseline, [settings.side] * 2)
        return Reconstructing(settings, "baseline", network)
