"""The settings that the trainings of several detectors share."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_ad.config.networks import BaselineNetwork
from dist_ad.config.section import NOT_IN_KEY, File, Section


class Start(Section):
    seed: NonNegativeInt
    #: The weights of a model to fine-tune.
    init_from: File | None


class Training(Section):
    epochs: PositiveInt
    #: Takes the place of epochs.
    steps: PositiveInt | None = None
    #: Samples in one step, over all ranks.
    batch_size: PositiveInt
    #: The most samples that a rank takes at once; accumulation makes up the rest.
    micro_batch_size: Annotated[PositiveInt | None, NOT_IN_KEY] = None
    learning_rate: PositiveFloat
    final_learning_rate: PositiveFloat = 1e-5
    schedule: Literal["exponential", "cosine"] = "exponential"
    warmup_steps: NonNegativeInt = 0
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    max_gradient_norm: PositiveFloat | None = None

    def total_steps(self, samples: int) -> int:
        return self.steps or -(-self.epochs * samples // self.batch_size)


class Baseline(Section):
    network: BaselineNetwork = BaselineNetwork()
    #: The scale of the VAE's Laplace likelihood. A larger one gives the prior more weight.
    vae_scale: PositiveFloat = 1
    #: f-AnoGAN trains its GAN for this fraction of the steps, and then its encoder.
    gan_share: float = Field(0.6, gt=0, lt=1)
    training: Training


class Lpips(Section):
    network: Literal["alex", "vgg"] = "alex"
    #: A local file of that network's ImageNet weights, in place of the download.
    weights: File | None = None
