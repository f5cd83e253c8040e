"""A model folder's description. Reading it needs no torch, so a launch can check a model on a login node."""

from pathlib import Path
from typing import Any

from dist_ad.config.load import JOBS
from dist_ad.errors import UserError
from dist_ad.files import check_format, digest_path, read_json

FORMAT_VERSION = 4
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"


def _read(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(f"{folder} is not a model folder: it has no {DESCRIPTION}. A finished run has one in 'model'.")
    description = read_json(folder / DESCRIPTION)
    check_format(f"The model {folder}", description.get("format_version"), FORMAT_VERSION)
    return description


def read_kind(folder: Path) -> str:
    """The job that made the model."""
    if (kind := _read(folder).get("kind")) not in JOBS:
        raise UserError(f"{folder} holds a model of kind {kind}, which this dist_ad does not know. Upgrade dist_ad.")
    return str(kind)


def read_description(folder: Path, kind: str) -> dict[str, Any]:
    description = _read(folder)
    if description.get("kind") != kind:
        raise UserError(f"{folder} holds a model of kind {description.get('kind')}, and {kind} is needed.")
    if not (folder / WEIGHTS).is_file() or digest_path(folder / WEIGHTS) != description.get("weights_digest"):
        raise UserError(f"{folder / WEIGHTS} is missing or damaged: it does not match the digest in {DESCRIPTION}.")
    return description
