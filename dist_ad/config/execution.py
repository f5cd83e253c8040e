"""The settings that say where and how a job runs. None of them is part of a stage's key."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from dist_ad.config.cluster import Resources, Site
from dist_ad.config.section import AbsolutePath, Section


class Runtime(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    #: auto is bf16 wherever the processor has instructions for it.
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    #: auto compiles on a GPU alone.
    compile: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool = False
    #: These two have not yet run on a GPU, so they are off.
    kernels: Literal["torch", "fused"] = "torch"
    cuda_graphs: bool = False

    def as_overrides(self) -> list[str]:
        return [f"runtime.{key}={value}" for key, value in self]


class Checkpoints(Section):
    every_minutes: PositiveFloat = 5
    every_steps: PositiveInt | None = None
    #: At least two, so that a damaged one has one to fall back on.
    keep: int = Field(5, ge=2)


class Logging(Section):
    every_steps: PositiveInt = 20
    #: How many times in a training to save, validate and draw pictures.
    validations: PositiveInt = 10
    validation_samples: PositiveInt = 4


class Execution(Section):
    run_dir: AbsolutePath
    #: auto, local, slurm, or a site profile's name or path.
    cluster: str = "auto"
    site: Site = Site()
    nodes: PositiveInt = 1
    ranks_per_node: PositiveInt = 1
    engine: Literal["ddp", "zero1", "zero2", "zero3"] = "ddp"
    #: How long ranks wait for one that hangs within a step.
    rank_timeout_minutes: PositiveFloat = 30
    runtime: Runtime = Runtime()
    checkpoints: Checkpoints = Checkpoints()
    logging: Logging = Logging()
    #: By the name of a stage, or "all".
    resources: dict[str, Resources] = {"all": Resources(cpus_per_rank=8, memory_gb_per_rank=32, minutes=720)}  # noqa: RUF012
