"""Settings of the OCT jobs. The defaults are `size=paper`; configs/oct_* hold the other presets."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from dist_ad.config.cluster import Resources
from dist_ad.config.common import Baseline, Data, JobSettings, Lpips, Runtime, StageResources, Training
from dist_ad.config.networks import BaselineNetwork, DiscriminatorNetwork, Vqgan2dNetwork
from dist_ad.config.section import AbsolutePath, Section, Share

BaselineName = Literal["vit", "convnext", "vae", "f_anogan"]
BackboneName = Literal["resnet18.tv_in1k", "resnet50.tv_in1k", "wide_resnet50_2.racm_in1k"]


class Phantoms(Section):
    train: PositiveInt = 160
    val: int = Field(32, ge=2)
    test: int = Field(32, ge=2)


class OctData(Data):
    phantoms: Phantoms = Phantoms()


class Calibration(Section):
    #: auto uses labels and masks where the scans have them; normal uses the normal scans alone.
    rule: Literal["auto", "normal"] = "auto"
    #: The share of normal scans to leave unflagged, and the share of their pixels to leave unmarked.
    specificity: float = Field(0.95, gt=0, le=1)
    pixel_specificity: float = Field(0.9999, gt=0, le=1)


class CalibrateOptions(Section):
    """What `dist-ad calibrate` lets a user change."""

    calibration: Calibration = Calibration()
    runtime: Runtime = Runtime()


class DetectOptions(Section):
    """What `dist-ad detect` lets a user change."""

    threshold: PositiveFloat
    pixel_threshold: PositiveFloat
    runtime: Runtime = Runtime()


class OctJob(JobSettings):
    data: OctData
    calibration: Calibration = Calibration()


class WindowLpips(Lpips):
    network: Literal["alex", "vgg"] = "vgg"
    #: The side of a random square on the retina, in pixels. null compares whole images.
    window: int | None = Field(None, ge=32)


class LossWeights(Section):
    #: Squared error inside the ROI weighs 1 + this.
    roi: NonNegativeFloat = 6
    l1: NonNegativeFloat = 0
    lpips: NonNegativeFloat = 1
    vq: NonNegativeFloat = 1
    commitment: NonNegativeFloat = 0.25
    triplet: NonNegativeFloat = 1
    #: Times the ratio of the two gradients' norms at the last layer.
    adversarial: NonNegativeFloat = 0.8


class Triplets(Section):
    #: false trains on anchors alone.
    enabled: bool = True
    margin: PositiveFloat = 1
    positive: Literal["other_patient", "same_patient"] = "other_patient"
    reconstruct: Literal["all", "anchor"] = "all"
    #: own gives the positive its ROI, and the negative the union of its own and the anchor's.
    roi: Literal["own", "anchor"] = "own"


class Vqgan(Section):
    #: Scans are resized to this square.
    side: int = Field(256, ge=16, le=2048)
    network: Vqgan2dNetwork = Vqgan2dNetwork()
    discriminator: DiscriminatorNetwork = DiscriminatorNetwork()
    #: A high learning rate moves the encoder faster than the codes can follow, and they fall out of use.
    codebook_rate_ratio: PositiveFloat = 1
    gan_loss: Literal["log", "hinge"] = "log"
    #: The discriminator joins after this share of the steps.
    gan_warmup_share: Share = 0.118
    triplets: Triplets = Triplets()
    loss: LossWeights = LossWeights()
    training: Training = Training(
        epochs=28, batch_size=16, learning_rate=1.6e-5, final_learning_rate=1.6e-5, betas=(0.5, 0.9)
    )


class Score(Section):
    #: l1 is the mean error over the image; peak is the highest mean error in a patch of the retina.
    kind: Literal["l1", "peak"] = "peak"
    error: Literal["absolute", "squared"] = "absolute"
    #: The map is (1 - this) x the error + this x (1 - SSIM).
    ssim_share: Share = 0.4


class VqganSettings(Section):
    side: PositiveInt
    vqgan: Vqgan2dNetwork
    score: Score


class VqganResources(StageResources):
    vqgan: Resources = Resources()
    embed: Resources = Resources()


class VqganJob(OctJob):
    lpips: WindowLpips = WindowLpips()
    vqgan: Vqgan = Vqgan()
    score: Score = Score()
    #: Also lay out the test scans' latents by t-SNE.
    embed: bool = False
    resources: VqganResources = VqganResources()

    @property
    def side(self) -> int:
        return self.vqgan.side

    @property
    def detector(self) -> VqganSettings:
        return VqganSettings(side=self.vqgan.side, vqgan=self.vqgan.network, score=self.score)

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        vqgan = self.vqgan
        if vqgan.side % vqgan.network.stride:
            raise ValueError(f"vqgan.side must be a multiple of {vqgan.network.stride}")
        least = max(
            3 * 2**vqgan.discriminator.layers if vqgan.loss.adversarial else 1,
            (self.lpips.window or 32) if vqgan.loss.lpips else 1,
        )
        if vqgan.side < least:
            raise ValueError(f"the losses need a vqgan.side of at least {least}")
        return self


class BaselineSettings(Section):
    side: PositiveInt
    method: BaselineName
    baseline: BaselineNetwork
    score: Score


class BaselineResources(StageResources):
    baseline: Resources = Resources()


class BaselineJob(OctJob):
    method: BaselineName = "vae"  # type: ignore[assignment]
    #: Scans are resized to this square.
    side: int = Field(256, ge=32, le=2048, multiple_of=32)
    baseline: Baseline = Baseline(
        training=Training(epochs=28, batch_size=16, learning_rate=1e-4, schedule="cosine", warmup_steps=50)
    )
    score: Score = Score(kind="l1")
    resources: BaselineResources = BaselineResources()

    @property
    def detector(self) -> BaselineSettings:
        return BaselineSettings(side=self.side, method=self.method, baseline=self.baseline.network, score=self.score)


class Backbone(Section):
    network: BackboneName = "resnet18.tv_in1k"
    #: A local safetensors file of that network's weights, in place of the download.
    weights: AbsolutePath | None = None


class OutlineNetwork(Section):
    #: At 1/2, 1/4, 1/8 and 1/16 of the frame's resolution.
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (16, 32, 64, 96)


class Outline(Section):
    network: OutlineNetwork = OutlineNetwork()
    #: It trains on windows of this many of the frame's 448 columns.
    window: int = Field(160, ge=32, le=448, multiple_of=16)
    #: The share of the windows that are left normal.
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
    #: The power of the distance from normal patches in a scan's score; 0 leaves the outline network alone in it.
    novelty_power: float = Field(6, ge=0, le=16)


class FeaturesSettings(Section):
    backbone: BackboneName
    outline: OutlineNetwork
    memory: Memory
    score: Fusion


class FeaturesResources(StageResources):
    backbone: Resources = Resources()
    outline: Resources = Resources()
    memory: Resources = Resources()


class FeaturesJob(OctJob):
    backbone: Backbone = Backbone()
    outline: Outline = Outline()
    memory: Memory = Memory()
    score: Fusion = Fusion()
    resources: FeaturesResources = FeaturesResources()

    @property
    def detector(self) -> FeaturesSettings:
        network = self.outline.network
        return FeaturesSettings(backbone=self.backbone.network, outline=network, memory=self.memory, score=self.score)
