"""Failures that end in one message and no traceback."""

import errno
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

log = logging.getLogger(__name__)

EXIT_INTERRUPTED = 130


class UserError(Exception):
    """A fault in the user's files or settings. The message names the cause and the fix."""


class Interrupted(Exception):
    """Work stopped on request, with everything so far saved."""


def raise_for_failed_cases(failures: Mapping[str, str], advice: str = "") -> None:
    if failures:
        lines = [f"  {case}: {cause}" for case, cause in sorted(failures.items())]
        raise UserError(
            "\n".join([f"{len(failures)} case(s) failed; the others are finished.", *lines, advice]).strip()
        )


def explain(error: UserError | OSError) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"the disk or quota is full ({error}). Finished work is intact: free some space and run again."
    return str(error)


@contextmanager
def exit_with_message() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        log.error(explain(error))
        raise SystemExit(1) from None
    except (Interrupted, KeyboardInterrupt):
        log.info("Stopped. Run the same command again to carry on.")
        raise SystemExit(EXIT_INTERRUPTED) from None
