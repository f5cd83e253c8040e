"""Settings of `oct_vqgan`. The defaults are `size=paper`; configs/oct_vqgan holds the other presets."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from dist_ad.config.networks import DiscriminatorNetwork
from dist_ad.config.section import Fraction, Section
from dist_ad.config.training import Lpips, Training
from dist_ad.oct.settings import OctJob, ReconstructionSettings, Score


class Vqgan2dNetwork(Section):
    #: One for each resolution, from the finest. The coarsest has attention.
    widths: tuple[PositiveInt, ...] = Field((128, 128, 256, 256, 512), min_length=2, max_length=7)
    residual_blocks: PositiveInt = 2
    norm_groups: PositiveInt = 32
    codes: int = Field(256, ge=2, le=32767)
    dimension: PositiveInt = 256

    @property
    def stride(self) -> int:
        return 2 ** (len(self.widths) - 1)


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
    #: The discriminator joins after this fraction of the steps.
    gan_warmup_share: Fraction = 0.118
    triplets: Triplets = Triplets()
    loss: LossWeights = LossWeights()
    training: Training = Training(
        epochs=28, batch_size=16, learning_rate=1.6e-5, final_learning_rate=1.6e-5, betas=(0.5, 0.9)
    )


class VqganSettings(ReconstructionSettings):
    fixed_by_weights = (".widths", ".residual_blocks", ".codes", ".dimension")
    vqgan: Vqgan2dNetwork


class VqganJob(OctJob):
    lpips: WindowLpips = WindowLpips()
    vqgan: Vqgan = Vqgan()
    score: Score = Score()
    #: Also lay out the test scans' latents by t-SNE.
    embed: bool = False

    @property
    def model(self) -> VqganSettings:
        return VqganSettings(side=self.vqgan.side, vqgan=self.vqgan.network, score=self.score)

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        vqgan = self.vqgan
        if vqgan.side % vqgan.network.stride:
            raise ValueError(f"vqgan.side must be a multiple of {vqgan.network.stride}")
        for_gan = 3 * 2**vqgan.discriminator.layers if vqgan.loss.adversarial else 1
        least = max(for_gan, (self.lpips.window or 32) if vqgan.loss.lpips else 1)
        if vqgan.side < least:
            raise ValueError(f"the losses need a vqgan.side of at least {least}")
        return self
