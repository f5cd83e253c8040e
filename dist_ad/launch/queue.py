"""Questions and orders to SLURM. They use squeue, which answers even where accounting is off."""

import os
import shutil
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from dist_ad.errors import UserError

ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED"}
ENDED |= {"OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL"}
PATIENCE_SECONDS = 60
TRIES = 4
SECONDS_BETWEEN_TRIES = 2


@dataclass(frozen=True)
class Entry:
    state: str
    reason: str

    @property
    def is_live(self) -> bool:
        return self.state not in ENDED


@dataclass(frozen=True)
class Partition:
    has_gpus: bool = True
    max_minutes: int | None = None
    others_with_gpus: tuple[str, ...] = ()


def command(*words: str) -> str:
    # A user's defaults for these commands would filter or reshape their answers.
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))}
    try:
        done = subprocess.run(words, capture_output=True, text=True, env=environment, timeout=PATIENCE_SECONDS)
    except (FileNotFoundError, subprocess.TimeoutExpired) as error:
        raise UserError(f"SLURM's {words[0]} is missing here, or does not answer. Use a login node.") from error
    if done.returncode:
        raise UserError(f"{words[0]} failed: {done.stderr.strip()}")
    return done.stdout


def is_set_up() -> bool:
    """Whether sbatch exists and belongs to a cluster. A cluster that is only down still counts."""
    if not shutil.which("sbatch"):
        return False
    answer = subprocess.run(["sbatch", "--version"], capture_output=True, text=True)
    return "configuration source" not in answer.stderr


def insist(*words: str) -> str:
    """A busy controller drops a question now and then, and a run must not end over that."""
    for _ in range(TRIES - 1):
        with suppress(UserError):
            return command(*words)
        time.sleep(SECONDS_BETWEEN_TRIES)
    return command(*words)


def entries(tag: str, user: int) -> dict[str, Entry]:
    """The jobs with this comment that SLURM still remembers, by id."""
    options = "--noheader", "--all", "--array", "--states=all", f"--user={user}", "--format=%i|%T|%k|%r"
    lines = insist("squeue", *options).splitlines()
    rows = (line.split("|", 3) for line in lines if f"|{tag}|" in line)
    return {job: Entry(state, reason) for job, state, _, reason in rows}


def minutes_in(limit: str) -> int | None:
    """From SLURM's [days-][hours:]minutes:seconds, or "infinite"."""
    if not limit[:1].isdigit():
        return None
    days, _, clock = limit.rpartition("-")
    hours, minutes, _ = map(int, ["0", *clock.split(":")][-3:])
    return max(1, (int(days or 0) * 24 + hours) * 60 + minutes)


def partition(names: str | None) -> Partition:
    """What the named partitions, or else the default one, offer."""
    lines = command("sinfo", "--noheader", "--all", "--format=%P|%l|%G").splitlines()
    # With SLURM_CLUSTERS set, a line names the cluster.
    rows = [line.split("|", 2) for line in lines if "|" in line]
    chosen = [row for row in rows if (row[0].rstrip("*") in names.split(",") if names else row[0].endswith("*"))]
    if names and not chosen:
        known = ", ".join(sorted({row[0].rstrip("*") for row in rows}))
        raise UserError(f"This cluster has no partition '{names}'. Set site.partition to one of: {known}.")
    with_gpus = tuple(sorted({row[0].rstrip("*") for row in rows if "gpu" in row[2]}))
    limits = [minutes for row in chosen if (minutes := minutes_in(row[1]))]
    return Partition(any("gpu" in row[2] for row in chosen), min(limits, default=None), with_gpus)
