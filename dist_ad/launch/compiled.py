"""Keeps what torch.compile has made in the run folder, since a requeued job may land on a node that has none of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_ad.errors import Interrupted
from dist_ad.files import replacing


def _graphs_so_far() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


@contextmanager
def kept_in(folder: Path, name: str, writes: bool) -> Iterator[None]:
    """One file, written whole: ranks that share PyTorch's own cache over a network trip over each other.

    It is written when the work is stopped, and removed when the work is finished.
    """
    import torch

    file, before = folder / f"{name}-{torch.__version__}.bin", _graphs_so_far()
    with suppress(FileNotFoundError):
        torch.compiler.load_cache_artifacts(file.read_bytes())
    try:
        yield
    except Interrupted:
        if writes and _graphs_so_far() > before and (artifacts := torch.compiler.save_cache_artifacts()):
            with replacing(file) as draft:
                draft.write_bytes(artifacts[0])
        raise
    if writes:
        file.unlink(missing_ok=True)
