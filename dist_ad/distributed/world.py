"""This process's place among the ranks. With one rank, every collective is a no-op."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dist_ad.errors import UserError

T = TypeVar("T")

#: Ranks wait this long for one that works alone, on sharding for example. A dead rank is noticed at once.
PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up over ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on some rank. It goes through the CPU, so it never waits for a GPU."""
        return [bool(count) for count in self.sum(torch.tensor(flags, dtype=torch.int32))]

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        if self.size == 1:
            return [value]
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(data)
        table = torch.full((self.size, int(self.sum(lengths).max())), 0, dtype=torch.uint8)
        table[self.rank, : len(data)] = data
        return [json.loads(row[:n].numpy().tobytes()) for row, n in zip(self.sum(table), lengths, strict=True)]

    def device(self, wanted: str = "auto") -> torch.device:
        if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise UserError("runtime.device is cuda, and PyTorch sees no GPU.")
        # A site shows each task either its own GPU or all of the node's.
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())


def current() -> World:
    if not dist.is_initialized():
        return World()
    return World(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def joined(wanted_device: str = "auto") -> Iterator[World]:
    """Join the ranks that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe, if there are several."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    device = World(local_rank=int(os.environ.get("LOCAL_RANK", 0))).device(wanted_device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    yield current()
    current().barrier()
    dist.destroy_process_group()
