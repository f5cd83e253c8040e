"""Writing where users also keep files. What they made or edited is set aside, and never lost."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from dist_ad.errors import log
from dist_ad.files import digest_path, replacing, write_text

OUTDATED = ".outdated"


def set_aside(path: Path) -> Path:
    """Move it into OUTDATED beside it, under a name that nothing there has."""
    (folder := path.parent / OUTDATED).mkdir(exist_ok=True)
    names = (f"{number}-{path.name}" if number > 1 else path.name for number in count(1))
    return path.rename(next(folder / name for name in names if not (folder / name).exists(follow_symlinks=False)))


def keep_users_work(path: Path) -> None:
    log.warning(f"{path} is not as dist_ad wrote it, so it is kept as {set_aside(path)}.")


@contextmanager
def replacing_ours(target: Path) -> Iterator[Path]:
    """As `replacing`. A hidden file holds the digest of what was written, by which the next call sees an edit."""
    receipt = target.with_name(f".{target.name}.digest")
    with replacing(target) as draft:
        yield draft
        known = [written := digest_path(draft), receipt.read_text() if receipt.is_file() else None]
        if target.exists() and target.is_dir() == draft.is_dir() and digest_path(target) not in known:
            keep_users_work(target)
    write_text(receipt, written)
