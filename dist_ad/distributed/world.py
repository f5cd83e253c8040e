"""This process's place among the ranks. With one rank, every collective is a no-op."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_ad.distributed.launchers import end_meeting, find_rank
from dist_ad.errors import UserError

#: Between pieces of work, ranks wait this long for one that has more to do. A dead rank is noticed at once.
PATIENCE = timedelta(hours=24)
_LOST_RANK = re.compile(r"Connection (closed|reset)|Timed out waiting|Broken pipe|Read error|remote process exited")
#: Both go through the CPU, so they never wait for a GPU: one for use within a step, and one with PATIENCE. Nothing else
#: may hold them. Their threads end only with the last reference, and abort a process that exits while they still work.
_groups: dict[str, Any] = {}


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def part_of[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def spans(self, count: int) -> list[slice]:
        """`count` things in even, consecutive parts: one for each rank."""
        return [slice(count * rank // self.size, count * (rank + 1) // self.size) for rank in range(self.size)]

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up over ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def transpose(self, rows: Tensor, row_count: int, columns: Sequence[slice]) -> Tensor:
        """From this rank's span of the rows with every column, to every row with this rank's `columns`."""
        if self.size == 1:
            return rows
        parts = [rows[..., span] for span in columns]
        result = rows.new_empty(row_count, *parts[self.rank].shape[1:])
        incoming = [result[span].numel() for span in self.spans(row_count)]
        outgoing = torch.cat([part.flatten() for part in parts])
        dist.all_to_all_single(result.view(-1), outgoing, incoming, [part.numel() for part in parts])
        return result

    def start_vote(self, flags: Callable[[], list[bool]]) -> Callable[[], list[bool]]:
        """Call the result to learn whether each flag is set on some rank. Work done in between hides the exchange."""
        if self.size == 1:
            return flags
        counts = torch.tensor(flags(), dtype=torch.int32)
        exchange = dist.all_reduce(counts, group=_groups["prompt"], async_op=True)

        def result() -> list[bool]:
            exchange.wait()
            return counts.bool().tolist()

        return result

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank, however long they take to get here."""
        if self.size == 1:
            return [value]
        texts = [""] * self.size
        dist.all_gather_object(texts, json.dumps(value), group=_groups["patient"])
        return list(map(json.loads, texts))

    def barrier(self) -> None:
        self.gather(None)

    def device(self, wanted: str = "auto") -> torch.device:
        if wanted == "cpu":
            return torch.device("cpu")
        if not torch.cuda.is_available():
            given_a_gpu = os.environ.get("SLURM_STEP_GPUS") and Path("/dev/nvidiactl").exists()
            if wanted == "cuda" or given_a_gpu:
                raise UserError("PyTorch sees no GPU. Check that its CUDA suits the driver, or set runtime.device=cpu.")
            return torch.device("cpu")
        # A site shows each task either its own GPU or all of the node's.
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())


ALONE = World()
_current = ALONE


def current() -> World:
    return _current


@contextmanager
def joined(meeting_folder: Path, wanted_device: str = "auto", timeout_minutes: float = 30) -> Iterator[World]:
    """Join the other ranks that a launcher started, if there are any."""
    global _current
    if threads := find_rank(meeting_folder):
        torch.set_num_threads(threads)
    rank, size, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    if size <= 1:
        yield ALONE
        return
    device, timeout = World(local_rank=local_rank).device(wanted_device), timedelta(minutes=timeout_minutes)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        for name, limit in (("prompt", timeout), ("patient", PATIENCE)):
            _groups[name] = dist.new_group(backend="gloo", timeout=limit)
        end_meeting(meeting_folder)
        _current = World(rank, size, local_rank)
        if device.type == "cuda":
            gpus = _current.gather(str(torch.cuda.get_device_properties(device).uuid))
            if len(set(gpus)) < size:
                raise UserError(f"{size} ranks have {len(set(gpus))} GPU(s) among them. Start one rank for each GPU.")
        yield _current
        _current.barrier()
        _groups.clear()
        dist.destroy_process_group()
    except RuntimeError as error:
        if _LOST_RANK.search(str(error)):
            raise UserError(f"Rank {rank} lost contact with another rank, which has died or hangs.") from error
        raise
    finally:
        _current = ALONE
