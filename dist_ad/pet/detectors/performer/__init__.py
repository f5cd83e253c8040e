"""`pet_performer`: VQ-GANs turn PET and CT into tokens, and a Performer redraws the unlikely ones."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dist_ad.pet.detectors.performer.settings import PerformerJob, PerformerSettings
from dist_ad.pet.detectors.performer.stages import (
    FindSuspects,
    LearnAtlas,
    Tokenise,
    TrainCtVqgan,
    TrainPerformer,
    TrainVqgan,
)
from dist_ad.pet.modality import PetDetector
from dist_ad.pet.stages import common_space
from dist_ad.stage import Stage

if TYPE_CHECKING:
    from dist_ad.pet.detectors.performer.predictor import PerformerPredictor


class PerformerDetector(PetDetector[PerformerJob, PerformerSettings]):
    Job, Settings = PerformerJob, PerformerSettings

    def stages(self, job: PerformerJob) -> Iterator[Stage]:
        model, images, performer = job.model, job.images, job.performer
        yield from common_space(job)
        if job.suspects.enabled or job.score.atlas_weight:
            yield LearnAtlas(shape=job.field_of_view.shape, intensity=job.intensity)
        for channel, vqgan in job.vqgans.items():
            kind, lpips = TrainCtVqgan if channel == "ct" else TrainVqgan, job.lpips if vqgan.loss.lpips else None
            yield kind(
                start=job.start, training=vqgan.training, images=images, channels=(channel,), vqgan=vqgan, lpips=lpips
            )
        networks = {channel: vqgan.network for channel, vqgan in job.vqgans.items()}
        yield Tokenise(seed=job.seed, images=images, augmentations=performer.augmentations, networks=networks)
        if job.suspects.enabled:
            above, stride = job.suspects.above, model.pet_vqgan.stride
            yield FindSuspects(
                seed=job.seed, images=images, augmentations=performer.augmentations, above=above, stride=stride
            )
        yield TrainPerformer(
            start=job.start,
            training=performer.training,
            network=performer.network,
            grid=model.token_grid,
            codes=model.codes,
            without_suspects=job.suspects.enabled,
            mark_below=job.sampling.mark_below,
        )

    def build(self, settings: PerformerSettings) -> "PerformerPredictor":
        from dist_ad.pet.detectors.performer.predictor import PerformerPredictor

        return PerformerPredictor(settings)
