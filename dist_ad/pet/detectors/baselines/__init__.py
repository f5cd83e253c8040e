"""`pet_baseline`: the paper's autoencoders and f-AnoGAN, and a z-score map."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import model_validator

from dist_ad.config.networks import BaselineNetwork
from dist_ad.config.training import Baseline, Training
from dist_ad.pet.modality import PetDetector
from dist_ad.pet.settings import CHANNELS, Growing, PetJob, PetModelSettings, TrainingImages
from dist_ad.pet.stages import PetTraining, common_space
from dist_ad.stage import Stage, StageContext

if TYPE_CHECKING:
    from dist_ad.train.task import Task
    from .predictor import BaselinePredictor

TRAINING = Training(epochs=1000, batch_size=3, learning_rate=1e-4, schedule="cosine", warmup_steps=50)
BaselineName = Literal["dense_ae", "spatial_ae", "vae", "ssim_ae", "f_anogan", "z_score"]


class BaselineSettings(PetModelSettings):
    fixed_by_weights = (*PetModelSettings.fixed_by_weights, *BaselineNetwork.model_fields, "method", "with_ct")
    keys_in_job: ClassVar = {"with_ct": "baseline.use_ct"}
    method: BaselineName
    baseline: BaselineNetwork
    with_ct: bool

    @property
    def use_ct(self) -> bool:
        return self.with_ct

    def before_thresholds(self) -> Self:
        return self.model_copy(update={"growing": Growing()})


class PetBaseline(Baseline):
    #: CT is a second channel, which is reconstructed too.
    use_ct: bool = False


class BaselineJob(PetJob):
    method: BaselineName = "dense_ae"  # type: ignore[assignment]
    baseline: PetBaseline = PetBaseline(training=TRAINING)
    growing: Growing = Growing(basis="none", peak="voxel")

    @property
    def model(self) -> BaselineSettings:
        return BaselineSettings.of(self, baseline=self.baseline.network, with_ct=self.baseline.use_ct)

    @model_validator(mode="after")
    def _ssim_fits(self) -> Self:
        if self.method == "ssim_ae" and min(self.field_of_view.shape) < 7:
            raise ValueError("SSIM needs 7 voxels on each side of field_of_view.shape")
        return self


class TrainBaseline(PetTraining):
    name = "baseline"
    method: str
    baseline: Baseline

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from .task import PetBaselineTask

        return PetBaselineTask(self, context, total_steps)


class LearnMoments(Stage):
    name, makes_weights = "baseline", True
    images: TrainingImages

    @property
    def needs(self) -> tuple[str, ...]:
        return self.images.needs

    def run(self, context: StageContext) -> None:
        from .predictor import learn_moments

        learn_moments(self.images, context)


class BaselineDetector(PetDetector[BaselineJob, BaselineSettings]):
    Job, Settings = BaselineJob, BaselineSettings

    def stages(self, job: BaselineJob) -> Iterator[Stage]:
        yield from common_space(job)
        if job.method == "z_score":
            yield LearnMoments(images=job.images)
        else:
            own, channels = job.baseline, CHANNELS[: 1 + job.baseline.use_ct]
            yield TrainBaseline.of(job, training=own.training, channels=channels)

    def build(self, settings: BaselineSettings) -> "BaselinePredictor":
        from .predictor import BaselinePredictor

        return BaselinePredictor(settings)
