"""Finds pretrained weights, downloading them once. A launch does this first, since compute nodes are often offline."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args
from urllib.request import urlopen

from dist_ad.config.networks import Backbone, BackboneName
from dist_ad.config.training import Lpips
from dist_ad.errors import UserError
from dist_ad.files import replacing
from dist_ad.keeping import replacing_ours

ALEXNET, VGG = "alexnet", "vgg16.tv_in1k"
FOLDER_VARIABLE = "DIST_AD_WEIGHTS"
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


def _file_name(name: str) -> str:
    return f"{name}.pth" if name == ALEXNET else f"{name}.safetensors"


def _obtain(name: str) -> Path:
    if folder := os.environ.get(FOLDER_VARIABLE):
        if not (path := Path(folder, _file_name(name))).is_file():
            raise UserError(f"{FOLDER_VARIABLE} has no {path.name}. Add it with 'dist-ad fetch {name} --to {folder}'.")
        return path
    return _download(name)


def _download(name: str) -> Path:
    try:
        return _alexnet() if name == ALEXNET else _timm(name)
    except Exception as error:  # Each HTTP client has its own errors.
        cause = str(error).partition("\n")[0]
        raise UserError(f"The weights of {name} could not be downloaded ({cause}).") from error


def _find(key: str, local_file: Path | None, name: str, advice: str = "") -> Path:
    if local_file:
        if not local_file.is_file():
            raise UserError(f"{key}: there is no file {local_file}.")
        return local_file
    try:
        return _obtain(name)
    except UserError as error:
        raise UserError(f"{error} See 'dist-ad fetch --help', or set {key}=FILE to a copy{advice}.") from error


def lpips_weights(lpips: Lpips) -> Path:
    name, other = (VGG, "alex") if lpips.network == "vgg" else (ALEXNET, "vgg")
    return _find("lpips.weights", lpips.weights, name, f", or try lpips.network={other}, which comes from another site")


def backbone_weights(backbone: Backbone) -> Path:
    return _find("backbone.weights", backbone.weights, backbone.network)


def fetch(names: Sequence[str], folder: Path | None) -> Iterator[Path]:
    """Into this user's caches, and into `folder`. Without names, all that the built-in jobs use."""
    known, failures = [ALEXNET, VGG, *get_args(BackboneName)], []
    if unknown := set(names) - set(known):
        raise UserError(f"There are no weights named '{unknown.pop()}'. Choose from: {', '.join(known)}.")
    for name in names or [ALEXNET, VGG, Backbone().network]:
        try:
            path = _download(name)
        except UserError as error:
            failures.append(str(error))
            continue
        if folder:
            with replacing_ours(copy := folder / _file_name(name)) as draft:
                shutil.copyfile(path, draft)
        yield copy if folder else path
    if failures:
        raise UserError("\n".join(failures))
