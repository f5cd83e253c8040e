"""Progress bars in a terminal, plain lines in a log."""

import logging
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Self

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 20


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        if not (sys.stderr.isatty() and getattr(record, "shown_as_bar", False)):
            # Looked up each time: a live bar swaps sys.stderr to keep lines above itself.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def start_logging(file: Path | None = None, *, quiet: bool = False) -> None:
    logger = logging.getLogger("dist_ad")
    logger.handlers = [_Console(logging.ERROR if quiet else logging.INFO)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(file, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)


class Progress:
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
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, note: str | None = None) -> None:
        self.done += 1
        self._note = note or self._note
        self._bar.update(self._task, completed=self.done, note=self._note)
        now = time.monotonic()
        if now - self._last_line >= SECONDS_BETWEEN_LINES or self.done == self.total:
            self._last_line = now
            seconds_left = (now - self._started) / (self.done - self._done_at_start) * (self.total - self.done)
            line = f"{self.title}: {self.done}/{self.total}, {timedelta(seconds=round(seconds_left))} left {self._note}"
            log.info(line.strip(), extra={"shown_as_bar": True})
