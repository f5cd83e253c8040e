"""Finds pretrained weights, downloading them once. A launch does this first, since compute nodes are often offline."""

import hashlib
import os
from pathlib import Path
from urllib.request import urlopen

from dist_ad.errors import UserError
from dist_ad.files import replacing

VGG = ("timm/vgg16.tv_in1k", "model.safetensors")
ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
ALEXNET_SHA256_START = "7be5be79"


def _vgg() -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(*VGG)
    return Path(cached if isinstance(cached, str) else hf_hub_download(*VGG))


def _alexnet() -> Path:
    """Kept where torchvision keeps it, but fetched without it: a launch imports no torch."""
    home = os.environ.get("TORCH_HOME") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
    path = Path(home, "hub", "checkpoints", ALEXNET_URL.rpartition("/")[2]).expanduser()
    if not path.is_file():
        with urlopen(ALEXNET_URL, timeout=60) as response:
            content = response.read()
        if not hashlib.sha256(content).hexdigest().startswith(ALEXNET_SHA256_START):
            raise OSError("what arrived has the wrong checksum")
        with replacing(path) as draft:
            draft.write_bytes(content)
    return path


def lpips_weights(network: str, local_file: str | None) -> Path:
    if local_file:
        if not Path(local_file).is_file():
            raise UserError(f"lpips.weights: there is no file {local_file}.")
        return Path(local_file)
    try:
        return _vgg() if network == "vgg" else _alexnet()
    except Exception as error:  # Each HTTP client has its own errors.
        other = "alex" if network == "vgg" else "vgg"
        raise UserError(
            f"The '{network}' weights for LPIPS could not be downloaded ({str(error).splitlines()[0]}). "
            f"Set lpips.weights=FILE to a copy, or try lpips.network={other}, which comes from another site."
        ) from error
