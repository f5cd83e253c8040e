"""Weights as safetensors files. Loading one runs no code."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dist_ad.errors import UserError
from dist_ad.files import replacing


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(save({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}))


def holds_weights(path: Path, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in safe_open(path, "pt").keys())  # noqa: SIM118


def load_weights(network: nn.Module, path: Path, prefix: str = "") -> None:
    """Fill all of `network` from the tensors whose names start with `prefix`."""
    try:
        weights = {name.removeprefix(prefix): t for name, t in load_file(path).items() if name.startswith(prefix)}
        network.load_state_dict(weights)
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or belongs to a network of another shape: {str(error)[:300]}") from error
