"""Run by test_engines.py as one of several ranks: trains each kind of network under every engine."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import save_file

from dist_ad.bench.workloads import task_of
from dist_ad.distributed.world import joined
from dist_ad.launch.jobs import load_job
from dist_ad.oct.anatomy.roi import square_view
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.scan import BScan
from dist_ad.stage import StageContext
from dist_ad.train.loop import train
from tests.support import TINY, TINY_OCT

ENGINES = ("ddp", "zero1", "zero2", "zero3")
#: The interpreter is slow.
FUSED_ENGINES = ("ddp", "zero3") if os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") else ()
NETWORKS = ("pet_vqgan", "performer", "vqgan")


class Listed(list):
    def draw(self, draw):
        return self[draw.index]


def triplet(seed):
    anchor, positive = (square_view(BScan(phantom(seed + more, False)[0]), 32) for more in (0, 100))
    arrays = anchor | {"positive": positive["image"], "positive_roi": positive["roi"]}
    return {name: torch.from_numpy(values)[None] for name, values in arrays.items()}


def run(folder, network, engine, world, resume_from=None, *overrides):
    # Batches of 4 from 7 samples: steps cross epochs, and three ranks get unequal shares.
    job = load_job(
        *(TINY_OCT if network == "vqgan" else TINY), [f"engine={engine}", "checkpoints.every_steps=2", *overrides]
    )
    torch.manual_seed(0)
    if network == "performer":
        task, training = task_of(job, "performer"), job.performer.training
        samples = [{name: torch.randint(16, (96,)) for name in ("pet", "ct")} for _ in range(7)]
    elif network == "vqgan":
        task, training, samples = task_of(job, "vqgan", 5), job.vqgan.training, [triplet(seed) for seed in range(7)]
    else:
        task, training = task_of(job, "pet_vqgan"), job.pet_vqgan.training
        samples = [{"pet": torch.rand(16, 12, 32)} for _ in range(7)]
    if resume_from and world.is_main:
        shutil.copytree(resume_from / "checkpoints/step-000000002", folder / "checkpoints/step-000000002")
    world.barrier()
    context = StageContext(network, job, {}, folder, folder / "checkpoints", folder / "tensorboard", folder)
    train(context, task, training, Listed(samples), Listed(samples[:1]), seed=0)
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
                    if network == "performer" and engine in FUSED_ENGINES:
                        brief = "performer.training.batch_size=2", "performer.network.layers=1"
                        for kernels in ("torch", "fused"):
                            run(own / kernels, network, engine, world, None, *brief, f"runtime.kernels={kernels}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
