"""A request to stop. A signal only sets the flag; the work looks at it where stopping loses nothing."""

import signal
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TypeVar

from dist_ad.errors import Interrupted

T = TypeVar("T")

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP)
requested = threading.Event()


def listen() -> None:
    def handle(_number: int, _frame: FrameType | None) -> None:
        requested.set()

    for number in SIGNALS:
        # Under nohup a hang-up is meant to change nothing.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)


def between(items: Iterable[T]) -> Iterator[T]:
    """For work that is saved item by item: stop before the next one."""
    for item in items:
        if requested.is_set():
            raise Interrupted
        yield item
