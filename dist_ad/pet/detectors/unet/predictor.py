"""One pass of the U-Net over a whole scan."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.ops.peaks import nearby_peak
from dist_ad.pet.predictor import PetPredictor, Scored
from dist_ad.pet.space.atlas import Atlas
from dist_ad.pet.space.view import field_box
from .features import AROUND_MM, features, guide, in_voxels
from .network import Unet
from .settings import EVEN_ODDS, UnetSettings

#: Healing sets in where the log odds nearby pass the first, and is whole at the second.
HEALING_LOGITS = (-4, -2)


def healed(suv: Tensor, logits: Tensor, beneath: Tensor, spacing_mm: Sequence[float]) -> Tensor:
    """Far from any lesion, the scan stays as it is."""
    low, high = HEALING_LOGITS
    strength = nearby_peak(((logits - low) / (high - low)).clamp(0, 1), in_voxels(AROUND_MM, spacing_mm))
    return suv.lerp(beneath.relu().expm1().minimum(suv), strength)


def log_odds(
    unet: Unet, atlas: Atlas, suv: Tensor, ct: Tensor | None, spacing_mm: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """And the healed scan. `suv` may be wider than the atlas."""
    sides = zip(field_box(suv.shape, atlas.median.shape), suv.shape, strict=True)
    padding = [end for part, side in reversed(list(sides)) for end in (part.start, side - part.stop)]
    guides = F.pad(guide(atlas).movedim(-1, 0), padding, "replicate")
    density, has_ct = torch.zeros_like(suv) if ct is None else ct, suv.new_full((1,), ct is not None)
    logits, beneath = unet(features(suv[None], density[None], has_ct, guides.movedim(0, -1)[None], spacing_mm))
    return logits[0], healed(suv, logits[0], beneath[0], spacing_mm)


class UnetPredictor(PetPredictor):
    def __init__(self, settings: UnetSettings) -> None:
        super().__init__(settings)
        self.atlas, self.unet = Atlas(settings.field_of_view.shape), Unet(settings.unet)
        self.margin_step = settings.unet.stride

    def score(self, suv: Tensor, ct: Tensor | None) -> Scored:
        with self.device.autocast():
            logits, normal = log_odds(self.unet, self.atlas, suv, ct if self.settings.use_ct else None, self.spacing_mm)
        return Scored((logits + EVEN_ODDS).relu(), normal)
