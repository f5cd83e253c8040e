"""`oct_features`: a segmentation network and a memory of normal patches, on pretrained features."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dist_ad.config.networks import Backbone
from dist_ad.oct.modality import OctDetector
from dist_ad.oct.stages import OctTraining, Resample
from dist_ad.stage import WEIGHTS, Stage, StageContext
from dist_ad.train.pretrained import backbone_weights
from .settings import FeaturesJob, FeaturesSettings, Memory, Segmentation

if TYPE_CHECKING:
    from dist_ad.oct.scan import Arrays, BScan
    from dist_ad.train.task import Task
    from .predictor import FeaturesPredictor

BACKBONE_WEIGHTS = f"backbone/{WEIGHTS}"


class FlatViews(Resample):
    def view(self, scan: "BScan") -> "Arrays":
        from dist_ad.oct.anatomy.retina import find_retina

        return {"image": (retina := find_retina(scan.pixels)).image.astype("float16"), "inside": retina.inside}


class FetchBackbone(Stage):
    name, makes_weights = "backbone", True
    backbone: Backbone

    def check(self) -> None:
        backbone_weights(self.backbone)

    def run(self, context: StageContext) -> None:
        from dist_ad.networks.weights import save_weights
        from .networks import FrozenResNet

        network = FrozenResNet(self.backbone.network, backbone_weights(self.backbone))
        save_weights(context.out / WEIGHTS, network.state_dict())


class Memorise(Stage):
    name, needs, makes_weights, uses_device = "memory", ("resample/train", BACKBONE_WEIGHTS), True, True
    seed: int
    backbone: str
    memory: Memory

    def run(self, context: StageContext) -> None:
        from .memory import memorise

        memorise(self, context)


class TrainSegmenter(OctTraining):
    name, needs = "outline", ("resample/train", "resample/val", BACKBONE_WEIGHTS)
    backbone: str
    segmentation: Segmentation

    def task(self, context: StageContext, total_steps: int) -> "Task":
        from .networks import open_backbone
        from .task import SegmenterTask

        return SegmenterTask(self.segmentation, self.backbone, open_backbone(self.backbone, context))


class FeaturesDetector(OctDetector[FeaturesJob, FeaturesSettings]):
    Job, Settings = FeaturesJob, FeaturesSettings

    def stages(self, job: FeaturesJob) -> Iterator[Stage]:
        yield FlatViews()
        yield FetchBackbone(backbone=job.backbone)
        yield Memorise(seed=job.seed, backbone=(name := job.backbone.network), memory=job.memory)
        yield TrainSegmenter(start=job.start, training=job.outline.training, backbone=name, segmentation=job.outline)

    def build(self, settings: FeaturesSettings) -> "FeaturesPredictor":
        from .predictor import FeaturesPredictor

        return FeaturesPredictor(settings)
