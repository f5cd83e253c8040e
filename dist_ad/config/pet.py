"""Settings of the PET/CT job. The defaults are `size=paper`; configs/pet_performer holds the other presets."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dist_ad.config.cluster import Resources
from dist_ad.config.common import Baseline, Data, JobSettings, Lpips, Runtime, StageResources, Training
from dist_ad.config.networks import BaselineNetwork, DiscriminatorNetwork, PerformerNetwork, VqganNetwork
from dist_ad.config.section import Section, Share

MAX_FIELD_OF_VIEW_VOXELS = 512**3

Shape = tuple[PositiveInt, PositiveInt, PositiveInt]
BaselineName = Literal["dense_ae", "spatial_ae", "vae", "ssim_ae", "f_anogan", "z_score"]
Kernel = Literal["exponential", "gaussian", "tophat", "epanechnikov", "linear", "cosine"]


class Phantoms(Section):
    train: PositiveInt = 64
    val: PositiveInt = 8
    test: PositiveInt = 8
    spacing_mm: float = Field(10, ge=2, le=40)


class PetData(Data):
    #: Train only on scans that are known to be free of lesions.
    normal_only: bool = False
    #: null takes the one that most training scans state, or else FDG.
    tracer: str | None = None
    phantoms: Phantoms = Phantoms()


class FieldOfView(Section):
    """The model's grid. Its axes run to the patient's right, front and head."""

    shape: Shape = (208, 168, 216)
    #: null takes it from the training scans.
    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    #: none only centres the field on the body.
    registration: Literal["affine", "none"] = "affine"

    @property
    def known_spacing_mm(self) -> tuple[float, float, float]:
        assert self.spacing_mm, "the template stage settles it"
        return self.spacing_mm

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.registration == "none" and not self.spacing_mm:
            raise ValueError("registration=none needs a spacing_mm")
        if math.prod(self.shape) > MAX_FIELD_OF_VIEW_VOXELS:
            raise ValueError(f"shape holds more than {MAX_FIELD_OF_VIEW_VOXELS:,} voxels")
        return self


class Intensity(Section):
    """How SUV and HU map to the networks' range of 0 to 1."""

    suv_scale: Literal["linear", "log"] = "linear"
    suv_ceiling: PositiveFloat = 15
    hu_limit: PositiveFloat = 1000


class Augmentation(Section):
    #: The chance of each effect.
    probability: Share = 0.5
    shift_mm: NonNegativeFloat = 12
    zoom: float = Field(0.05, ge=0, lt=0.5)
    elastic_mm: NonNegativeFloat = 6
    #: The next three are on the networks' scale of 0 to 1.
    noise: NonNegativeFloat = 0.005
    intensity_shift: NonNegativeFloat = 0.01
    contrast: float = Field(0.08, ge=0, lt=1)
    blur_voxels: NonNegativeFloat = 0.5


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


class Performer(Section):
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
    #: Added to the KDE's bandwidth, as a share of intensity.suv_ceiling.
    epsilon: PositiveFloat = 0.05
    #: Each of the next two weighs one more kind of evidence into the map, in a geometric mean with what came before.
    surprise_weight: Share = 0.5
    atlas_weight: Share = 0.33
    #: Within this distance of a peak, the map fades where uptake is under growing.share_of_peak of the peak's.
    outline_mm: float = Field(18, ge=0, le=100)


class Suspects(Section):
    """Training scans may hold lesions. Tokens that look like one are left out of the Performer's loss."""

    enabled: bool = True
    #: In units of the atlas's spread.
    above: PositiveFloat = 4


class Growing(Section):
    basis: Literal["excess", "suv", "none"] = "excess"
    share_of_peak: float = Field(0.4, gt=0, lt=1)
    #: A job's default is "interpolated". This one is for models and results that state neither.
    peak: Literal["interpolated", "voxel"] = "voxel"
    reach_mm: PositiveFloat = 30
    #: It takes in only voxels that score at least this share of the threshold.
    share_of_threshold: Share = 0.5


class Calibration(Section):
    #: auto takes the first of the three that the validation scans allow.
    rule: Literal["auto", "masks", "normal", "unlabelled"] = "auto"
    #: The share of normal scans to leave unflagged, under the rule "normal".
    specificity: float = Field(0.8, gt=0, le=1)


def absent_from_pet(format_version: int) -> dict[str, object]:
    """The settings that switch off what a model or a run of an earlier format does not have."""
    added: dict[int, dict[str, object]] = {
        2: {"field_of_view.registration": "none"},
        3: {"score.atlas_weight": 0, "score.outline_mm": 0},
        4: {"score.surprise_weight": 0},
    }
    return {key: value for version, keys in added.items() if version > format_version for key, value in keys.items()}


class ModelSettings(Section):
    field_of_view: FieldOfView
    intensity: Intensity
    growing: Growing

    @property
    def use_ct(self) -> bool:
        raise NotImplementedError


