"""The model folder: weights in safetensors and a description in JSON. Loading it runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dist_ad.errors import UserError
from dist_ad.files import digest_path, replacing, write_json
from dist_ad.models.description import DESCRIPTION, FORMAT_VERSION, WEIGHTS


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(save({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}))


def load_weights(network: nn.Module, path: Path, prefix: str = "") -> None:
    """Fill all of `network` from the tensors whose names start with `prefix`."""
    try:
        weights = {name.removeprefix(prefix): t for name, t in load_file(path).items() if name.startswith(prefix)}
        network.load_state_dict(weights)
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or belongs to a network of another shape: {str(error)[:300]}") from error


def save_model(folder: Path, kind: str, network: nn.Module, description: Mapping[str, Any]) -> None:
    with replacing(folder) as draft:
        save_weights(draft / WEIGHTS, network.state_dict())
        header = {"format_version": FORMAT_VERSION, "kind": kind, "weights_digest": digest_path(draft / WEIGHTS)}
        write_json(draft / DESCRIPTION, header | dict(description))
