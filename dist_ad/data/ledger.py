"""What sharding keeps beside a store's scans: which cases were offered, which were refused, and who may write what."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from dist_ad.errors import UserError
from dist_ad.files import digest, read_json, remove, write_json

NAME_IS_TAKEN = "The store has another scan of this name"


@dataclass(frozen=True)
class Part:
    """One of several commands that fill a store together."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        if text.lower() == "slurm":
            try:
                names = "ID", "MIN", "MAX", "STEP", "COUNT"
                own, first, last, step, count = (int(os.environ[f"SLURM_ARRAY_TASK_{name}"]) for name in names)
            except KeyError as error:
                raise UserError("--part slurm works inside a job array, such as sbatch --array=1-8.") from error
            if last != first + step * (count - 1):
                raise UserError("--part slurm needs an array of evenly spaced numbers, such as --array=1-8.")
            return cls((own - first) // step, count)
        number, _, total = text.partition("/")
        if not (number.isdecimal() and total.isdecimal() and 1 <= int(number) <= int(total)):
            raise UserError(f"--part is 'slurm', or a part of a number such as 1/8 to 8/8, and not '{text}'.")
        return cls(int(number) - 1, int(total))

    def of[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]


WHOLE = Part()


def needs_marker(root: Path, marker: str) -> bool:
    """Whether `root` is still to be made a store. Another writer may be making it one at this moment."""
    others = root.exists() and any(not entry.name.startswith(".") for entry in root.iterdir())
    if (root / marker).is_file():
        return False
    if others:
        raise UserError(f"{root} holds other files. Give a new or empty folder for the store.")
    return True


class Ledger:
    def __init__(self, store: Path) -> None:
        self.folder = store / ".ledger"

    @contextmanager
    def lock(self, name: str = "") -> Iterator[None]:
        """Names share 256 locks, so that there is not a file for each. A holder may remove its name's drafts."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f"{digest(name)[:2]}.lock"):
            yield

    def expect(self, source: Path, names: Collection[str], held: Collection[str]) -> None:
        """A case that has left its source is expected for as long as the store holds it."""
        file = self.folder / f"offered-{digest(str(source.absolute()))}.json"
        earlier = read_json(file) if file.is_file() else []
        write_json(file, sorted({*names, *(name for name in earlier if name in held)}))

    def expected(self) -> set[str]:
        return {name for file in self.folder.glob("offered-*.json") for name in read_json(file)}

    def note_refusals(self, tried: Collection[str], causes: Mapping[str, str]) -> None:
        file = self.folder / "refused.json"
        with self.lock():
            kept = {name: cause for name, cause in self.refused().items() if name not in tried} | dict(causes)
            write_json(file, dict(sorted(kept.items()))) if kept else remove(file)

    def refused(self) -> dict[str, str]:
        causes = read_json(file) if (file := self.folder / "refused.json").is_file() else {}
        expected = self.expected() if causes else set()
        return {name: cause for name, cause in causes.items() if name in expected}

    def outdated(self) -> dict[str, str]:
        """Refusals of a case's new form, after which any old form in the store must not be used."""
        return {name: cause for name, cause in self.refused().items() if not cause.startswith(NAME_IS_TAKEN)}

    def missing(self, held: Collection[str]) -> dict[str, str]:
        absent = self.expected() - set(held) - self.refused().keys()
        return dict.fromkeys(absent, "It is missing: it was deleted, or sharding has not finished. Shard again.")
