"""`pet_unet`: a small 3D network learns to tell made-up lesions from the training scans' own uptake."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dist_ad.pet.modality import PetDetector
from dist_ad.pet.settings import MASKS, PetJob, Shape, TrainingImages
from dist_ad.pet.stages import ATLAS_WEIGHTS, LearnAtlas, common_space
from dist_ad.stage import Stage, StageContext
from dist_ad.train.stage import TrainingStage
from .settings import UnetJob, UnetNetwork, UnetSettings, UnetTraining

if TYPE_CHECKING:
    from dist_ad.train.task import Samples, Task
    from .predictor import UnetPredictor


class TrainUnet(TrainingStage):
    name, watches = "unet", (MASKS,)
    images: TrainingImages
    network: UnetNetwork
    crop: Shape
    #: None takes the true masks in place of made-up lesions.
    lesions: int | None
    use_ct: bool

    @property
    def needs(self) -> tuple[str, ...]:
        return *self.images.needs, ATLAS_WEIGHTS, *([] if self.lesions else [MASKS])

    def samples(self, context: StageContext, split: str) -> "Samples":
        from .samples import Crops, WholeScans

        return (Crops if split == "train" else WholeScans)(self, context, split)

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from dist_ad.pet.space.volumes import with_spacing
        from .task import UnetTask

        return UnetTask(self, with_spacing(self.images, context).field_of_view.known_spacing_mm, total_steps)


def unet_stage(job: PetJob, own: UnetTraining) -> TrainUnet:
    lesions = None if str(job.method) == "supervised" else own.lesions
    settings = {"training": own.training, "network": own.network, "crop": own.crop}
    return TrainUnet.of(job, lesions=lesions, use_ct=job.model.use_ct, **settings)


class UnetDetector(PetDetector[UnetJob, UnetSettings]):
    Job, Settings = UnetJob, UnetSettings

    def stages(self, job: UnetJob) -> Iterator[Stage]:
        yield from common_space(job)
        yield LearnAtlas(shape=job.field_of_view.shape, intensity=job.intensity)
        yield unet_stage(job, job.unet)

    def build(self, settings: UnetSettings) -> "UnetPredictor":
        from .predictor import UnetPredictor

        return UnetPredictor(settings)
