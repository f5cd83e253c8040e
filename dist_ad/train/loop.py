"""The one training loop. It knows no model."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dist_ad.config.training import Training
from dist_ad.data.order import Draw, global_batch, micro_batches
from dist_ad.distributed import stop, world
from dist_ad.errors import Interrupted, UserError, log
from dist_ad.files import seed_from
from dist_ad.networks.runtime import Device
from dist_ad.progress import Progress
from dist_ad.stage import StageContext
from dist_ad.train.board import Board, memory_gib
from dist_ad.train.checkpoints import CheckpointWriter, newest_checkpoint, non_finite
from dist_ad.train.engine import NETWORK, Engine, State, part_of
from dist_ad.train.feed import Feed, MicroBatches, load_batch
from dist_ad.train.task import LOSS, PICTURE, Samples, Task
from dist_ad.train.zero import ZeroEngine


def learning_rate(training: Training, step: int, total_steps: int) -> float:
    first, last = training.learning_rate, min(training.final_learning_rate, training.learning_rate)
    done = step / max(total_steps - 1, 1)
    if training.schedule == "cosine":
        rate = last + (first - last) * (1 + math.cos(math.pi * done)) / 2
    else:
        rate = first * (last / first) ** done
    return rate * min(1, (step + 1) / (training.warmup_steps + 1))


def take_step(engine: Engine, parts: MicroBatches, step: int, total_steps: int) -> dict[str, Tensor]:
    """One update. The measures are this rank's part: their sum over ranks describes the global batch."""
    engine.set_learning_rate(learning_rate(engine.training, step, total_steps))
    engine.task.start_step(step)
    measures: dict[str, Any] = defaultdict(float)
    for number, (batch, draws) in enumerate(parts, 1):
        for name, value in engine.train_on(batch, draws, ends_step=number == len(parts)).items():
            measures[name] = measures[name] + value.detach()
    shared = engine.task.finish_step(step, total_steps, engine.world)
    return dict(measures) | {name: value / engine.world.size for name, value in shared.items()}


def _validate(engine: Engine, samples: Samples, most: int) -> Mapping[str, Tensor]:
    results = []
    for index in range(min(most, len(samples))):
        draws = [Draw(index, seed_from("validation", index))]
        results.append(engine.evaluate(load_batch(samples, draws, engine.device.place), draws))
    means = {
        f"validation/{name}": first if name.startswith(PICTURE) else torch.cat([r[name] for r in results]).nanmean()
        for name, first in results[0].items()
    }
    return {name: value for name, value in means.items() if not value.isnan().all()}


def build_engine(name: str, task: Task, training: Training, device: Device, resume: tuple[int, State] | None) -> Engine:
    if name != "ddp":
        # DeepSpeed frees gradients as it goes, and ZeRO-3's hooks on every layer break each compiled graph into pieces.
        device = replace(device, graphs=False, compile=device.compile and name != "zero3")
    arguments = device.prepare(task, training=True), training, device, world.current(), resume
    return Engine(*arguments) if name == "ddp" else ZeroEngine(int(name.removeprefix("zero")), *arguments)


class _Meter:
    """Gathers each step's measures without waiting for the device, and writes their means now and then."""

    def __init__(self, engine: Engine, feed: Feed, board: Board) -> None:
        self.engine, self.feed, self.board = engine, feed, board
        self.steps: list[dict[str, Tensor]] = []
        self._since = time.monotonic()

    def write(self, step: int, rate: float) -> float:
        """Returns the mean loss."""
        table = torch.stack([torch.stack(list(measures.values())) for measures in self.steps])
        means = dict(zip(self.steps[0], self.engine.world.sum(table.mean(0)).tolist(), strict=True))
        seconds = time.monotonic() - self._since
        speeds = {
            "speed/samples_per_second": len(self.steps) * self.engine.training.batch_size / seconds,
            "speed/fraction_waiting_for_data": self.feed.seconds_waited / seconds,
            "memory/gib": memory_gib(self.engine.device.place),
        }
        self.board.write(step, means | speeds | {"learning_rate": rate})
        self.steps, self._since, self.feed.seconds_waited = [], time.monotonic(), 0.0
        return means[LOSS]


def train(
    context: StageContext, task: Task, training: Training, samples: Samples, validation: Samples, seed: int
) -> State:
    """Train from the newest checkpoint to the last step. Rank 0 gets the weights of `task.network`."""
    settings, ranks = context.execution, world.current()
    device, resume = Device.choose(settings.runtime), newest_checkpoint(context.checkpoints)
    total, (first, state) = training.total_steps(len(samples)), resume or (0, {})
    if len(set(ranks.gather(first))) > 1:
        raise UserError(f"The ranks see different checkpoints in {context.checkpoints}. All nodes must share it.")
    engine = build_engine(settings.engine, task, training, device, resume)
    how = f"{engine.device}, {ranks.size} rank(s), {settings.engine}"
    log.info(f"{context.name}: {total} steps of batch {training.batch_size} from {len(samples)} samples ({how})")
    if resume:
        log.info(f"{context.name}: resuming after step {first}")

    batches = (global_batch(seed, len(samples), training.batch_size, step) for step in range(first, total))
    parts_of_steps = (micro_batches(batch, ranks.rank, ranks.size, training.micro_batch_size) for batch in batches)
    feed, validate_every = Feed(samples, parts_of_steps, device.place), -(-total // settings.logging.validations)
    with (
        Board(context.tensorboard, ranks, first + 1) as board,
        CheckpointWriter(context.checkpoints, settings.checkpoints, ranks) as writer,
        Progress(context.name, total, first, visible=ranks.is_main) as progress,
    ):
        meter = _Meter(engine, feed, board)
        for step, parts in enumerate(feed, first + 1):
            vote = ranks.start_vote(lambda: [stop.requested.is_set(), writer.is_overdue()])
            meter.steps.append(take_step(engine, parts, step - 1, total))
            stopping, overdue = vote()
            due = overdue or step % (settings.checkpoints.every_steps or total) == 0
            validating = step % validate_every == 0 or step == total
            saving, note = stopping or due or validating, None
            if saving or step % settings.logging.every_steps == 0:
                loss = meter.write(step, learning_rate(training, step - 1, total))
                if not math.isfinite(loss):
                    raise non_finite("the loss", step, context.checkpoints)
                note = f"loss {loss:.4g}"
            if saving:
                writer.save(step, state := engine.state())
            progress.advance(note)
            if stopping:
                break
            if validating:
                board.write(step, _validate(engine, validation, settings.logging.validation_samples))
    if progress.done < total:
        log.info(f"{context.name}: saved step {progress.done}")
        raise Interrupted
    return part_of(state, NETWORK)
