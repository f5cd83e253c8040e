"""The shapes of the networks. The defaults are the papers'."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from dist_ad.config.section import Section, Share


class Codebook(Section):
    #: Tokens are stored in 16 bits.
    codes: int = Field(256, ge=2, le=32767)
    dimension: PositiveInt = 128
    first_decay: Share = 0.5
    last_decay: Share = 0.99
    #: A code that goes unused for this many steps is replaced.
    revive_after_steps: PositiveInt = 100


class VqganNetwork(Section):
    #: One for each halving of the resolution.
    widths: tuple[PositiveInt, ...] = Field((128, 128, 256), min_length=1, max_length=6)
    residual_blocks: NonNegativeInt = 3
    dropout: float = Field(0.05, ge=0, lt=1)
    codebook: Codebook = Codebook()

    @property
    def stride(self) -> int:
        return 2 ** len(self.widths)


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
