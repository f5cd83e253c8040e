"""Checkpoints: written in the background, renamed into place, checked before they are trusted, and averaged."""

import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Self

from safetensors.torch import load, save
from torch import nn

from dist_ad.config.execution import Checkpoints
from dist_ad.distributed.threads import helpers
from dist_ad.distributed.world import World
from dist_ad.errors import UserError, log
from dist_ad.files import check_format, digest_path, discard, read_json, remove_drafts, replacing, write_json
from dist_ad.networks.weights import save_weights
from dist_ad.train.engine import NETWORK, State, part_of

FORMAT_VERSION = 1
STATE = "state.safetensors"
ABOUT = "checkpoint.json"


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-{'[0-9]' * 9}"), reverse=True)


def intact_checkpoints(folder: Path) -> Iterator[tuple[int, State]]:
    """Each step and its state, newest first."""
    for path in _saved(folder):
        try:
            record = read_json(path / ABOUT)
        except (UserError, FileNotFoundError):
            record = None
        if record:
            check_format(str(path), record.get("format_version"), FORMAT_VERSION)
        if record and record.get("digest") == digest_path(path / STATE):
            # Read, not mapped: on NFS, a mapped file could not be pruned later.
            yield record["step"], load((path / STATE).read_bytes())
        else:
            log.warning(f"The checkpoint {path} is damaged; falling back to the one before.")


def newest_checkpoint(folder: Path) -> tuple[int, State] | None:
    newest = next(intact_checkpoints(folder), None)
    if newest is None and _saved(folder):
        raise UserError(f"Every checkpoint in {folder} is damaged. Restore one, or delete the folder to train anew.")
    return newest


class CheckpointWriter:
    """Rank 0 writes in a thread, so training pays only for the copy of its state."""

    def __init__(self, folder: Path, settings: Checkpoints, world: World) -> None:
        self.folder, self.settings, self.world = folder, settings, world
        self._thread = helpers(1)
        self._writing: Future[None] | None = None
        self._last_save = time.monotonic()

    def __enter__(self) -> Self:
        if self.world.is_main:
            remove_drafts(self.folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._wait()

    def is_overdue(self) -> bool:
        """Raises if the last write has failed."""
        if self._writing and self._writing.done():
            self._wait()
        return time.monotonic() - self._last_save > 60 * self.settings.every_minutes

    def save(self, step: int, state: State) -> None:
        self._wait()
        self._last_save = time.monotonic()
        if self.world.is_main:
            self._writing = self._thread.submit(self._write, step, state)

    def _wait(self) -> None:
        if writing := self._writing:
            self._writing = None
            writing.result()

    def _write(self, step: int, state: State) -> None:
        if broken := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
            raise non_finite(f"'{broken[0]}'", step, self.folder)
        target = self.folder / f"step-{step:09d}"
        with replacing(target) as draft:
            save_weights(draft / STATE, state)
            record = {"format_version": FORMAT_VERSION, "step": step, "digest": digest_path(draft / STATE)}
            write_json(draft / ABOUT, record)
        # Any later one is damaged, or training would have resumed from it: it must not count as kept.
        for old in [path for path in _saved(self.folder) if path <= target][self.settings.keep :]:
            with suppress(OSError):  # Another process may be reading it.
                discard(old)


def non_finite(what: str, step: int, folder: Path) -> UserError:
    return UserError(
        f"Training stopped: {what} is not finite at step {step}. Checkpoints in {folder} are from before that. "
        "Lower the learning rate, or set runtime.precision=fp32."
    )


def average_checkpoints(network: nn.Module, folder: Path, count: int) -> list[int]:
    """Fill `network` with the mean of its last `count` checkpoints, and return their steps.

    Buffers come from the newest alone: the mean of two codebooks, or of two draws of random features, is neither.
    """
    newest = {step: part_of(state, NETWORK) for step, state in islice(intact_checkpoints(folder), count)}
    if len(newest) < count:
        raise UserError(f"{folder} holds {len(newest)} intact checkpoint(s), not {count}. See checkpoints.keep.")
    states = list(newest.values())
    means = {name: sum(state[name].double() for state in states) / count for name, _ in network.named_parameters()}
    network.load_state_dict(states[0] | means)
    return sorted(newest)


def weights_digest(weights: State) -> str:
    return hashlib.sha256(save({name: tensor.contiguous() for name, tensor in weights.items()})).hexdigest()
