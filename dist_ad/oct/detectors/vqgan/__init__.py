"""`oct_vqgan`: the anatomy-aware VQ-GAN, trained on triplets."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dist_ad.errors import log
from dist_ad.files import write_json
from dist_ad.oct.modality import OCT, OctDetector
from dist_ad.oct.stages import OctTraining, SquareViews
from dist_ad.pipeline.job import MODEL
from dist_ad.pipeline.shard import listed
from dist_ad.stage import Stage, StageContext
from dist_ad.train.pretrained import lpips_weights
from .settings import Vqgan, VqganJob, VqganSettings, WindowLpips

if TYPE_CHECKING:
    from dist_ad.oct.predictor import Reconstructing
    from dist_ad.train.task import Samples, Task


class TrainVqgan(OctTraining):
    name = "vqgan"
    vqgan: Vqgan
    lpips: WindowLpips | None

    def check(self) -> None:
        if self.lpips:
            lpips_weights(self.lpips)

    def samples(self, context: StageContext, split: str) -> "Samples":
        from .task import Pairs

        pairs = Pairs(context.inputs[f"resample/{split}"], positive := self.vqgan.triplets.positive)
        if split == "train" and self.vqgan.loss.triplet and (fraction := pairs.fraction_without_positive()):
            log.warning(
                f"vqgan: {fraction:.0%} of the training scans have no other scan that suits vqgan.triplets.positive="
                f"{positive}, so each is its own positive."
            )
        return pairs

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from .task import VqganTask

        return VqganTask(self.vqgan, self.lpips, total_steps)


class Embed(Stage):
    name, publishes, uses_device = "embed", ("embedding.json",), True
    listing: str

    @property
    def needs(self) -> tuple[str, ...]:
        return self.listing, MODEL

    def run(self, context: StageContext) -> None:
        from .embedding import embedding

        cases = listed(OCT, context.inputs[self.listing])
        write_json(context.out / "embedding.json", embedding(context.inputs[MODEL], cases, context.execution.runtime))


class VqganDetector(OctDetector[VqganJob, VqganSettings]):
    Job, Settings = VqganJob, VqganSettings

    def stages(self, job: VqganJob) -> Iterator[Stage]:
        yield SquareViews(side=(vqgan := job.vqgan).side)
        yield TrainVqgan.of(job, training=vqgan.training, lpips=job.lpips if vqgan.loss.lpips else None)
        if job.embed:
            yield Embed(listing=job.data.test_listing)

    def build(self, settings: VqganSettings) -> "Reconstructing":
        from dist_ad.oct.predictor import Reconstructing
        from .network import Vqgan2d

        return Reconstructing(settings, "vqgan", Vqgan2d(settings.vqgan))
