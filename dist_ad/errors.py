"""Failures that end in one message and no traceback."""

import errno
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

log = logging.getLogger("dist_ad")

EXIT_INTERRUPTED = 130
STOPPED = "Stopped. Run the same command again to carry on."
#: As torch, ITK and C++ say it.
_NO_MEMORY = re.compile(r"(?i)(out of|not enough|(can't|cannot|failed to) allocate) memory|bad_alloc|alloc_failed")


class UserError(Exception):
    """A fault in the user's files or settings. The message names the cause and the fix."""


class OutOfMemory(UserError, MemoryError):
    def __init__(self, what: object = "It") -> None:
        self.args = (what,)

    def __str__(self) -> str:
        return f"{self.args[0]} needs more memory than this process may use. Give it more, or make the input smaller."


class NotRead(UserError):
    """A whole file that holds no scan which we can read."""


class Interrupted(Exception):
    """Work stopped on request, with everything so far saved."""


def list_cases(causes: Mapping[str, str]) -> str:
    return "\n".join(f"  {case}: {cause}" for case, cause in sorted(causes.items()))


def raise_for_failed_cases(failures: Mapping[str, str]) -> None:
    if failures:
        raise UserError(f"{len(failures)} case(s) failed; the others are finished.\n{list_cases(failures)}")


def refuse_or_skip(causes: Mapping[str, str], total: int, may_skip: bool) -> None:
    if causes and (not may_skip or len(causes) == total):
        advice = f"Mend or remove them, {'or set data.skip_bad_cases=true, ' * (len(causes) < total)}and run again."
        raise UserError(f"{len(causes)} of {total} case(s) cannot be used.\n{list_cases(causes)}\n{advice}")
    for name, cause in causes.items():
        log.warning(f"{name} is skipped: {cause}")


@contextmanager
def within_memory(what: object = "It") -> Iterator[None]:
    """Turns each library's way of saying that an allocation failed into OutOfMemory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, UserError) or not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        raise OutOfMemory("On the GPU, it" if "CUDA" in str(error) else what) from error


@contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """A damaged file can raise nearly anything inside a parser."""
    try:
        with within_memory(path):
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is not a whole {kind}: {str(error).strip()[:300]}") from error


def explain(error: Exception) -> str:
    if isinstance(error, MemoryError) and not isinstance(error, UserError):
        return str(OutOfMemory())
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk or quota is full ({error}). Finished work is intact: free some space and run again."
    return str(error)


@contextmanager
def exit_with_message() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, MemoryError) as error:
        log.error(explain(error))
        raise SystemExit(1) from None
    except ImportError as error:
        if "failed to map segment" not in str(error):
            raise
        log.error(f"{error}. PyTorch's libraries alone need some GB of address space, so raise 'ulimit -v'.")
        raise SystemExit(1) from None
    except (Interrupted, KeyboardInterrupt):
        log.info(STOPPED)
        raise SystemExit(EXIT_INTERRUPTED) from None
