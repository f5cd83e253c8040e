"""Keeps what torch.compile has made in the run folder, since a requeued job may land on a node that has none of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dist_ad.errors import Interrupted
from dist_ad.files import replacing


def _save(file: Path) -> None:
    import torch

    if "torch._inductor.codecache" in sys.modules and (artifacts := torch.compiler.save_cache_artifacts()):
        with replacing(file) as draft:
            draft.write_bytes(artifacts[0])


@contextmanager
def kept_in(folder: Path, stage: str, writes: bool) -> Iterator[None]:
    """One file a stage, written whole: ranks that share PyTorch's own cache over a network trip over each other."""
    import torch

    file = folder / f"{stage}-{torch.__version__}.bin"
    if file.is_file():
        torch.compiler.load_cache_artifacts(file.read_bytes())
    try:
        yield
    except Interrupted:
        if writes:
            _save(file)
        raise
    if writes:
        _save(file)
