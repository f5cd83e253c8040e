"""The stages that bring scans into the model's common space, and the base of a training on them."""

from pathlib import Path
from typing import TYPE_CHECKING

from dist_ad.pet.settings import Channel, FieldOfView, Intensity, PetJob, Shape, TrainingImages
from dist_ad.pipeline.job import LISTINGS, TRAIN
from dist_ad.stage import WEIGHTS, Stage, StageContext
from dist_ad.train.stage import TrainingStage

if TYPE_CHECKING:
    from dist_ad.pet.space.volumes import Volumes

ATLAS_WEIGHTS = f"atlas/{WEIGHTS}"


class LearnTemplate(Stage):
    name, needs, makes_weights = "template", (TRAIN,), True
    field_of_view: FieldOfView
    use_ct: bool
    init_from: Path | None

    def run(self, context: StageContext) -> None:
        from dist_ad.pet.space.preparing import learn_template

        learn_template(self, context)


class Resample(Stage):
    name = "resample"
    field_of_view: FieldOfView

    @property
    def needs(self) -> tuple[str, ...]:
        return *LISTINGS, *self.field_of_view.needs

    def run(self, context: StageContext) -> None:
        from dist_ad.pet.space.preparing import resample

        resample(self, context)


class LearnAtlas(Stage):
    name, needs, makes_weights = "atlas", ("resample/train",), True
    shape: Shape
    intensity: Intensity

    def run(self, context: StageContext) -> None:
        from dist_ad.pet.space.atlas import learn_atlas

        learn_atlas(context, self.shape, self.intensity)


def common_space(job: PetJob) -> list[Stage]:
    """The first of every PET detector's stages."""
    field = job.field_of_view
    template = LearnTemplate(field_of_view=field, use_ct=job.model.use_ct, init_from=job.start.init_from)
    return [template, Resample(field_of_view=field)] if field.needs else [Resample(field_of_view=field)]


class PetTraining(TrainingStage):
    """A batch holds each channel as (sample, x, y, z), on the networks' scale of 0 to 1."""

    images: TrainingImages
    channels: tuple[Channel, ...] = ("pet",)

    @property
    def needs(self) -> tuple[str, ...]:
        return self.images.needs

    def samples(self, context: StageContext, split: str) -> "Volumes":
        from dist_ad.pet.space.volumes import Volumes

        return Volumes(context, split, self.channels, self.images.intensity)
