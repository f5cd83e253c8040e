"""The model folder: weights in safetensors and a description in JSON. Loading it runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dist_ad.errors import UserError
from dist_ad.files import check_format, digest_path, read_json, replacing, write_json

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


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


def read_description(folder: Path, kind: str) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(f"{folder} is not a model folder: it has no {DESCRIPTION}. A finished run has one in 'model'.")
    description = read_json(folder / DESCRIPTION)
    check_format(f"The model {folder}", description.get("format_version"), FORMAT_VERSION)
    if description.get("kind") != kind:
        raise UserError(f"{folder} holds a model of kind {description.get('kind')}, and {kind} is needed.")
    if not (folder / WEIGHTS).is_file() or digest_path(folder / WEIGHTS) != description.get("weights_digest"):
        raise UserError(f"{folder / WEIGHTS} is missing or damaged: it does not match the digest in {DESCRIPTION}.")
    return description
