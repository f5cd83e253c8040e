"""Settings of `pet_unet`. The defaults are `size=paper`; configs/pet_unet holds the other presets."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from dist_ad.config.section import Section
from dist_ad.config.training import Training
from dist_ad.pet.settings import Growing, PetJob, PetModelSettings, Shape

#: The map is the log odds of a lesion plus this, so that it is 0 for odds under 1 in 3,000.
EVEN_ODDS = 8.0


class UnetNetwork(Section):
    #: One for each halving of the resolution.
    widths: tuple[PositiveInt, ...] = Field((24, 48, 64, 96), min_length=1, max_length=6)
    residual_blocks: NonNegativeInt = 2

    @property
    def stride(self) -> int:
        return 2 ** len(self.widths)


class UnetTraining(Section):
    network: UnetNetwork = UnetNetwork()
    crop: Shape = (96, 96, 96)
    #: Each crop is given between a third of this many made-up lesions, and this many.
    lesions: int = Field(10, ge=1, le=100)
    training: Training = Training(
        epochs=100,
        batch_size=4,
        learning_rate=2e-3,
        schedule="cosine",
        warmup_steps=50,
        betas=(0.9, 0.99),
        max_gradient_norm=1,
    )


class UnetAlone(UnetTraining):
    #: true uses a scan's CT if it has one. false never does.
    use_ct: bool = True


class UnetSettings(PetModelSettings):
    fixed_by_weights = (".shape", ".widths", ".residual_blocks", "with_ct")
    keys_in_job = {"with_ct": "unet.use_ct"}  # noqa: RUF012
    unet: UnetNetwork
    with_ct: bool

    @property
    def use_ct(self) -> bool:
        return self.with_ct

    @property
    def needs_ct(self) -> bool:
        return False

    @property
    def even_odds(self) -> float:
        return EVEN_ODDS

    def before_thresholds(self) -> Self:
        return self.model_copy(update={"growing": Growing()})


class UnetJob(PetJob):
    #: supervised trains on the training scans' true masks, to show what labels would add.
    method: Literal["default", "supervised"] = "default"  # type: ignore[assignment]
    unet: UnetAlone = UnetAlone()

    @property
    def model(self) -> UnetSettings:
        return UnetSettings.of(self, unet=self.unet.network, with_ct=self.unet.use_ct)
