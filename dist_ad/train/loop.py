"""The one training loop. It knows no model."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dist_ad.config.common import Training
from dist_ad.data.order import Draw, global_batch, micro_batches
from dist_ad.distributed import stop, world
from dist_ad.errors import Interrupted
from dist_ad.files import seed_from
from dist_ad.models.runtime import Device
from dist_ad.progress import Progress
from dist_ad.stage import StageContext
from dist_ad.train.board import Board, memory_gib
from dist_ad.train.checkpoints import CheckpointWriter, newest_checkpoint, non_finite
from dist_ad.train.engine import WEIGHTS, Engine, State, part_of
from dist_ad.train.feed import Feed, MicroBatches, load_batch
from dist_ad.train.task import LOSS, PICTURE, Samples, Task

log = logging.getLogger(__name__)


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


def _means(steps: list[dict[str, Tensor]], ranks: world.World) -> dict[str, float]:
    """The only place where the loop waits for the device."""
    table = torch.stack([torch.stack(list(measures.values())) for measures in steps])
    return dict(zip(steps[0], ranks.sum(table.mean(0)).tolist(), strict=True))


def _validate(engine: Engine, samples: Samples, most: int) -> Mapping[str, Tensor]:
    results = []
    for index in range(min(most, len(samples))):
        draws = [Draw(index, seed_from("validation", index))]
        results.append(engine.evaluate(load_batch(samples, draws, engine.device.place), draws))
    return {
        f"validation/{name}": first if name.startswith(PICTURE) else torch.cat([r[name] for r in results]).mean()
        for name, first in results[0].items()
    }


def train(context: StageContext[Any], task: Task, training: Training, samples: Samples, validation: Samples) -> State:
    """Train from the newest checkpoint to the last step, and return the weights of `task.network`."""
    settings, ranks = context.settings, world.current()
    device = Device.choose(settings.runtime)
    engine = Engine(device.prepare(task), training, device, ranks)
    total, first, state = training.total_steps(len(samples)), 0, None
    if newest := newest_checkpoint(context.checkpoints):
        first, state = newest
        engine.load(state, first)
        log.info(f"{context.name}: resuming after step {first}")
    log.info(f"{context.name}: {total} steps of batch {training.batch_size} from {len(samples)} samples ({device})")
    if ranks.size > training.batch_size:
        log.warning(f"{context.name}: a batch of {training.batch_size} leaves some of the {ranks.size} ranks idle.")

    seed = seed_from(settings.seed, context.name)
    batches = (global_batch(seed, len(samples), training.batch_size, step) for step in range(first, total))
    shares = (micro_batches(batch, ranks.rank, ranks.size, training.micro_batch_size) for batch in batches)
    feed = Feed(samples, shares, device.place)
    writer = CheckpointWriter(context.checkpoints, settings.checkpoints.keep) if ranks.is_main else None
    validate_every = -(-total // settings.logging.validations)
    unlogged: list[dict[str, Tensor]] = []
    last_log = last_save = time.monotonic()

    with (
        Board(context.tensorboard, ranks, first + 1) as board,
        Progress(context.name, total, first, visible=ranks.is_main) as progress,
    ):
        for step, parts in enumerate(feed, first + 1):
            unlogged.append(take_step(engine, parts, step - 1, total))
            overdue = time.monotonic() - last_save > 60 * settings.checkpoints.every_minutes
            stopping, overdue = ranks.any(stop.requested.is_set(), overdue)
            saving = stopping or overdue or step == total or step % (settings.checkpoints.every_steps or total) == 0
            note = None
            if saving or step % settings.logging.every_steps == 0:
                means, seconds = _means(unlogged, ranks), time.monotonic() - last_log
                if not math.isfinite(means[LOSS]):
                    raise non_finite("the loss", step, context.checkpoints)
                speeds = {
                    "speed/samples_per_second": len(unlogged) * training.batch_size / seconds,
                    "speed/share_waiting_for_data": feed.seconds_waited / seconds,
                    "memory/gib": memory_gib(device.place),
                    "learning_rate": learning_rate(training, step - 1, total),
                }
                board.write(step, means | speeds)
                unlogged, last_log, feed.seconds_waited, note = [], time.monotonic(), 0.0, f"loss {means[LOSS]:.4g}"
            if saving:
                state, last_save = engine.state(), time.monotonic()
            if writer:
                writer.save(step, state) if saving and state else writer.raise_if_failed()
            if step % validate_every == 0 or step == total:
                board.write(step, _validate(engine, validation, settings.logging.validation_samples))
            progress.advance(note)
            if stopping:
                break
    if writer:
        writer.wait()
    ranks.barrier()
    if progress.done < total:
        log.info(f"{context.name}: saved step {progress.done}")
        raise Interrupted
    assert state is not None
    return part_of(state, f"{WEIGHTS}network.")
