"""The settings that all PET detectors share. The defaults are `size=paper`."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from dist_ad.config.data import Data, Phantoms
from dist_ad.config.layers import leaves
from dist_ad.config.section import NOT_IN_KEY, Fraction, Section
from dist_ad.pet.cohort import PetCohort
from dist_ad.pipeline.detector import JobSettings, ModelSettings
from dist_ad.stage import WEIGHTS

MAX_FIELD_OF_VIEW_VOXELS = 512**3
TEMPLATE_WEIGHTS, MASKS = f"template/{WEIGHTS}", "resample/masks"

Channel = Literal["pet", "ct"]
CHANNELS: tuple[Channel, ...] = ("pet", "ct")
Shape = tuple[PositiveInt, PositiveInt, PositiveInt]


class PetPhantoms(Phantoms):
    train: PositiveInt = 64
    val: PositiveInt = 8
    test: PositiveInt = 8
    spacing_mm: float = Field(10, ge=2, le=40)


class PetData(Data):
    #: Train only on scans that are known to be free of lesions.
    normal_only: bool = False
    #: Refuse scans without CT even for a model that can do without, so that a study's variants see the same scans.
    require_ct: Annotated[bool, NOT_IN_KEY] = False
    #: null takes the one that most training scans state, or else FDG.
    tracer: str | None = None
    phantoms: PetPhantoms = PetPhantoms()


class FieldOfView(Section):
    """The model's grid. Its axes run to the patient's right, front and head."""

    shape: Shape = (208, 168, 216)
    #: null takes it from the training scans.
    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    #: none only centres the field on the body.
    registration: Literal["affine", "none"] = "affine"

    @property
    def needs(self) -> tuple[str, ...]:
        return (TEMPLATE_WEIGHTS,) if self.registration == "affine" else ()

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
    #: The probability of each effect.
    probability: Fraction = 0.5
    shift_mm: NonNegativeFloat = 12
    zoom: float = Field(0.05, ge=0, lt=0.5)
    elastic_mm: NonNegativeFloat = 6
    #: The next three are on the networks' scale of 0 to 1.
    noise: NonNegativeFloat = 0.005
    intensity_shift: NonNegativeFloat = 0.01
    contrast: float = Field(0.08, ge=0, lt=1)
    blur_voxels: NonNegativeFloat = 0.5


class TrainingImages(Section):
    """All that the images which a network trains on depend on, beside the scans."""

    field_of_view: FieldOfView
    intensity: Intensity
    augmentation: Augmentation

    @property
    def needs(self) -> tuple[str, ...]:
        return "resample/train", "resample/val", *self.field_of_view.needs


class Growing(Section):
    basis: Literal["excess", "suv", "none"] = "excess"
    share_of_peak: float = Field(0.4, gt=0, lt=1)
    peak: Literal["interpolated", "voxel"] = "interpolated"
    reach_mm: PositiveFloat = 30
    #: It takes in only voxels that score at least this fraction of the threshold.
    share_of_threshold: Fraction = 0.5
    #: A detection that holds a ball of this diameter is kept whole, with what it encloses. null keeps none so.
    whole_from_mm: PositiveFloat | None = 48


class Calibration(Section):
    #: auto takes the first of the three that the validation scans allow.
    rule: Literal["auto", "masks", "normal", "unlabelled"] = "auto"
    #: The fraction of normal scans to leave unflagged.
    specificity: float = Field(0.85, gt=0, le=1)


class PetModelSettings(ModelSettings):
    fixed_by_weights: ClassVar[tuple[str, ...]] = (".shape", ".suv_scale", ".suv_ceiling", ".hu_limit")
    field_of_view: FieldOfView
    intensity: Intensity
    growing: Growing

    @property
    def use_ct(self) -> bool:
        return False

    @property
    def needs_ct(self) -> bool:
        return self.use_ct

    @property
    def even_odds(self) -> float | None:
        """For a map of log odds: the value at which a voxel is as likely lesion as not."""
        return None


class PetJob(JobSettings):
    data: PetData
    field_of_view: FieldOfView = FieldOfView()
    intensity: Intensity = Intensity()
    augmentation: Augmentation = Augmentation()
    growing: Growing = Growing()
    calibration: Calibration = Calibration()

    @property
    @abstractmethod
    def model(self) -> PetModelSettings: ...

    @property
    def images(self) -> TrainingImages:
        return TrainingImages.of(self)

    @property
    def cohort(self) -> PetCohort:
        switch = next((key for key, _ in leaves(type(self)) if key.endswith("use_ct")), None)
        switch = "data.require_ct" if self.data.require_ct else switch
        needs_ct = self.model.needs_ct or self.data.require_ct
        return PetCohort(self.data, needs_ct, self.model.use_ct, switch, self.calibration.rule)
