"""Settings of `oct_features`. The defaults are `size=paper`; configs/oct_features holds the other presets."""

from pydantic import Field, PositiveInt

from dist_ad.config.networks import Backbone, BackboneName
from dist_ad.config.section import Section
from dist_ad.config.training import Training
from dist_ad.oct.settings import OctJob
from dist_ad.pipeline.detector import ModelSettings


class SegmenterNetwork(Section):
    #: At 1/2, 1/4, 1/8 and 1/16 of the frame's resolution.
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (16, 32, 64, 96)


class Segmentation(Section):
    network: SegmenterNetwork = SegmenterNetwork()
    #: It trains on windows of this many of the frame's 448 columns.
    window: int = Field(160, ge=32, le=448, multiple_of=16)
    #: The fraction of the windows that are left normal.
    normal_share: float = Field(0.25, ge=0, lt=1)
    training: Training = Training(
        epochs=1,
        steps=10_000,
        batch_size=32,
        learning_rate=3e-3,
        schedule="cosine",
        warmup_steps=30,
        betas=(0.9, 0.99),
        max_gradient_norm=1,
    )


class Memory(Section):
    #: The most training scans to take patches from.
    scans: PositiveInt = 1000
    #: Patches kept for each depth in the retina, and the principal components kept of each.
    patches: int = Field(4096, ge=1, le=65536)
    dimension: int = Field(128, ge=1, le=384)


class Fusion(Section):
    #: The power of the distance from normal patches in a scan's score; 0 leaves the segmentation network alone in it.
    novelty_power: float = Field(6, ge=0, le=16)


class FeaturesSettings(ModelSettings):
    fixed_by_weights = ("backbone", ".widths")
    backbone: BackboneName
    outline: SegmenterNetwork
    memory: Memory
    score: Fusion


class FeaturesJob(OctJob):
    backbone: Backbone = Backbone()
    outline: Segmentation = Segmentation()
    memory: Memory = Memory()
    score: Fusion = Fusion()

    @property
    def model(self) -> FeaturesSettings:
        return FeaturesSettings.of(self, backbone=self.backbone.network, outline=self.outline.network)
