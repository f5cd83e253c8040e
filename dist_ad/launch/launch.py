"""`dist-ad launch`: check everything that can be checked, then run or queue what is not finished."""

import shlex
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from dist_ad.config.data import PHANTOMS
from dist_ad.config.layers import flatten
from dist_ad.errors import UserError, log
from dist_ad.launch import queue, sbatch, slurm
from dist_ad.launch.jobs import load_variants
from dist_ad.launch.local import run_locally
from dist_ad.launch.plan import Plan
from dist_ad.launch.records import Records
from dist_ad.launch.status import status, table
from dist_ad.pipeline.description import read_description
from dist_ad.pipeline.detector import JobSettings

#: Waiting asks the scheduler this often at first, and ever less often.
POLL_SECONDS = (1, 30)


def _check_inputs(job: JobSettings) -> None:
    for key, source in (("source", job.data.source), ("external", job.data.external)):
        if source not in (None, PHANTOMS) and Path(job.run_dir).resolve().is_relative_to(Path(str(source)).resolve()):
            raise UserError(f"run_dir lies inside data.{key} ({source}). Choose a folder outside it.")
    if not job.init_from:
        return
    if (model := Path(job.init_from)).resolve() == Path(job.run_dir, "model").resolve():
        raise UserError("init_from is this run's own model, which the run would replace. Give another run_dir.")
    if (description := read_description(model))["kind"] != job.job:
        raise UserError(f"init_from: {model} holds a model of kind {description['kind']}, and {job.job} is needed.")
    theirs = flatten(description["settings"])
    for key, value in flatten(job.model.model_dump(mode="json")).items():
        if key.endswith(job.model.fixed_by_weights) and theirs.get(key, value) != value:
            raise UserError(f"init_from: the model's {key} is {theirs[key]}, and this job sets {value}.")


def _check(plan: Plan, on_slurm: bool) -> None:
    settings = plan.execution
    if on_slurm and not queue.is_set_up():
        raise UserError(f"cluster={settings.cluster} needs SLURM, and none is set up here. Try cluster=local.")
    if settings.nodes > 1 and not on_slurm:
        raise UserError(f"nodes={settings.nodes} needs SLURM. On one machine, use ranks_per_node.")
    if settings.engine != "ddp" and not find_spec("deepspeed"):
        raise UserError(f"engine={settings.engine} needs DeepSpeed: install the 'deepspeed' extra.")
    for twins in (unit for unit in plan.units.values() if unit.stage.name == "report" and unit.runs[1:]):
        log.warning(f"{' and '.join(run.root.name for run in twins.runs)} differ in no setting that a stage uses.")
    for units in plan.to_do().values():
        for unit in units:
            # Locally the first stage starts at once, and checks its own input.
            if on_slurm or unit.stage.needs:
                unit.runs[0].work(unit.stage).check()
        stage, resources = units[0].stage, sbatch.resources(units[0].runs[0].execution, units[0].stage)
        ranks = resources["nodes"] * resources["ranks_per_node"] if on_slurm else settings.ranks_per_node
        if stage.batch_size and ranks > stage.batch_size:
            log.warning(
                f"{stage.name} has {ranks} ranks for a batch of {stage.batch_size}, so some will idle. "
                f"Raise its training.batch_size, or lower resources.{stage.name}.nodes and .ranks_per_node."
            )


def _print_plan(plan: Plan, on_slurm: bool) -> None:
    print(f"Run folder: {plan.root}")
    for unit in plan.units.values():
        after = f"after {', '.join(unit.stage.parents)}" if unit.parents else ""
        print(f"  {plan.title(unit):<10} {'finished' if unit.is_done else 'to do':<9} {after}".rstrip())
    for name, script in slurm.scripts(plan).items() if on_slurm else ():
        print(f"\n===== {name} =====\n{script}")


def _wait(plan: Plan, records: Records) -> None:
    started, live = time.monotonic(), True
    seen: dict[str, str] = {}
    while live:
        time.sleep(min(POLL_SECONDS[1], POLL_SECONDS[0] + (time.monotonic() - started) / 100))
        live = bool(records.live_jobs())
        rows = status(plan.root)
        for row in rows:
            if seen.get(row.title, "queued") != row.state:
                log.info(f"{row.title}: {row.state}")
            seen[row.title] = row.state
    if any(row.state != "finished" for row in rows):
        raise UserError(f"The run did not finish. Launch it again to carry on.\n{table(rows)}")


def launch(job: str, overrides: Sequence[str], dry_run: bool = False, wait: bool = False) -> int:
    """Returns the exit status."""
    variants = load_variants(job, overrides)
    for settings in variants.values():
        _check_inputs(settings)
    plan = Plan.of(Path(settings.run_dir), variants)
    on_slurm = queue.is_set_up() if settings.cluster == "auto" else settings.cluster != "local"
    if dry_run:
        for unit in plan.units.values():
            unit.runs[0].work(unit.stage).preview()
        _print_plan(plan, on_slurm)
        return 0
    _check(plan, on_slurm)
    for run in plan.runs.values():
        run.claim()
    records = Records(plan.root)
    with records.new_launch():
        code = plan.freeze()
        for unit in plan.units.values():
            unit.publish()
        plan.withdraw_leftovers()
        if on_slurm:
            slurm.submit(plan, code, records)
        elif exit_status := run_locally(plan, code, records):
            return exit_status
    if on_slurm and records.launch()["jobs"]:
        print(f"{table(status(plan.root))}\nFollow it with: dist-ad status {shlex.quote(str(plan.root))}", flush=True)
        if not wait:
            return 0
        _wait(plan, records)
    for run in plan.runs.values():
        print(f"Model:  {run.root / 'model'}\nReport: {run.root / 'report.html'}")
    if figures := plan.compare_if_finished():
        print(f"{figures}\nComparison: {plan.comparison}")
    return 0
