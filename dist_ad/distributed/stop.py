"""A request to stop. A signal only sets the flag; the work looks at it where stopping loses nothing."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from dist_ad.errors import Interrupted

requested = threading.Event()
#: Set as well by USR2, with which a scheduler says that time is nearly up.
warned = threading.Event()


def _signals() -> list[signal.Signals]:
    # Under nohup a hang-up is meant to change nothing.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, *hang_up]


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in _signals()}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def listen() -> None:
    def handle(number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGUSR2:
            warned.set()
        requested.set()

    for number in _signals():
        signal.signal(number, handle)


def between[T](items: Iterable[T]) -> Iterator[T]:
    """For work that is saved item by item: stop before the next one."""
    for item in items:
        if requested.is_set():
            raise Interrupted
        yield item
