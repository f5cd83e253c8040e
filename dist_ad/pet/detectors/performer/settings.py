"""Settings of `pet_performer`. The defaults are `size=paper`; configs/pet_performer holds the other presets."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dist_ad.config.networks import Codebook, DiscriminatorNetwork
from dist_ad.config.section import Fraction, Section
from dist_ad.config.training import Lpips, Training
from dist_ad.pet.detectors.unet.settings import EVEN_ODDS, UnetNetwork, UnetTraining
from dist_ad.pet.settings import CHANNELS, Channel, Growing, PetJob, PetModelSettings, Shape

Kernel = Literal["exponential", "gaussian", "tophat", "epanechnikov", "linear", "cosine"]


class VqganNetwork(Section):
    #: One for each halving of the resolution.
    widths: tuple[PositiveInt, ...] = Field((128, 128, 256), min_length=1, max_length=6)
    residual_blocks: NonNegativeInt = 3
    dropout: float = Field(0.05, ge=0, lt=1)
    codebook: Codebook = Codebook()

    @property
    def stride(self) -> int:
        return 2 ** len(self.widths)


class PerformerNetwork(Section):
    layers: PositiveInt = 16
    heads: PositiveInt = 8
    width: PositiveInt = 256
    head_size: PositiveInt = 64
    feed_forward_ratio: PositiveInt = 4
    attention: Literal["favor", "exact"] = "favor"
    features: PositiveInt = 256
    #: null keeps the first draw.
    redraw_every_steps: PositiveInt | None = 100
    #: false is the PET-only model.
    use_ct: bool = True
    #: Add the CT at and around each position to the input, beside cross-attention.
    local_ct: bool = True


class SliceLpips(Lpips):
    slice_share: float = Field(0.5, gt=0, le=1)


class LossWeights(Section):
    pixel: NonNegativeFloat = 1
    spectral: NonNegativeFloat = 1
    lpips: NonNegativeFloat = 0.001
    commitment: NonNegativeFloat = 0.25
    adversarial: NonNegativeFloat = 0.005


class Vqgan(Section):
    network: VqganNetwork = VqganNetwork()
    discriminator: DiscriminatorNetwork = DiscriminatorNetwork()
    discriminator_rate_ratio: PositiveFloat = 5
    loss: LossWeights = LossWeights()
    #: null trains on whole volumes.
    crop: Shape | None = None
    training: Training = Training(epochs=1000, batch_size=3, learning_rate=1e-4)


class Transformer(Section):
    network: PerformerNetwork = PerformerNetwork()
    #: Each training scan is tokenised as it is, and under this many augmentations.
    augmentations: NonNegativeInt = 4
    training: Training = Training(epochs=120, batch_size=1, learning_rate=1e-3, warmup_steps=100, max_gradient_norm=1)


class Sampling(Section):
    #: Tokens less likely than this are redrawn.
    mark_below: float = Field(0.025, gt=0, lt=1)
    sequences: int = Field(60, ge=1, le=10_000)
    decodes: int = Field(4, ge=1, le=64)
    #: Sequences healed in one batch. Ranks that share a scan divide whole blocks, so results never depend on them.
    block: PositiveInt = 60
    seed: NonNegativeInt = 0


class Score(Section):
    kind: Literal["tail", "kde", "residual"] = "tail"
    #: The tail score's bandwidth is tail_base_suv + tail_slope x the reconstruction.
    tail_base_suv: PositiveFloat = 0.2
    tail_slope: NonNegativeFloat = 0.15
    kernel: Kernel = "exponential"
    #: Added to the KDE's bandwidth, as a fraction of intensity.suv_ceiling.
    epsilon: PositiveFloat = 0.05
    #: Each of the next two weighs one more kind of evidence into the map, in a geometric mean with what came before.
    surprise_weight: Fraction = 0
    atlas_weight: Fraction = 0
    #: Edge refinement: this near a peak, the map fades where uptake is under growing.share_of_peak of the peak's.
    outline_mm: float = Field(18, ge=0, le=100)
    #: Train a U-Net as `pet_unet` does, and add the score's evidence to its log odds.
    unet: bool = True


class Suspects(Section):
    """Training scans may hold lesions. Tokens that look like one are left out of the Performer's loss."""

    enabled: bool = True
    #: In units of the atlas's spread.
    above: PositiveFloat = 4


