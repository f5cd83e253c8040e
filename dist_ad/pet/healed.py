"""Keeps a run's healed sequences, so that variants which differ only in their score see the same samples."""

from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor

from dist_ad.models.folder import save_weights


def kept(file: Path, heal: Callable[[], Tensor]) -> Tensor:
    """The name of `file` stands for all that the sequences depend on. The first to ask for them heals them."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_name(f".{file.name}.lock")):
        if not file.is_file():
            save_weights(file, {"tokens": heal().to(torch.int16)})
    return load_file(file)["tokens"].long()
