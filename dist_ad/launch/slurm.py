"""Puts a plan on SLURM: a job for each unfinished stage, or an array where the variants of a sweep differ."""

import io
import os
import signal
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path

from submitit import JobEnvironment
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable, clean_env

from dist_ad.distributed import stop
from dist_ad.errors import UserError, log
from dist_ad.launch import queue, sbatch
from dist_ad.launch.plan import Plan, Unit
from dist_ad.launch.records import Records, slurm_logs
from dist_ad.launch.worker import work

REACHING_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")


@dataclass
class StageJob(Checkpointable):
    """All that is pickled. Being Checkpointable lets submitit requeue a job that is warned before `work` listens."""

    root: str
    unit: str

    def __call__(self) -> None:
        stop.listen()
        root = Path(self.root)
        requeue = _Requeue(root)
        if os.environ["SLURM_PROCID"] == "0":
            threading.Thread(target=requeue.when_overdue, daemon=True).start()
        work(root, [self.unit], on_stop=requeue.if_due)


class _Requeue:
    def __init__(self, root: Path) -> None:
        self.records, self.site = Records(root), Plan.thaw(root).execution.site

    def if_due(self, warned: bool, tries: int = queue.TRIES) -> None:
        """After a warning or a time-out. SLURM itself requeues after preemption, and a cancelled job must stay so."""
        job = JobEnvironment().job_id
        entry = self.records.queue().get(job)
        due = entry and (entry.reason == "TimeLimit" or (warned and entry.state == "RUNNING"))
        if not due or self.records.cancelled.exists():
            return
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) >= self.site.max_requeues:
            raise UserError(f"The job has been requeued {self.site.max_requeues} times (site.max_requeues).")
        log.info(f"Requeuing job {job}")
        try:
            queue.command("scontrol", "requeue", job)
        except UserError:
            # Either the controller dropped the order, or the requeue itself ended scontrol.
            if tries == 1:
                raise
            time.sleep(queue.SECONDS_BETWEEN_TRIES)
            self.if_due(warned, tries - 1)

    def when_overdue(self) -> None:
        """For work that cannot reach a stopping point in time. What it has not saved is done again."""
        stop.warned.wait()
        time.sleep(0.75 * float(os.environ[sbatch.WARNING_VARIABLE]))
        self.if_due(warned=True)


def _dependency(units: list[Unit], jobs: dict[str, str]) -> str | None:
    """A variant that fails must not hold back the others. So a job that only some of `units` need has only to end,
    and each of them checks for itself that its own input is there."""
    needs = Counter(jobs[parent] for unit in units for parent in unit.parents if parent in jobs)
    terms = [
        f"afterok:{job}" if count == len(units) and "_" not in job else f"afterany:{job.partition('_')[0]}"
        for job, count in needs.items()
    ]
    return ",".join(dict.fromkeys(terms)) or None


def _executor(plan: Plan, units: list[Unit], code: Path, tag: str, jobs: dict[str, str]) -> sbatch.Executor:
    variants = [run.execution for unit in units for run in unit.runs]
    chosen = sbatch.parameters(variants, units[0].stage, plan.root, code, tag, _dependency(units, jobs))
    return sbatch.Executor(slurm_logs(plan.root), chosen)


def scripts(plan: Plan) -> dict[str, str]:
    """What would be submitted for each stage, with the stages' names in the place of job ids."""
    jobs: dict[str, str] = {}
    texts, code = {}, plan.code_folder()
    for name, units in plan.to_do().items():
        texts[name] = _executor(plan, units, code, "dist_ad", jobs).script(len(units))
        jobs |= {unit.name: name.replace("_", "-") + (f"_{n}" if units[1:] else "") for n, unit in enumerate(units)}
    return texts


@contextmanager
def _submitting() -> Iterator[None]:
    """Without the variables of any job that we are inside, but with those that say where SLURM is."""
    kept = {name: os.environ[name] for name in REACHING_SLURM if name in os.environ}
    # submitit prints sbatch's complaint as well as raising it.
    with clean_env(), redirect_stderr(io.StringIO()):
        os.environ.update(kept)
        yield


@contextmanager
def _cancelled_on_failure(records: Records) -> Iterator[None]:
    # A dropped connection must not leave jobs held for ever.
    with stop.handled_by(signal.default_int_handler):
        try:
            yield
        except BaseException:
            with suppress(UserError):
                if live := records.live_jobs():
                    queue.command("scancel", *live)
            raise


def submit(plan: Plan, code: Path, records: Records) -> None:
    """All stages are queued, or none: the first are held until SLURM has accepted the last."""
    tag = f"dist_ad-{uuid.uuid4().hex[:12]}"
    jobs: dict[str, str] = {}
    held = []
    records.save_jobs(tag, jobs)
    with _cancelled_on_failure(records):
        for name, units in plan.to_do().items():
            executor = _executor(plan, units, code, tag, jobs)
            hold = executor.parameters["dependency"] is None
            if hold:
                executor.parameters["additional_parameters"]["hold"] = True
            try:
                with _submitting():
                    submitted = executor.submit_array([StageJob(str(plan.root), unit.name) for unit in units])
            except (FailedJobError, FailedSubmissionError) as error:
                advice = f"See site.* and resources.{name}.*, and the script that --dry-run prints."
                raise UserError(f"SLURM refused the stage {name}: {str(error).strip()}\n{advice}") from error
            jobs |= {unit.name: job.job_id for unit, job in zip(units, submitted, strict=True)}
            held += [submitted[0].job_id.partition("_")[0]] if hold else []
            records.save_jobs(tag, jobs)
        if held:
            queue.insist("scontrol", "release", ",".join(held))
