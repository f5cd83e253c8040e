"""What a SLURM site requires, and what each stage asks of it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dist_ad.config.section import Section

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
