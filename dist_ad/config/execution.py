"""The settings that say where and how a job runs. None of them is part of a stage's key."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_ad.config.section import AbsolutePath, Section

#: A line break would end an #SBATCH line, and what followed would run as a command.
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]


class Site(Section):
    partition: Line | None = None
    #: For stages that use no GPU, which then leave out the constraint too.
    cpu_partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    constraint: Line | None = None
    modules: tuple[Line, ...] = ()
    #: auto is gres where the partition has GPUs, and otherwise none.
    gpu_request: Literal["auto", "gres", "gpus-per-node", "none"] = "auto"
    gpu_type: Line | None = None
    #: Some sites ban --mem.
    request_memory: bool = True
    #: The longest job allowed, where it is under the partition's own limit.
    max_minutes: PositiveInt | None = None
    #: How long before the time limit a job saves and requeues itself.
    warning_seconds: PositiveInt = 120
    max_requeues: NonNegativeInt = 1000
    #: The interface between nodes, such as ib0, where the libraries choose the wrong one.
    network_interface: Line | None = None
    #: Further sbatch options, each as "name" or "name=value".
    sbatch_options: tuple[Annotated[str, Field(pattern=r"^(--)?[a-z][a-z-]*(=[^\x00-\x1f]*)?$")], ...] = ()


class Resources(Section):
    """null takes the value from resources.all, and failing that from the job's own `nodes` and `ranks_per_node`."""

    nodes: PositiveInt | None = None
    ranks_per_node: PositiveInt | None = None
    cpus_per_rank: PositiveInt | None = None
    memory_gb_per_rank: PositiveFloat | None = None
    minutes: PositiveInt | None = None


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
