"""`pet_performer`: VQ-GANs turn PET and CT into tokens, and a Performer redraws the unlikely ones."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import TYPE_CHECKING

from dist_ad.errors import log
from dist_ad.pet.modality import PetDetector
from dist_ad.pet.settings import Channel, Intensity, Shape, TrainingImages
from dist_ad.pet.stages import PetTraining, common_space
from dist_ad.stage import WEIGHTS, Stage, StageContext
from dist_ad.train.pretrained import lpips_weights
from dist_ad.train.stage import TrainingStage
from .settings import PerformerJob, PerformerNetwork, PerformerSettings, SliceLpips, Vqgan, VqganNetwork

if TYPE_CHECKING:
    from dist_ad.train.task import Samples, Task
    from .predictor import PerformerPredictor


class LearnAtlas(Stage):
    name, needs, makes_weights = "atlas", ("resample/train",), True
    shape: Shape
    intensity: Intensity

    def run(self, context: StageContext) -> None:
        from .atlas import learn_atlas

        learn_atlas(context, self.shape, self.intensity)


class TrainVqgan(PetTraining):
    name = "pet_vqgan"
    vqgan: Vqgan
    lpips: SliceLpips | None

    def check(self) -> None:
        if self.lpips:
            lpips_weights(self.lpips)

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from dist_ad.pet.space.volumes import with_spacing
        from .vqgan_task import VqganTask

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
        from .tokens import tokenise

        tokenise(self, context)


class FindSuspects(OverCopies):
    name = "suspects"
    above: float
    stride: int

    @property
    def needs(self) -> tuple[str, ...]:
        return *self.images.needs, f"atlas/{WEIGHTS}"

    def run(self, context: StageContext) -> None:
        from .tokens import find_suspects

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
        from .transformer_task import Sequences

        return Sequences(*(path for need, path in context.inputs.items() if need.endswith(f"/{split}")))

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from .transformer_task import PerformerTask

        return PerformerTask(self)


class PerformerDetector(PetDetector[PerformerJob, PerformerSettings]):
    Job, Settings = PerformerJob, PerformerSettings

    def stages(self, job: PerformerJob) -> Iterator[Stage]:
        model, copies = job.model, job.performer.augmentations
        yield from common_space(job)
        if job.suspects.enabled or job.score.atlas_weight:
            yield LearnAtlas(shape=job.field_of_view.shape, intensity=job.intensity)
        for channel, vqgan in job.vqgans.items():
            kind, lpips = TrainCtVqgan if channel == "ct" else TrainVqgan, job.lpips if vqgan.loss.lpips else None
            yield kind.of(job, training=vqgan.training, channels=(channel,), vqgan=vqgan, lpips=lpips)
        networks = {channel: vqgan.network for channel, vqgan in job.vqgans.items()}
        yield Tokenise.of(job, augmentations=copies, networks=networks)
        if job.suspects.enabled:
            yield FindSuspects.of(job, augmentations=copies, above=job.suspects.above, stride=model.pet_vqgan.stride)
        yield TrainPerformer(
            start=job.start,
            training=job.performer.training,
            network=job.performer.network,
            grid=model.token_grid,
            codes=model.codes,
            without_suspects=job.suspects.enabled,
            mark_below=job.sampling.mark_below,
        )

    def build(self, settings: PerformerSettings) -> "PerformerPredictor":
        from .predictor import PerformerPredictor

        return PerformerPredictor(settings)
