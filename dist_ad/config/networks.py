"""The shapes of the networks that several detectors share. The defaults are the papers'."""

from typing import Literal

from pydantic import Field, PositiveInt

from dist_ad.config.section import File, Fraction, Section

BackboneName = Literal["resnet18.tv_in1k", "resnet50.tv_in1k", "wide_resnet50_2.racm_in1k"]


class Backbone(Section):
    network: BackboneName = "resnet18.tv_in1k"
    #: A local safetensors file of that network's weights, in place of the download.
    weights: File | None = None


class Codebook(Section):
    #: Tokens are stored in 16 bits.
    codes: int = Field(256, ge=2, le=32767)
    dimension: PositiveInt = 128
    first_decay: Fraction = 0.5
    last_decay: Fraction = 0.99
    #: A code that goes unused for this many steps is replaced.
    revive_after_steps: PositiveInt = 100


class DiscriminatorNetwork(Section):
    width: int = Field(64, ge=2)
    layers: PositiveInt = 3


class BaselineNetwork(Section):
    #: One for each halving of the resolution.
    widths: tuple[PositiveInt, ...] = Field((32, 64, 128, 128, 256), min_length=1, max_length=7)
    #: Values at each place of the coarsest grid, and in the vector that a dense model makes of them all.
    bottleneck_width: PositiveInt = 16
    latent_size: PositiveInt = 512
    vit: Literal["vit_base_patch16_224", "vit_small_patch16_224", "vit_tiny_patch16_224"] = "vit_base_patch16_224"
    convnext: Literal["convnext_base", "convnext_tiny", "convnext_atto"] = "convnext_base"

    @property
    def stride(self) -> int:
        return 2 ** len(self.widths)