class PerformerSettings(PetModelSettings):
    fixed_by_weights = (
        *(*PetModelSettings.fixed_by_weights, ".widths", ".residual_blocks", ".codes", ".dimension", ".layers"),
        *(".heads", ".width", ".head_size", ".feed_forward_ratio", ".features", ".use_ct", ".local_ct"),
    )
    pet_vqgan: VqganNetwork
    ct_vqgan: VqganNetwork | None
    performer: PerformerNetwork
    unet: UnetNetwork | None
    sampling: Sampling
    score: Score

    @property
    def needs_ct(self) -> bool:
        return self.use_ct and not self.unet

    @property
    def even_odds(self) -> float | None:
        return EVEN_ODDS if self.unet else None

    @property
    def use_ct(self) -> bool:
        return self.performer.use_ct

    @property
    def token_grid(self) -> tuple[int, ...]:
        return tuple(side // self.pet_vqgan.stride for side in self.field_of_view.shape)

    @property
    def codes(self) -> tuple[int, ...]:
        return tuple(vqgan.codebook.codes for vqgan in (self.pet_vqgan, self.ct_vqgan) if vqgan)

    def before_thresholds(self) -> Self:
        refining = Growing(share_of_peak=self.growing.share_of_peak, peak=self.growing.peak)
        return self.model_copy(update={"growing": refining if self.score.outline_mm else Growing()})


class PerformerJob(PetJob):
    method: Literal["default", "generative", "paper"] = "default"  # type: ignore[assignment]
    lpips: SliceLpips = SliceLpips()
    pet_vqgan: Vqgan = Vqgan()
    ct_vqgan: Vqgan = Vqgan()
    performer: Transformer = Transformer()
    unet: UnetTraining = UnetTraining()
    sampling: Sampling = Sampling()
    score: Score = Score()
    suspects: Suspects = Suspects()

    @property
    def vqgans(self) -> dict[Channel, Vqgan]:
        return dict(zip(CHANNELS[: 1 + self.performer.network.use_ct], (self.pet_vqgan, self.ct_vqgan), strict=False))

    @property
    def model(self) -> PerformerSettings:
        networks = {"ct_vqgan": None} | {f"{channel}_vqgan": own.network for channel, own in self.vqgans.items()}
        unet = self.unet.network if self.score.unet else None
        return PerformerSettings.of(self, performer=self.performer.network, unet=unet, **networks)

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if len({vqgan.network.stride for vqgan in self.vqgans.values()}) > 1:
            raise ValueError("pet_vqgan.network.widths and ct_vqgan.network.widths must be equally long")
        whole = self.field_of_view.shape
        for channel, vqgan in self.vqgans.items():
            name, stride = f"{channel}_vqgan", vqgan.network.stride
            for key, shape in (("field_of_view.shape", whole), (f"{name}.crop", vqgan.crop or whole)):
                if any(side % stride or side > most for side, most in zip(shape, whole, strict=True)):
                    raise ValueError(f"each side of {key} must be a multiple of {stride}, within {list(whole)}")
            for_gan = 3 * 2**vqgan.discriminator.layers if vqgan.loss.adversarial else 1
            least = max(for_gan, {"alex": 32, "vgg": 16}[self.lpips.network] if vqgan.loss.lpips else 1)
            if min(vqgan.crop or whole) < least:
                raise ValueError(f"the losses of {name} need {least} voxels a side; enlarge {name}.crop or the field")
        return self