class BaselineSettings(ModelSettings):
    method: BaselineName
    baseline: BaselineNetwork
    with_ct: bool

    @property
    def use_ct(self) -> bool:
        return self.with_ct


class DetectorSettings(ModelSettings):
    pet_vqgan: VqganNetwork
    ct_vqgan: VqganNetwork | None
    performer: PerformerNetwork
    sampling: Sampling
    score: Score

    @property
    def use_ct(self) -> bool:
        return self.performer.use_ct

    @property
    def token_grid(self) -> tuple[int, ...]:
        return tuple(side // self.pet_vqgan.stride for side in self.field_of_view.shape)


class DetectOptions(Section):
    """What `dist-ad detect` lets a user change."""

    sampling: Sampling = Sampling()
    threshold: PositiveFloat
    #: Scans that state another are refused. null accepts any.
    tracer: str | None = None
    runtime: Runtime = Runtime()


class PetResources(StageResources):
    template: Resources = Resources()
    atlas: Resources = Resources()
    suspects: Resources = Resources()
    pet_vqgan: Resources = Resources()
    ct_vqgan: Resources = Resources()
    tokenise: Resources = Resources()
    performer: Resources = Resources()
    baseline: Resources = Resources()
    sample: Resources = Resources()


class PetJobSettings(JobSettings):
    data: PetData
    field_of_view: FieldOfView = FieldOfView()
    intensity: Intensity = Intensity()
    augmentation: Augmentation = Augmentation()
    growing: Growing = Growing(peak="interpolated")
    calibration: Calibration = Calibration()
    resources: PetResources = PetResources()

    @property
    def detector(self) -> ModelSettings:
        raise NotImplementedError

    @property
    def use_ct(self) -> bool:
        return self.detector.use_ct

    @property
    def modalities(self) -> list[str]:
        return ["pet", *["ct"] * self.use_ct]


class PetBaseline(Baseline):
    #: CT is a second channel, which is reconstructed too.
    use_ct: bool = False


class BaselineJob(PetJobSettings):
    method: BaselineName = "dense_ae"  # type: ignore[assignment]
    baseline: PetBaseline = PetBaseline(
        training=Training(epochs=1000, batch_size=3, learning_rate=1e-4, schedule="cosine", warmup_steps=50)
    )
    growing: Growing = Growing(basis="none")

    @property
    def detector(self) -> BaselineSettings:
        return BaselineSettings(
            field_of_view=self.field_of_view,
            intensity=self.intensity,
            growing=self.growing,
            method=self.method,
            baseline=self.baseline.network,
            with_ct=self.baseline.use_ct,
        )

    @model_validator(mode="after")
    def _ssim_fits(self) -> Self:
        if self.method == "ssim_ae" and min(self.field_of_view.shape) < 7:
            raise ValueError("SSIM needs 7 voxels on each side of field_of_view.shape")
        return self


class PetJob(PetJobSettings):
    lpips: SliceLpips = SliceLpips()
    pet_vqgan: Vqgan = Vqgan()
    ct_vqgan: Vqgan = Vqgan()
    performer: Performer = Performer()
    sampling: Sampling = Sampling()
    score: Score = Score()
    suspects: Suspects = Suspects()

    @property
    def vqgans(self) -> dict[str, Vqgan]:
        """The VQ-GANs that this job trains, by modality."""
        return {"pet": self.pet_vqgan} | ({"ct": self.ct_vqgan} if self.performer.network.use_ct else {})

    @property
    def detector(self) -> DetectorSettings:
        return DetectorSettings(
            field_of_view=self.field_of_view,
            intensity=self.intensity,
            pet_vqgan=self.pet_vqgan.network,
            ct_vqgan=self.ct_vqgan.network if "ct" in self.vqgans else None,
            performer=self.performer.network,
            sampling=self.sampling,
            score=self.score,
            growing=self.growing,
        )

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if len({vqgan.network.stride for vqgan in self.vqgans.values()}) > 1:
            raise ValueError("pet_vqgan.network.widths and ct_vqgan.network.widths must be equally long")
        whole = self.field_of_view.shape
        for modality, vqgan in self.vqgans.items():
            name, stride = f"{modality}_vqgan", vqgan.network.stride
            for key, shape in (("field_of_view.shape", whole), (f"{name}.crop", vqgan.crop or whole)):
                if any(side % stride or side > most for side, most in zip(shape, whole, strict=True)):
                    raise ValueError(f"each side of {key} must be a multiple of {stride}, within {list(whole)}")
            least = max(
                3 * 2**vqgan.discriminator.layers if vqgan.loss.adversarial else 1,
                {"alex": 32, "vgg": 16}[self.lpips.network] if vqgan.loss.lpips else 1,
            )
            if min(vqgan.crop or whole) < least:
                raise ValueError(f"the losses of {name} need {least} voxels a side; enlarge {name}.crop or the field")
        return self
