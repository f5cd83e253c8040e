"""LPIPS (Zhang et al., 2018) on grey images, with pretrained weights or not at all."""

import pickle
import warnings
from importlib.resources import files
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dist_ad.errors import UserError


class Perceptual(nn.Module):
    def __init__(self, network: str, weights: Path) -> None:
        """`weights` holds the ImageNet network's `features.*` tensors, as torchvision and timm name them."""
        from lpips import LPIPS

        super().__init__()
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")  # lpips uses arguments that torchvision has deprecated.
            self.lpips = LPIPS(net=network, pretrained=False, pnet_rand=True, verbose=False)
        # The library's own file, trusted as its code is. PyTorch's restricted loader no longer reads its old format.
        with files("lpips").joinpath(f"weights/v0.1/{network}.pth").open("rb") as file:
            self.lpips.load_state_dict(torch.load(file, "cpu", weights_only=False), strict=False)
        try:
            found = load_file(weights) if weights.suffix == ".safetensors" else torch.load(weights, weights_only=True)
            trunk = self.lpips.net
            trunk.load_state_dict({name: found[f"features.{name.partition('.')[2]}"] for name in trunk.state_dict()})
        except (KeyError, RuntimeError, SafetensorError, pickle.UnpicklingError, EOFError) as error:
            raise UserError(f"{weights} does not hold the weights of '{network}'. Check lpips.network.") from error
        self.requires_grad_(False).eval()

    def _features(self, images: Tensor) -> list[Tensor]:
        coloured = self.lpips.scaling_layer(2 * images - 1).contiguous(memory_format=torch.channels_last)
        # The library divides by a square root that can be 0, whose gradient is NaN.
        return [x * (x.float().square().sum(1, keepdim=True) + 1e-12).rsqrt() for x in self.lpips.net(coloured)]

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        """(count, 1, height, width), from 0 to 1; one distance for each pair."""
        # Autocast would convert the frozen weights anew at every call.
        kind = images.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        self.to(images.device).lpips.net.to(dtype=dtype, memory_format=torch.channels_last)
        layers = zip(self.lpips.lins, self._features(images), self._features(targets), strict=True)
        return torch.stack([weigh((a - b).square()).float().mean((1, 2, 3)) for weigh, a, b in layers]).sum(0)
