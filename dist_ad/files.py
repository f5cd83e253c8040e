"""Files that appear whole or not at all, and digests that identify them."""

import csv
import hashlib
import json
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ad.errors import UserError

if TYPE_CHECKING:
    import numpy as np

DIGEST_LENGTH = 16
MAX_NAME_BYTES = 150
#: A file's name need not be valid UTF-8. The escapes that stand in for its odd bytes are valid in JSON.
TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace"}
#: The file by which each of our folders is known: results, a Zarr store, a store of tars.
OUR_MARKERS = RESULTS_MARKER, ZARR_MARKER, TARS_MARKER = "detection.json", "zarr.json", "store.json"


def _tree(path: Path) -> list[Path]:
    return [path, *sorted(path.rglob("*"))] if path.is_dir() else [path]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _draft_of(path: Path) -> Path:
    # The name keeps its ending, from which libraries take the format.
    return path.with_name(f".draft-{uuid.uuid4().hex[:8]}-{path.name}")


def discard(path: Path) -> None:
    """Remove, such that a kill cannot leave a part of it under its own name."""
    remove(path.rename(_draft_of(path)))


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder. It becomes `target` once it is wholly on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft, displaced = _draft_of(target), _draft_of(target)
    try:
        yield draft
        if not draft.is_symlink():
            for path in _tree(draft):
                _sync(path)
        if target.is_dir():
            if draft.is_file():
                raise UserError(f"{target} is a folder, and a file was to be written in its place.")
            target.rename(displaced)
        draft.replace(target)
        _sync(target.parent)
    finally:
        remove(draft)
    remove(displaced)


def drafts_in(folder: Path) -> dict[str, list[Path]]:
    """What writers have not finished, by the name that it was to have. Any other name gives an empty list."""
    found = defaultdict(list)
    for draft in folder.glob(".draft-????????-*"):
        found[draft.name.split("-", 2)[2]].append(draft)
    return found


def remove_drafts(folder: Path, *names: str) -> None:
    """Delete what killed writers left behind, of these names or of all. The caller must be their only writer."""
    drafts = drafts_in(folder)
    for name in names or drafts:
        for draft in drafts[name]:
            remove(draft)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, **TEXT)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if is_formula else value

    with replacing(path) as draft, draft.open("w", newline="", **TEXT) as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([cell(row[column]) for column in columns] for row in rows)


def check_format(what: str, found: object, supported: int) -> None:
    if found not in range(1, supported + 1):
        raise UserError(f"{what} has format version {found}, and this dist_ad reads up to {supported}. Upgrade it.")


def digest(value: Any) -> str:
    """Identify any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def safe_name(parts: Sequence[str]) -> str:
    """A case's name, which can serve as the name of a folder."""
    name = re.sub(r"[^\w.-]+", "_", "_".join(parts)).strip("._-") or "case"
    return name if len(name.encode()) <= MAX_NAME_BYTES else f"{name[: MAX_NAME_BYTES // 5]}-{digest(parts)}"


def array_digest(values: "np.ndarray") -> str:
    return digest([values.shape, hashlib.sha256(values.tobytes()).hexdigest()])


def seed_from(*parts: int | str) -> int:
    """A 63-bit seed that depends on its parts alone, so that no generator state needs saving or sharing."""
    return int(digest(parts), 16) >> 1


def digest_path(path: Path) -> str:
    """Identify a file or a folder by its content."""
    contents = {}
    for file in filter(Path.is_file, _tree(path)):
        name = file.relative_to(path).as_posix()
        if "__pycache__" not in name and ".draft-" not in name:
            with file.open("rb") as stream:
                contents[name] = hashlib.file_digest(stream, "sha256").hexdigest()
    return digest(contents)


def _kind(entry: os.DirEntry[str]) -> tuple[bool, bool, bool]:
    """Whether it is a file, a folder, or a link that leads nowhere. Only a link costs a system call."""
    own = Path(entry) if entry.is_symlink() else entry
    return own.is_file(), own.is_dir(), isinstance(own, Path) and not own.exists()


def walk(root: Path, with_broken_links: bool = False) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder under `root` with its files, in a fixed order. Links are followed and hidden names are skipped."""

    def visit(folder: Path, ancestors: frozenset[Path]) -> Iterator[tuple[Path, list[Path]]]:
        if (real := folder.resolve()) in ancestors:
            return
        entries = sorted((own for own in os.scandir(folder) if own.name[0] != "."), key=lambda own: own.name)
        kinds = [(Path(own), *_kind(own)) for own in entries]
        yield folder, [path for path, is_file, _, is_broken in kinds if is_file or (is_broken and with_broken_links)]
        for path in (path for path, _, is_folder, _ in kinds if is_folder):
            yield from visit(path, ancestors | {real})

    return visit(root, frozenset())


def files_under(path: Path) -> list[Path]:
    return [file for _, own in walk(path) for file in own] if path.is_dir() else [path] if path.exists() else []


def _is_our_marker(file: Path) -> bool:
    """Users have files of these names too."""
    with suppress(OSError):
        return bool(re.search(rb'"(format_version|zarr_format)"', file.read_bytes()))
    return False


def walk_inputs(root: Path, with_broken_links: bool = False) -> Iterator[tuple[Path, list[Path]]]:
    """Without the results and stores that lie among a user's scans."""
    ours = None
    for folder, files in walk(root, with_broken_links):
        if ours and folder.is_relative_to(ours):
            continue
        if any(_is_our_marker(file) for file in files if file.name in OUR_MARKERS) and folder != root:
            ours = folder
        else:
            yield folder, files
