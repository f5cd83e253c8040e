"""Run by test_engines.py as one of several ranks: trains both kinds of network under every engine."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from dist_ad.distributed.world import joined
from dist_ad.pet.performer_task import PerformerTask
from dist_ad.pet.vqgan_task import VqganTask
from dist_ad.stage import StageContext
from dist_ad.train.loop import train
from tests.support import tiny_job

ENGINES = ("ddp", "zero1", "zero2", "zero3")
NETWORKS = ("pet_vqgan", "performer")


def run(folder, network, engine, world, resume_from=None, *overrides):
    # Batches of 4 from 7 samples: steps cross epochs, and three ranks get unequal shares.
    job = tiny_job(f"engine={engine}", "checkpoints.every_steps=2", *overrides)
    torch.manual_seed(0)
    if network == "performer":
        task, training = PerformerTask(job), job.performer.training
        samples = [{name: torch.randint(16, (96,)) for name in ("pet", "ct")} for _ in range(7)]
    else:
        task, training = VqganTask(job, "pet"), job.pet_vqgan.training
        samples = [{"pet": torch.rand(16, 12, 32)} for _ in range(7)]
    if resume_from and world.is_main:
        shutil.copytree(resume_from / "checkpoints/step-000000002", folder / "checkpoints/step-000000002")
    world.barrier()
    context = StageContext(network, job, {}, folder, folder / "checkpoints", folder / "tensorboard", folder)
    train(context, task, training, samples, samples[:1])
    world.barrier()
    save_file(dict(task.named_buffers()), folder / f"buffers-{world.rank}.safetensors")


def main(root):
    with joined(root, "cpu") as world:
        for network in NETWORKS:
            for engine in ENGINES:
                own = root / f"{network}-{engine}-{world.size}"
                # With two ranks there is accumulation as well.
                options = [f"{network}.training.micro_batch_size=1"] * (world.size == 2)
                run(own / "whole", network, engine, world, None, *options)
                run(own / "resumed", network, engine, world, own / "whole", *options)
                if world.size > 1:
                    other = f"{network}-{ENGINES[ENGINES.index(engine) - 1]}-{1 if world.size == 3 else 3}"
                    run(own / "moved", network, engine, world, root / other / "whole", *options)
                if world.size == 2:
                    lean = "runtime.precision=bf16", "runtime.activation_checkpointing=true"
                    run(own / "lean", network, engine, world, None, *lean)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
