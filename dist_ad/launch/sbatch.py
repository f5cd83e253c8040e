"""What each stage asks of SLURM, as the parameters of submitit's executor."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from submitit import SlurmExecutor

from dist_ad.config.execution import Execution
from dist_ad.errors import UserError
from dist_ad.launch import queue
from dist_ad.launch.run_folder import PlannedStage

WARNING_VARIABLE = "DIST_AD_WARNING_SECONDS"


class Executor(SlurmExecutor):
    def __init__(self, folder: Path, parameters: dict[str, Any]) -> None:
        if odd := re.search(r"[\x00-\x1f%\\]", str(folder)):
            raise UserError(f"run_dir holds {odd[0]!r}, which SLURM cannot take in the name of a log. Choose another.")
        # The worker decides when to requeue; -P keeps the working folder, which may hold newer code, off the path.
        super().__init__(folder, max_num_timeout=sys.maxsize, python=f"{shlex.quote(sys.executable)} -P")
        self.update_parameters(**parameters)

    @classmethod
    def affinity(cls) -> int:
        """Lets a dry run print the scripts where SLURM is not installed."""
        return 1

    def script(self, tasks: int) -> str:
        parameters = self.parameters
        self.parameters = parameters | ({"map_count": tasks} if tasks > 1 else {})
        text = self._make_submission_file_text(self._submitit_command_str, "")
        self.parameters = parameters
        return text


def resources(job: Execution, stage: PlannedStage) -> dict[str, Any]:
    chosen: dict[str, Any] = {"nodes": job.nodes, "ranks_per_node": job.ranks_per_node}
    for layer in (job.resources[name] for name in ("all", stage.name) if name in job.resources):
        chosen |= layer.model_dump(exclude_none=True)
    return chosen if stage.parallel else chosen | {"nodes": 1, "ranks_per_node": 1}


def _setup(job: Execution, code: Path, threads: int | None) -> list[str]:
    exports = {"PYTHONPATH": f'{shlex.quote(str(code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'}
    if threads:
        exports["OMP_NUM_THREADS"] = str(threads)
    if interface := job.site.network_interface:
        exports |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), shlex.quote(interface))
    modules = [f"module load {shlex.quote(module)} || exit" for module in job.site.modules]
    return [*modules, *(f"export {name}={value}" for name, value in exports.items())]


def parameters(
    variants: Sequence[Execution], stage: PlannedStage, root: Path, code: Path, tag: str, dependency: str | None
) -> dict[str, Any]:
    """The tasks of an array share one request, so it is the largest that any of `variants` makes."""
    job, site, wanted = variants[0], variants[0].site, resources(variants[0], stage)
    for variant in variants:
        wanted |= {key: max(value, wanted.get(key, 0)) for key, value in resources(variant, stage).items()}
    ranks, cpus = wanted["ranks_per_node"], wanted.get("cpus_per_rank")
    wants_gpu = (stage.parallel or stage.uses_device) and job.runtime.device != "cpu" and site.gpu_request != "none"
    elsewhere = not wants_gpu and site.cpu_partition
    name = site.cpu_partition if elsewhere else site.partition or os.environ.get("SBATCH_PARTITION")
    partition = queue.partition(name) if queue.is_set_up() else queue.Partition()
    minutes = min(filter(None, [wanted.get("minutes", 60), site.max_minutes, partition.max_minutes]))
    # SLURM may warn up to a minute early, and a job that is warned as it starts would never get on.
    warning_seconds = min(site.warning_seconds, max(1, (minutes - 1) * 30))
    chosen = {
        "job_name": f"{root.name}-{stage.name}",
        "comment": tag,
        "partition": name,
        "account": site.account or os.environ.get("SBATCH_ACCOUNT"),
        "qos": site.qos or os.environ.get("SBATCH_QOS"),
        "constraint": None if elsewhere else site.constraint,
        "nodes": wanted["nodes"],
        "ntasks_per_node": ranks,
        "cpus_per_task": cpus,
        "time": minutes,
        "signal_delay_s": warning_seconds,
        "dependency": dependency,
        "wckey": None,
        "stderr_to_stdout": True,
        "setup": [*_setup(job, code, cpus), f"export {WARNING_VARIABLE}={warning_seconds}"],
        # Some versions of srun do not inherit the job's CPUs, nor, at some sites, its environment.
        "srun_args": ["--kill-on-bad-exit=1", "--export=ALL", *([f"--cpus-per-task={cpus}"] if cpus else [])],
    }
    if site.request_memory and "memory_gb_per_rank" in wanted:
        chosen["mem"] = f"{math.ceil(wanted['memory_gb_per_rank'] * ranks * 1024)}M"
    if wants_gpu and (site.gpu_request != "auto" or partition.has_gpus or job.runtime.device == "cuda"):
        gpus = ":".join(filter(None, [site.gpu_type, str(ranks)]))
        chosen |= {"gpus_per_node": gpus} if site.gpu_request == "gpus-per-node" else {"gres": f"gpu:{gpus}"}
    elif wants_gpu and partition.others_with_gpus:
        raise UserError(
            f"The partition for {stage.name} has no GPUs. Set site.partition to one that has "
            f"({', '.join(partition.others_with_gpus)}), or runtime.device=cpu."
        )
    # Without the first, the child of a failed stage would wait in the queue for ever.
    further: dict[str, Any] = {"kill-on-invalid-dep": "yes", "requeue": True}
    for option in site.sbatch_options:
        key, equals, value = option.removeprefix("--").partition("=")
        if key in ("comment", "dependency", "array", "signal", "output"):
            raise UserError(f"site.sbatch_options: dist_ad sets --{key} itself.")
        if key in ("clusters", "cluster"):
            raise UserError("site.sbatch_options: set SLURM_CLUSTERS instead, which status and cancel follow too.")
        further[key] = value if equals else True
    return chosen | {"additional_parameters": further}
