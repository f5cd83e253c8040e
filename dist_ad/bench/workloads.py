"""The timed work, as our jobs run it. Weights and inputs are random."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import torch
from torch import Tensor

from dist_ad.config.training import Training
from dist_ad.data.order import global_batch
from dist_ad.networks.runtime import Device
from dist_ad.oct.detectors.vqgan.settings import VqganJob
from dist_ad.pet.detectors.performer.healing import token_probabilities
from dist_ad.pet.detectors.performer.predictor import PerformerPredictor
from dist_ad.pet.detectors.performer.scoring import reconstruct, score_samples
from dist_ad.pet.detectors.performer.settings import PerformerJob
from dist_ad.pet.detectors.performer.vqgan import Vqgan3d
from dist_ad.pipeline.detector import JobSettings
from dist_ad.pipeline.job import stages
from dist_ad.stage import StageContext
from dist_ad.train.loop import build_engine, take_step
from dist_ad.train.stage import TrainingStage
from dist_ad.train.task import Batch, Task

#: About what a trained model marks.
MARKED_FRACTION = 0.07
TOTAL_STEPS = 1000


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    #: A shorter call that compiles and allocates the same.
    warm_up: Callable[[], object]
    #: For work that would take hours: `run` stands for this many calls.
    times: int = 1
    title: str = ""

    @classmethod
    def of(cls, run: Callable[[], object], times: int = 1, title: str = "") -> Self:
        return cls(run, run, times, title)


def _shape(job: PerformerJob) -> str:
    return "x".join(map(str, job.field_of_view.shape))


def _sequence(job: PerformerJob) -> str:
    return f"{math.prod(job.model.token_grid):,} tokens, {job.performer.network.layers} layers"


def random_tokens(job: PerformerJob, count: int, device: Device) -> Tensor:
    return torch.randint(job.pet_vqgan.network.codebook.codes, (count, *job.model.token_grid), device=device.place)


def random_volumes(job: PerformerJob, count: int, device: Device) -> Tensor:
    return torch.rand(count, *job.field_of_view.shape, device=device.place)


def scoring_work(job: PerformerJob, device: Device, decode: Callable[[Tensor], Tensor]) -> Work:
    """`decode` turns token grids into samples. The peer has no KDE of its own, so both sides use ours."""
    tokens = random_tokens(job, job.sampling.sequences, device)
    suv = job.intensity.suv_ceiling * random_volumes(job, 1, device)[0]

    @torch.no_grad()
    def run(sequences: int) -> None:
        with device.autocast():
            samples = decode(tokens[:sequences])
        samples = samples if sequences == len(tokens) else samples[:1].repeat(len(tokens), 1, 1)
        score_samples(samples, suv, job.score, job.intensity, device)

    title = f"{job.sampling.sequences}x{job.sampling.decodes} decodes + KDE, {_shape(job)}"
    return Work(lambda: run(len(tokens)), lambda: run(min(2, len(tokens))), title=title)


def score(job: PerformerJob, device: Device) -> Work:
    vqgan, decodes = device.prepare(Vqgan3d(job.pet_vqgan.network)).eval(), job.sampling.decodes
    return scoring_work(job, device, lambda tokens: reconstruct(vqgan, tokens, range(len(tokens)), decodes))


def _predictor_and_scan(job: PerformerJob, device: Device) -> tuple[PerformerPredictor, Tensor, Tensor]:
    suv, ct = random_volumes(job, 2, device)
    return PerformerPredictor(job.model).ready(device), job.intensity.suv_ceiling * suv, job.intensity.hu_limit * ct


@torch.no_grad()
def scan(job: PerformerJob, device: Device) -> Work:
    predictor, suv, ct = _predictor_and_scan(job, device)
    with device.autocast():
        below = float(token_probabilities(predictor.performer, *predictor.tokenise(suv, ct)).quantile(MARKED_FRACTION))

    @torch.no_grad()
    def run(sequences: int) -> None:
        predictor.sampling = job.sampling.model_copy(update={"mark_below": below, "sequences": sequences})
        predictor.score(suv, ct)

    title = f"One scan healed {job.sampling.sequences} times, {_shape(job)}, {_sequence(job)}"
    # The first whole run compiles what is left, and the median leaves it out.
    return Work(lambda: run(job.sampling.sequences), lambda: run(min(2, job.sampling.sequences)), title=title)


def tokenise(job: PerformerJob, device: Device) -> Work:
    predictor, suv, ct = _predictor_and_scan(job, device)
    run = torch.no_grad()(device.autocast()(lambda: predictor.tokenise(suv, ct)))
    return Work.of(run, title=f"Tokenise PET and CT, {_shape(job)}")


def task_of(job: JobSettings, name: str, total_steps: int = TOTAL_STEPS) -> Task:
    """As a job would train it, but without the inputs of a run."""
    context = StageContext(name, job, {}, Path(), Path(), Path(), Path())
    return cast(TrainingStage, stages(job)[name]).task(context, total_steps)


def _training(job: JobSettings, name: str, training: Training, batch: Batch, device: Device, title: str) -> Work:
    engine, steps = build_engine(job.engine, task_of(job, name), training, device, None), itertools.count()

    def run() -> dict[str, Tensor]:
        draws = global_batch(job.seed, training.batch_size, training.batch_size, step := next(steps))
        return take_step(engine, [(batch, draws)], step, TOTAL_STEPS)

    return Work.of(run, title=title)


def performer_step(job: PerformerJob, device: Device) -> Work:
    training = job.performer.training
    batch = {channel: random_tokens(job, training.batch_size, device).flatten(1) for channel in ("pet", "ct")}
    return _training(job, "performer", training, batch, device, f"Performer + CT training step, {_sequence(job)}")


def vqgan3d_step(job: PerformerJob, device: Device) -> Work:
    training = job.pet_vqgan.training
    batch = {"pet": random_volumes(job, training.batch_size, device).half()}
    kind = "VQ-GAN" if job.pet_vqgan.loss.adversarial else "VQ-VAE"
    title = f"3D {kind} training step, batch {training.batch_size}, {_shape(job)}"
    return _training(job, "pet_vqgan", training, batch, device, title)


def vqgan2d_step(job: VqganJob, device: Device) -> Work:
    side, training = job.vqgan.side, job.vqgan.training
    image, positive = torch.randint(256, (2, training.batch_size, 1, side, side), device=device.place).byte()
    roi = torch.zeros_like(image, dtype=torch.bool)
    roi[:, :, side // 3 : 2 * side // 3] = True
    batch = {"image": image, "roi": roi, "positive": positive, "positive_roi": roi}
    kind = "VQ-GAN" if job.vqgan.loss.adversarial else "encoder + decoder"
    title = f"2D {kind} training step, {training.batch_size} triplets of {side}x{side}"
    return _training(job, "vqgan", training, batch, device, title)
