"""What an nnU-Net data set says of itself: its channels, which labels are lesions, and its splits."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_ad.errors import UserError, reading
from dist_ad.imaging.structures import UnclearMask, choose

FOLDER = re.compile(r"(images|labels)T[rs]")
CHANNEL = re.compile(r"_(\d{4})$")


@dataclass(frozen=True, eq=False)
class Dataset:
    #: Each one's name, by its four digits.
    channels: Mapping[str, str]
    #: The values that are lesions, where some others are not; or why that is not plain.
    lesion_values: Sequence[str]
    mask_problem: str | None
    #: The cases that the first fold holds out. None where nothing says.
    validation: frozenset[str] | None
    has_test: bool

    def split_of(self, image: Path, case: str) -> str | None:
        if image.parent.name.endswith("Ts"):
            return "test"
        if self.validation is None:
            return "train" if self.has_test else None
        return "val" if case in self.validation else "train"


def _read(file: Path) -> Any:
    with reading(file, "JSON file"):
        return json.loads(file.read_bytes()) if file.is_file() else None


def _lesion_values(file: Path, labels: Mapping[str, Any]) -> list[str]:
    """The first version of nnU-Net lists them by number, and the second by name. A list of values is a region."""
    pairs = [(key, value) if key.isdecimal() else (value, key) for key, value in labels.items()]
    names = {
        int(n): (str(name), "") for own, name in pairs for n in (own if isinstance(own, list) else [own]) if int(n)
    }
    chosen = choose(file, names, ()) if names else []
    return list(map(str, chosen)) if len(chosen) < len(names) else []


def dataset_of(folder: Path) -> Dataset | None:
    """For a folder such as imagesTr."""
    if not FOLDER.fullmatch(folder.name):
        return None
    top, values, problem = folder.parent, [], None
    files = top / "splits_final.json", top.parent.parent / "nnUNet_preprocessed" / top.name / "splits_final.json"
    about, folds = _read(file := top / "dataset.json") or {}, next(filter(None, map(_read, files)), None)
    try:
        channels = {
            key.zfill(4): str(own) for key, own in (about.get("channel_names") or about.get("modality") or {}).items()
        }
        validation = frozenset(map(str, folds[0]["val"])) if folds else None
        try:
            values = _lesion_values(file, about.get("labels") or {})
        except UnclearMask as error:
            problem = str(error)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"dataset.json or splits_final.json in {top} is not as nnU-Net writes it: {error!r}") from error
    has_test = (top / "imagesTs").is_dir() and any((top / "imagesTs").iterdir())
    return Dataset(channels, values, problem, validation, has_test)
