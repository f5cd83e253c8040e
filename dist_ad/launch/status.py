"""`dist-ad status` and `dist-ad cancel`."""

import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from dist_ad.errors import UserError
from dist_ad.files import read_json
from dist_ad.launch import queue
from dist_ad.launch.plan import Plan, Unit
from dist_ad.launch.records import Records, slurm_logs
from dist_ad.pipeline.upgrade import read_plan
from dist_ad.progress import aligned

CANCEL_PATIENCE_SECONDS = 90
CAUSES = {
    "TIMEOUT": "It ran out of time before it could requeue itself.",
    "OUT_OF_MEMORY": "It ran out of memory. Raise resources.all.memory_gb_per_rank.",
    "NODE_FAIL": "A node failed.",
    "PREEMPTED": "It was preempted, and this site does not requeue.",
}


@dataclass(frozen=True)
class Row:
    title: str
    #: finished, running, queued, failed, cancelled, stopped or "to do".
    state: str
    job: str = ""
    step: str = ""
    time_left: str = ""
    note: str = ""


def _end_of_log(root: Path, job: str) -> str:
    """A rank that was killed leaves no word, but srun does."""
    log = slurm_logs(root) / f"{job}_0_log.out"
    text = log.read_text(errors="replace") if log.is_file() else ""
    # A requeued job adds to its log, and only its last start matters.
    lines = text.rpartition("Starting with JobEnvironment")[2].splitlines()
    telling = [line for line in lines if line.startswith(("srun: error", "slurmstepd"))][:1] or lines[-1:]
    return f"{' '.join(telling)} (see {log})".strip()


def _row(plan: Plan, unit: Unit, records: Records, job: str, entry: queue.Entry | None, local_is_live: bool) -> Row:
    title, progress_file = plan.title(unit), records.progress_file(unit.name)
    # A network file system can be a minute late in showing what a job wrote.
    if unit.is_done or (entry and entry.state == "COMPLETED"):
        return Row(title, "finished", job)
    progress = read_json(progress_file) if progress_file.is_file() else None
    step = f"{progress['done']}/{progress['total']}" if progress and progress["total"] else ""
    if entry and entry.state == "PENDING":
        return Row(title, "queued", job, step, note=entry.reason)
    if (entry and entry.is_live) or (local_is_live and progress):
        seconds = progress and progress["seconds_left"]
        left = "" if seconds is None else str(timedelta(seconds=round(seconds)))
        return Row(title, "running", job, step, left, progress["note"] if progress else "")
    if local_is_live:
        return Row(title, "queued")
    if entry and entry.state in CAUSES:
        return Row(title, "failed", job, step, note=CAUSES[entry.state])
    if (failure := records.failure_file(unit.name)).is_file():
        causes = [failure.read_text(encoding="utf-8"), *([_end_of_log(plan.root, job)] if job else [])]
        return Row(title, "failed", job, step, note=" ".join(causes))
    if records.cancelled.exists():
        return Row(title, "cancelled", job, step)
    if not job:
        return Row(title, "stopped" if progress else "to do", step=step)
    if any(not plan.units[parent].is_done for parent in unit.parents):
        return Row(title, "cancelled", job, note="An earlier stage did not finish.")
    if entry and entry.state == "CANCELLED":
        return Row(title, "cancelled", job, step)
    return Row(title, "failed", job, step, note=_end_of_log(plan.root, job))


def status(root: Path) -> list[Row]:
    plan, records = Plan.thaw(root), Records(root)
    # Asked first: a job that ends in between is then seen as finished, not as failed.
    jobs, entries = records.launch()["jobs"], records.queue()
    local_is_live = not jobs and records.launcher_is_alive()
    units = ((unit, jobs.get(name, "")) for name, unit in plan.units.items())
    return [_row(plan, unit, records, job, entries.get(job), local_is_live) for unit, job in units]


def table(rows: list[Row]) -> str:
    cells = [("stage", "state", "job", "step", "time left", "")]
    cells += [(row.title, row.state, row.job, row.step, row.time_left, row.note) for row in rows]
    return aligned(cells)


def cancel(root: Path) -> bool:
    """End all of a run's work, and wait until it has saved. Returns whether there was any."""
    read_plan(root)
    records = Records(root)
    jobs, launching = records.live_jobs(), records.launcher_is_alive()
    if not (jobs or launching):
        return False
    if launching:
        records.signal_launcher()
    records.cancelled.touch()
    if jobs:
        queue.command("scancel", *jobs)
    deadline = time.monotonic() + CANCEL_PATIENCE_SECONDS
    while records.live_jobs() or records.launcher_is_alive():
        if time.monotonic() > deadline:
            raise UserError("The run has been told to stop, and is still ending. See 'dist-ad status'.")
        time.sleep(0.5)
    return True
