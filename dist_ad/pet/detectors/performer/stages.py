"""The stages of `pet_performer`: the atlas, both VQ-GANs, tokens and suspects, and the Performer."""

import logging
from collections.abc import Mapping
from dataclasses import field
from typing import TYPE_CHECKING

from dist_ad.pet.detectors.performer.settings import PerformerNetwork, SliceLpips, Vqgan, VqganNetwork
from dist_ad.pet.settings import Channel, Intensity, Shape, TrainingImages
from dist_ad.pet.stages import PetTraining
from dist_ad.stage import WEIGHTS, Stage, StageContext
from dist_ad.train.pretrained import lpips_weights
from dist_ad.train.stage import TrainingStage

if TYPE_CHECKING:
    from dist_ad.train.task import Samples, Task

log = logging.getLogger(__name__)


class LearnAtlas(Stage):
    name, needs, makes_weights = "atlas", ("resample/train",), True
    shape: Shape
    intensity: Intensity

    def run(self, context: StageContext) -> None:
        from dist_ad.pet.detectors.performer.atlas import learn_atlas

        learn_atlas(context, self.shape, self.intensity)


class TrainVqgan(PetTraining):
    name = "pet_vqgan"
    vqgan: Vqgan
    lpips: SliceLpips | None

    def check(self) -> None:
        if self.lpips:
            lpips_weights(self.lpips)

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from dist_ad.pet.detectors.performer.vqgan_task import VqganTask
        from dist_ad.pet.space.volumes import with_spacing

        if not self.lpips:
            log.info(f"{self.name}: LPIPS is switched off, so no pretrained weights are needed")
        return VqganTask(self.vqgan, self.channels[0], with_spacing(self.images, context), self.lpips)


class TrainCtVqgan(TrainVqgan):
    name = "ct_vqgan"


class OverCopies(Stage):
    """Goes over each training scan as it is, and under so many augmentations."""

    parallel = True
    seed: int
    images: TrainingImages
    augmentations: int


class Tokenise(OverCopies):
    name = "tokenise"
    networks: Mapping[Channel, VqganNetwork]

    @property
    def needs(self) -> tuple[str, ...]:
        return *self.images.needs, *(f"{channel}_vqgan/{WEIGHTS}" for channel in self.networks)

    def run(self, context: StageContext) -> None:
        from dist_ad.pet.detectors.performer.tokens import tokenise

        tokenise(self, context)


class FindSuspects(OverCopies):
    name = "suspects"
    above: float
    stride: int

    @property
    def needs(self) -> tuple[str, ...]:
        return *self.images.needs, f"atlas/{WEIGHTS}"

    def run(self, context: StageContext) -> None:
        from dist_ad.pet.detectors.performer.tokens import find_suspects

        find_suspects(self, context)


class TrainPerformer(TrainingStage):
    name = "performer"
    network: PerformerNetwork
    grid: tuple[int, ...]
    codes: tuple[int, ...]
    without_suspects: bool
    #: Only TensorBoard's fraction of marked tokens depends on it.
    mark_below: float = field(compare=False)

    @property
    def needs(self) -> tuple[str, ...]:
        return "tokenise/train", "tokenise/val", *(["suspects/train"] if self.without_suspects else [])

    def samples(self, context: StageContext, split: str) -> "Samples":
        from dist_ad.pet.detectors.performer.transformer_task import Sequences

        return Sequences(*(path for need, path in context.inputs.items() if need.endswith(f"/{split}")))

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from dist_ad.pet.detectors.performer.transformer_task import PerformerTask

        return PerformerTask(self)
