"""Runs a plan's ranks on this machine, and waits for them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType

from dist_ad.distributed import stop
from dist_ad.distributed.launchers import LOOPBACK, free_port, variables
from dist_ad.distributed.threads import cores
from dist_ad.errors import EXIT_INTERRUPTED, log
from dist_ad.files import write_text
from dist_ad.launch.plan import Plan
from dist_ad.launch.records import Records

#: How long the other ranks get to end by themselves once one has failed.
GRACE_SECONDS = 5
#: The same after a request to stop, when they may be saving.
SAVING_SECONDS = 60


def _start(plan: Plan, code: Path) -> list[subprocess.Popen[bytes]]:
    size, port = plan.execution.ranks_per_node, free_port()
    environment = {"OMP_NUM_THREADS": str(max(1, cores() // size)), **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    # -P keeps the working folder, which may hold newer code, off the import path.
    command = [sys.executable, "-P", "-m", "dist_ad.launch.worker", str(plan.root)]
    return [
        subprocess.Popen(command, stdin=subprocess.PIPE, env=environment | variables(n, size, n, LOOPBACK, port))
        for n in range(size)
    ]


def _run_ranks(plan: Plan, code: Path, records: Records) -> int:
    """Returns the exit status. A signal asks the ranks to save and stop; a second Ctrl-C ends them at once."""
    workers = _start(plan, code)
    asked_at: list[float] = []

    def forward(number: int, _frame: FrameType | None) -> None:
        asked_at.append(time.monotonic())
        impatient = number == signal.SIGINT and asked_at[-1] - asked_at[0] > 0.5
        for worker in workers:
            worker.send_signal(signal.SIGKILL if impatient else signal.SIGTERM)

    failed_at, first_failure = None, (0, 0)
    with stop.handled_by(forward):
        while None in (codes := [worker.poll() for worker in workers]) or (any(codes) and not failed_at):
            if not failed_at and any(codes):
                failed_at, first_failure = time.monotonic(), min((c, rank) for rank, c in enumerate(codes) if c)
            if failed_at and time.monotonic() - failed_at > (SAVING_SECONDS if asked_at else GRACE_SECONDS):
                for worker in workers:
                    worker.kill()
            time.sleep(0.05)

    status, rank = first_failure
    if status and asked_at:
        return EXIT_INTERRUPTED
    if status < 0:
        hint = " (often a sign of too little memory)" if status == -signal.SIGKILL else ""
        cause = f"Rank {rank} was ended by {signal.Signals(-status).name}{hint}. Run again to carry on."
        for unit in plan.units.values():
            if records.progress_file(unit.name).exists() and not unit.is_done:
                write_text(records.failure_file(unit.name), cause)
        log.error(cause)
        return 1
    return status


def run_locally(plan: Plan, code: Path, records: Records) -> int:
    """Returns the exit status. After a variant of a sweep fails, the ranks start again for the others."""
    left, failed = plan.runnable(records.has_failed), 0
    while (status := _run_ranks(plan, code, records)) not in (0, EXIT_INTERRUPTED):
        failed, before, left = status, left, plan.runnable(records.has_failed)
        if len(plan.runs) == 1 or left == before or all(plan.units[name].is_done for name in left):
            break
    return status or failed
