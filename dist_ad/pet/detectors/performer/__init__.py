"""`pet_performer`: VQ-GANs turn PET and CT into tokens, and a Performer redraws the unlikely ones."""

from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import TYPE_CHECKING

from dist_ad.errors import log
from dist_ad.pet.detectors.unet import unet_stage
from dist_ad.pet.modality import PetDetector
from dist_ad.pet.settings import MASKS, Channel, Intensity, TrainingImages
from dist_ad.pet.stages import ATLAS_WEIGHTS, LearnAtlas, PetTraining, common_space
from dist_ad.stage import WEIGHTS, Stage, StageContext
from dist_ad.train.pretrained import lpips_weights
from dist_ad.train.stage import TrainingStage
from .settings import PerformerJob, PerformerNetwork, PerformerSettings, SliceLpips, Vqgan, VqganNetwork

if TYPE_CHECKING:
    from dist_ad.train.task import Samples, Task
    from .predictor import PerformerPredictor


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
        return *self.images.needs, ATLAS_WEIGHTS

    def run(self, context: StageContext) -> None:
        from .tokens import find_suspects

        find_suspects(self, context)


class TrainPerformer(TrainingStage):
    name, watches = "performer", (f"pet_vqgan/{WEIGHTS}", "resample/val", MASKS)
    network: PerformerNetwork
    grid: tuple[int, ...]
    codes: tuple[int, ...]
    without_suspects: bool
    #: Only what TensorBoard shows depends on these.
    mark_below: float = field(compare=False)
    vqgan: VqganNetwork = field(compare=False)
    intensity: Intensity = field(compare=False)

    @property
    def needs(self) -> tuple[str, ...]:
        return "tokenise/train", "tokenise/val", *(["suspects/train"] if self.without_suspects else [])

    def samples(self, context: StageContext, split: str) -> "Samples":
        from .transformer_task import Sequences, SequencesWithMasks

        if split == "val":
            return SequencesWithMasks(self, context)
        return Sequences(*(context.inputs[need] for need in self.needs if need.endswith("/train")))

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from .transformer_task import PerformerTask

        return PerformerTask(self, context.inputs.get(self.watches[0]))


class PerformerDetector(PetDetector[PerformerJob, PerformerSettings]):
    Job, Settings = PerformerJob, PerformerSettings

    def stages(self, job: PerformerJob) -> Iterator[Stage]:
        model, copies = job.model, job.performer.augmentations
        yield from common_space(job)
        if job.suspects.enabled or job.score.atlas_weight or job.score.unet:
            yield LearnAtlas(shape=job.field_of_view.shape, intensity=job.intensity)
        if job.score.unet:
            yield unet_stage(job, job.unet)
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
            vqgan=model.pet_vqgan,
            intensity=job.intensity,
        )

    def build(self, settings: PerformerSettings) -> "PerformerPredictor":
        from .predictor import PerformerPredictor

        return PerformerPredictor(settings)
