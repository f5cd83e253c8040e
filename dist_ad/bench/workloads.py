"""The timed work, as our jobs run it. Weights and inputs are random."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from dist_ad.config.pet import PetJob
from dist_ad.data.order import Draw
from dist_ad.distributed.world import ALONE
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan3d import Vqgan3d
from dist_ad.pet.performer_task import PerformerTask
from dist_ad.pet.scoring import reconstruct, score_samples
from dist_ad.train.engine import Engine
from dist_ad.train.loop import take_step


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    #: A shorter call that compiles and allocates the same.
    warm_up: Callable[[], object]


def random_tokens(job: PetJob, count: int, device: Device) -> torch.Tensor:
    return torch.randint(job.pet_vqgan.network.codebook.codes, (count, *job.detector.token_grid), device=device.place)


def scoring_work(job: PetJob, device: Device, decode: Callable[[torch.Tensor], torch.Tensor]) -> Work:
    """`decode` turns token grids into samples. The peer has no KDE of its own, so both sides use ours."""
    tokens = random_tokens(job, job.sampling.sequences, device)
    suv = job.intensity.suv_ceiling * torch.rand(job.field_of_view.shape, device=device.place)

    @torch.no_grad()
    def run(sequences: int) -> None:
        with device.autocast():
            samples = decode(tokens[:sequences])
        samples = samples if sequences == len(tokens) else samples[:1].repeat(len(tokens), 1, 1)
        score_samples(samples, suv, job.score, job.intensity, device)

    return Work(lambda: run(len(tokens)), lambda: run(min(2, len(tokens))))


def score(job: PetJob, device: Device) -> Work:
    vqgan = device.prepare(Vqgan3d(job.pet_vqgan.network)).eval()
    return scoring_work(
        job, device, lambda tokens: reconstruct(vqgan, tokens, range(len(tokens)), job.sampling.decodes)
    )


def performer_step(job: PetJob, device: Device) -> Work:
    engine = Engine(device.prepare(PerformerTask(job)), job.performer.training, device, ALONE)
    batch = {modality: random_tokens(job, 1, device).flatten(1) for modality in ("pet", "ct")}
    steps = itertools.count()

    def run() -> None:
        take_step(engine, [(batch, [Draw(0, 0)])], next(steps), total_steps=1000)

    return Work(run, run)


def describe_score(job: PetJob) -> str:
    return (
        f"{job.sampling.sequences}x{job.sampling.decodes} decodes + KDE, {'x'.join(map(str, job.field_of_view.shape))}"
    )


def describe_performer_step(job: PetJob) -> str:
    tokens = math.prod(job.detector.token_grid)
    return f"Performer + CT training step, {tokens:,} tokens, {job.performer.network.layers} layers"
