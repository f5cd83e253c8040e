"""Progress bars in a terminal, plain lines in a log."""

import logging
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import ClassVar, Self

from dist_ad.errors import log
from dist_ad.files import TEXT, write_json

SECONDS_BETWEEN_LINES = 20
SECONDS_BETWEEN_REPORTS = 3


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if not (sys.stderr.isatty() and getattr(record, "shown_as_bar", False)):
            # Looked up each time: a live bar swaps sys.stderr to keep lines above itself.
            print(prefix + self.format(record), file=sys.stderr, flush=True)


def start_logging(file: Path | None = None, *, quiet: bool = False) -> None:
    log.handlers = [_Console(logging.ERROR if quiet else logging.INFO)]
    log.setLevel(logging.INFO)
    log.propagate = False
    # A log on a full disk must not bury the message that says so.
    logging.raiseExceptions = False
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(file, **TEXT)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


class Progress:
    _report_file: ClassVar[Path | None] = None

    @classmethod
    def report_to(cls, file: Path) -> None:
        """From now on, keep this process's progress in `file`, where `dist-ad status` reads it."""
        cls._report_file = file
        cls("", 0)._report(None)

    def _report(self, seconds_left: float | None) -> None:
        self._last_report = time.monotonic()
        if self._report_file:
            state = {"done": self.done, "total": self.total, "seconds_left": seconds_left, "note": self._note}
            write_json(self._report_file, state)

    def __init__(self, title: str, total: int, done: int = 0, *, visible: bool = True) -> None:
        from rich import console, progress

        self.title, self.total, self.done = title, total, done
        self._done_at_start = done
        self._started = self._last_line = time.monotonic()
        self._note = ""
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=console.Console(stderr=True),
            refresh_per_second=2,
            disable=not (visible and total and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")

    def __enter__(self) -> Self:
        self._bar.start()
        self._report(None)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, note: str | None = None) -> None:
        self.done += 1
        self._note = note or self._note
        self._bar.update(self._task, completed=self.done, note=self._note)
        now = time.monotonic()
        seconds_left = (now - self._started) / (self.done - self._done_at_start) * (self.total - self.done)
        if now - self._last_report >= SECONDS_BETWEEN_REPORTS:
            self._report(seconds_left)
        if now - self._last_line >= SECONDS_BETWEEN_LINES or self.done == self.total:
            self._last_line = now
            line = f"{self.title}: {self.done}/{self.total}, {timedelta(seconds=round(seconds_left))} left {self._note}"
            log.info(line.strip(), extra={"shown_as_bar": True})
