"""The body of every training stage."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dist_ad.config.common import Training
from dist_ad.distributed import world
from dist_ad.errors import UserError
from dist_ad.files import seed_from
from dist_ad.models.description import WEIGHTS, read_description
from dist_ad.models.folder import load_weights, save_weights
from dist_ad.stage import StageContext
from dist_ad.train.loop import train
from dist_ad.train.task import Samples, Task


def fit(
    context: StageContext[Any], build: Callable[[], Task], training: Training, samples: Samples, validation: Samples
) -> None:
    job = context.settings
    torch.manual_seed(seed_from(job.seed, context.name))
    task = build()
    if job.init_from:
        if read_description(Path(job.init_from), job.job)["weights_digest"] != context.planned["init_from"]:
            raise UserError(f"init_from: {job.init_from} has changed since the launch. Launch again.")
        load_weights(task.network, Path(job.init_from, WEIGHTS), prefix=f"{context.name}.")
    weights = train(context, task, training, samples, validation)
    if world.current().is_main:
        save_weights(context.out / WEIGHTS, weights)
