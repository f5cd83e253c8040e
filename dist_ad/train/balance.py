"""The adaptive GAN weight: the ratio of two losses' gradient norms at a decoder's last 3x3 convolution."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.distributed.world import World

MAX_RATIO = 1e4


class GradientBalance(nn.Module):
    """Both gradients are read in passing from the one backward pass, and the next step uses their ratio.

    So the ratio is the global batch's however that was divided, and LPIPS is differentiated once, not twice.
    """

    ratio: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ratio", torch.tensor(0.0))
        self._gradients: list[Tensor | int] = [0, 0]

    def _observe(self, branch: int, features: Tensor, gradient: Tensor) -> Tensor:
        with torch.autocast(gradient.device.type, enabled=False):
            padded = F.pad(gradient[:, 0].to(features.dtype), (1, 1, 1, 1))
            shifted = padded.unfold(1, gradient.shape[2], 1).unfold(2, gradient.shape[3], 1).flatten(3).flatten(1, 2)
            self._gradients[branch] += (shifted @ features.flatten(2).mT).float().sum(0)
        return gradient * self.ratio if branch else gradient

    def branches(self, features: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """`images` twice: for the reconstruction losses, and for the adversarial one, whose gradient is scaled."""
        first, second = images.view_as(images), images.view_as(images)
        for branch, copy in enumerate((first, second)):
            copy.register_hook(partial(self._observe, branch, features.detach()))
        return first, second

    def update(self, adversarial_weight: float, world: World) -> None:
        gradients = world.sum(torch.stack([torch.as_tensor(gradient) for gradient in self._gradients]))
        reconstruction, adversarial = gradients.flatten(1).norm(dim=1)
        self.ratio.copy_((adversarial_weight * reconstruction / adversarial.clamp(min=1e-12)).clamp(max=MAX_RATIO))
        self._gradients = [0, 0]
