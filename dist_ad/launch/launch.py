"""`dist-ad launch`: check everything that can be checked, then run or queue what is not finished."""

import logging
import pkgutil
import shlex
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from dist_ad.config.common import JobSettings
from dist_ad.config.load import load_variants, modality_of
from dist_ad.errors import UserError
from dist_ad.launch import queue, sbatch, slurm
from dist_ad.launch.local import run_locally
from dist_ad.launch.plan import Plan
from dist_ad.launch.records import Records
from dist_ad.launch.status import status, table
from dist_ad.stage import Stage

log = logging.getLogger(__name__)

#: Waiting asks the scheduler this often at first, and ever less often.
POLL_SECONDS = (1, 30)


def _stages(job: JobSettings) -> list[Stage]:
    return pkgutil.resolve_name(f"dist_ad.{modality_of(job.job)}.job:stages")(job)


def _check(plan: Plan, on_slurm: bool) -> None:
    settings = plan.settings
    if on_slurm and not queue.is_set_up():
        raise UserError(f"cluster={settings.cluster} needs SLURM, and none is set up here. Try cluster=local.")
    if settings.nodes > 1 and not on_slurm:
        raise UserError(f"nodes={settings.nodes} needs SLURM. On one machine, use ranks_per_node.")
    if settings.engine != "ddp" and not find_spec("deepspeed"):
        raise UserError(f"engine={settings.engine} needs DeepSpeed: install the 'deepspeed' extra.")
    for units in plan.to_do().values():
        for stage in (unit.stage for unit in units):
            # Locally the first stage starts at once, and checks its own input.
            if stage.check and (on_slurm or stage.needs):
                stage.check()
        stage, resources = units[0].stage, sbatch.resources(units[0].runs[0].settings, units[0].stage)
        ranks = resources["nodes"] * resources["ranks_per_node"] if on_slurm else settings.ranks_per_node
        if stage.batch_size and ranks > stage.batch_size:
            log.warning(
                f"{stage.name} has {ranks} ranks for a batch of {stage.batch_size}, so some will idle. "
                f"Raise {stage.name}.training.batch_size, or lower resources.{stage.name}.nodes and .ranks_per_node."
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
    settings = next(iter(variants.values()))
    plan = Plan(Path(settings.run_dir), {label: (variant, _stages(variant)) for label, variant in variants.items()})
    on_slurm = queue.is_set_up() if settings.cluster == "auto" else settings.cluster != "local"
    if dry_run:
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
