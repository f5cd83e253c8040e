"""TensorBoard, written by rank 0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor

from dist_ad.distributed.world import ALONE, World
from dist_ad.train.task import PICTURE


def memory_gib(place: torch.device) -> float:
    used = torch.cuda.max_memory_allocated(place) if place.type == "cuda" else psutil.Process().memory_info().rss
    return used / 2**30


class Board:
    def __init__(self, folder: Path, world: World = ALONE, first_step: int | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(folder, purge_step=first_step, flush_secs=20) if world.is_main else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()

    def write(self, step: int, values: Mapping[str, float | Tensor]) -> None:
        for name, value in values.items() if self._writer else ():
            assert self._writer
            if PICTURE in name:
                self._writer.add_image(name, torch.as_tensor(value).float().clamp(0, 1).cpu(), step, dataformats="HW")
            else:
                self._writer.add_scalar(name, float(value), step)
