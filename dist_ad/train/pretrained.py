"""Finds pretrained weights, downloading them once. A launch does this first, since compute nodes are often offline."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from dist_ad.errors import UserError
from dist_ad.files import replacing

ALEXNET_URL = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"
ALEXNET_SHA256_START = "7be5be79"


def _timm(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    address = f"timm/{name}", "model.safetensors"
    cached = try_to_load_from_cache(*address)
    return Path(cached if isinstance(cached, str) else hf_hub_download(*address))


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


def _find(key: str, local_file: str | None, download: Callable[[], Path], what: str, advice: str = "") -> Path:
    if local_file:
        if not Path(local_file).is_file():
            raise UserError(f"{key}: there is no file {local_file}.")
        return Path(local_file)
    try:
        return download()
    except Exception as error:  # Each HTTP client has its own errors.
        cause = str(error).partition("\n")[0]
        raise UserError(f"{what} could not be downloaded ({cause}). Set {key}=FILE to a copy{advice}.") from error


def lpips_weights(network: str, local_file: str | None) -> Path:
    download, other = (partial(_timm, "vgg16.tv_in1k"), "alex") if network == "vgg" else (_alexnet, "vgg")
    advice = f", or try lpips.network={other}, which comes from another site"
    return _find("lpips.weights", local_file, download, f"The '{network}' weights for LPIPS", advice)


def backbone_weights(network: str, local_file: str | None) -> Path:
    return _find("backbone.weights", local_file, partial(_timm, network), f"The weights of timm/{network}")
