"""A model folder's description. Reading it needs no torch, so a launch can check a model on a login node."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dist_ad.errors import UserError
from dist_ad.files import check_format, digest_path, read_json
from dist_ad.pipeline import registry, upgrade
from dist_ad.pipeline.detector import AnyDetector
from dist_ad.stage import WEIGHTS

FORMAT_VERSION = 5
DESCRIPTION = "model.json"


def read_description(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(f"{folder} is not a model folder: it has no {DESCRIPTION}. A finished run has one in 'model'.")
    description = read_json(folder / DESCRIPTION)
    check_format(f"The model {folder}", description.get("format_version"), FORMAT_VERSION)
    if not (folder / WEIGHTS).is_file() or digest_path(folder / WEIGHTS) != description.get("weights_digest"):
        raise UserError(f"{folder / WEIGHTS} is missing or damaged: it does not match the digest in {DESCRIPTION}.")
    return upgrade.description(description)


def detector_of(description: Mapping[str, Any], folder: Path) -> AnyDetector:
    """Only an installed package can supply its code. The description merely names it."""
    kind, package = description.get("kind"), description["package"]
    if kind not in registry.detector_names():
        advice = "Upgrade dist_ad" if package == "dist_ad" else f"Install the package {package}"
        raise UserError(f"{folder} comes from the detector {kind}, which is not installed. {advice}.")
    if (found := registry.detector(kind)).package != package:
        raise UserError(f"{folder} comes from the {kind} of the package {package}, and this one is {found.package}'s.")
    return found


def check_is_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        what = "already holds a model" if (folder / DESCRIPTION).exists() else "is not empty"
        raise UserError(f"{folder} {what}. Give a new folder.")
