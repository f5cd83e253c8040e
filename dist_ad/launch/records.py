"""What the latest launch of a run has recorded about itself: who runs each unit, how far it is, and why it failed."""

import os
import re
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from dist_ad.errors import UserError
from dist_ad.files import read_json, remove, write_json
from dist_ad.launch import queue

LOCK_PATIENCE_SECONDS = 2
_RECORD = re.compile(r"launch\.json|cancelled|\.(meeting|draft)-.*|.*-[0-9a-f]{12}\.\w+")


def slurm_logs(root: Path) -> Path:
    return root / "logs" / "slurm"


class Records:
    def __init__(self, root: Path) -> None:
        self.root, self.folder = root, root / "status"
        self._launch = self.folder / "launch.json"
        self._lock = FileLock(root / ".lock")
        #: Its presence keeps a job from requeuing itself.
        self.cancelled = self.folder / "cancelled"

    @contextmanager
    def new_launch(self) -> Iterator[None]:
        """Refuses a live run. A local launch holds this while it runs; the system frees it however that ends."""
        advice = "See 'dist-ad status', or end it with 'dist-ad cancel'."
        try:
            self._lock.acquire(LOCK_PATIENCE_SECONDS)
        except Timeout:
            raise UserError(f"{self.root} is in use by another launch. {advice}") from None
        try:
            if live := self.live_jobs():
                raise UserError(f"{self.root} is in use by SLURM job {', '.join(live)}. {advice}")
            for path in self.folder.glob("*"):
                if _RECORD.fullmatch(path.name):
                    remove(path)
            self.save_jobs("", {})
            yield
        finally:
            self._lock.release()

    def launch(self) -> dict[str, Any]:
        return read_json(self._launch) if self._launch.is_file() else {"jobs": {}}

    def save_jobs(self, tag: str, jobs: Mapping[str, str]) -> None:
        """`jobs` holds each unit's SLURM job. `tag` is their comment, which tells them from others of the same id."""
        launcher = {"host": socket.gethostname(), "user": os.getuid(), "pid": os.getpid()}
        write_json(self._launch, launcher | {"started": psutil.Process().create_time(), "tag": tag, "jobs": dict(jobs)})

    def queue(self) -> dict[str, queue.Entry]:
        launch = self.launch()
        if not launch.get("tag"):
            return {}
        if not queue.is_set_up():
            raise UserError(
                f"{self.root} was queued from {launch['host']}, and without SLURM here its jobs cannot be seen. "
                f"Use that cluster, or delete {self.folder} if they have all ended or this is a copy."
            )
        return queue.entries(launch["tag"], launch["user"])

    def live_jobs(self) -> list[str]:
        return [job for job, entry in self.queue().items() if entry.is_live]

    def launcher_is_alive(self) -> bool:
        try:
            with self._lock.acquire(0):
                return False
        except Timeout:
            return True
        except PermissionError:  # Someone else's run.
            launch = self.launch()
            return launch.get("host") == socket.gethostname() and psutil.pid_exists(launch["pid"])

    def signal_launcher(self) -> None:
        launch = self.launch()
        if launch.get("host", socket.gethostname()) != socket.gethostname():
            raise UserError(f"This run was launched on {launch['host']}. Cancel it there.")
        with suppress(KeyError, psutil.NoSuchProcess):
            # The id may have passed to another process since.
            if abs((process := psutil.Process(launch["pid"])).create_time() - launch["started"]) < 2:
                os.kill(process.pid, signal.SIGTERM)

    def progress_file(self, unit: str) -> Path:
        return self.folder / f"{unit}.json"

    def failure_file(self, unit: str) -> Path:
        return self.folder / f"{unit}.failure"

    def has_failed(self, unit: str) -> bool:
        return self.failure_file(unit).exists()

    def record_failure(self, unit: str, cause: str) -> bool:
        """Only the first rank to fail is recorded, since the others fail because of it. Returns whether this was it."""
        with suppress(OSError):  # A full disk must not hide the cause.
            try:
                with self.failure_file(unit).open("x", encoding="utf-8") as file:
                    file.write(cause)
            except FileExistsError:
                return False
        return True
