"""Writing where users also keep files. What they made or edited is set aside, and never lost."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from dist_ad.errors import log
from dist_ad.files import digest_path, replacing, write_text

OUTDATED = ".outdated"


def free_name(folder: Path, name: str) -> Path:
    """A path in `folder` that nothing has."""
    folder.mkdir(exist_ok=True)
    paths = (folder / (f"{number}-{name}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not path.exists(follow_symlinks=False))


def set_aside(path: Path, folder: Path | None = None) -> Path:
    """Move it into `folder`, or else into OUTDATED beside it."""
    return Path(shutil.move(path, free_name(folder or path.parent / OUTDATED, path.name)))


def keep_users_work(path: Path, folder: Path | None = None) -> None:
    log.warning(f"{path} is not as dist_ad wrote it, or may not be, so it is kept as {set_aside(path, folder)}.")


@contextmanager
def replacing_ours(target: Path, aside: Callable[[], Path | None] = lambda: None) -> Iterator[Path]:
    """As `replacing`. A hidden file holds the digest of what was written, by which the next call sees an edit."""
    receipt = target.with_name(f".{target.name}.digest")
    with replacing(target) as draft:
        yield draft
        known = [written := digest_path(draft), receipt.read_text() if receipt.is_file() else None]
        if target.exists() and target.is_dir() == draft.is_dir() and digest_path(target) not in known:
            keep_users_work(target, aside())
    write_text(receipt, written)
