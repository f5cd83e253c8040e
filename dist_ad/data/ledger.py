"""What sharding keeps beside a store's scans: which cases were offered, which were refused, and who may write what."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from dist_ad.config.section import absolute
from dist_ad.errors import UserError
from dist_ad.files import digest, read_json, remove, write_json

NAME_IS_TAKEN = "The store has another scan of this name"
#: In the place of a source: it lists the cases that the store keeps without one.
KEPT = "kept"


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


def _key(source: Path) -> str:
    return digest(str(source.absolute()))


class Ledger:
    """Whoever changes it holds `lock()`."""

    def __init__(self, store: Path) -> None:
        self.store, self.folder = store, store / ".ledger"

    @contextmanager
    def lock(self, name: str = "") -> Iterator[None]:
        """Names share 256 locks, so that there is not a file for each. A holder may remove its name's drafts."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f"{digest(name)[:2] if name else 'ledger'}.lock"):
            yield

    def aside(self) -> Path:
        """For what leaves the store. It lies outside, so that it is not passed on with it."""
        store = Path(absolute(str(self.store)))
        can_lie_beside = store.name and os.access(store.parent, os.W_OK)
        return store.with_name(f"{store.name}.removed") if can_lie_beside else store / ".removed"

    def _read(self, name: str) -> dict[str, Any]:
        return read_json(file) if (file := self.folder / f"{name}.json").is_file() else {}

    def _write(self, name: str, value: Collection[str]) -> None:
        file = self.folder / f"{name}.json"
        write_json(file, value) if value else remove(file)

    def _each(self, kind: str) -> dict[str, Any]:
        """By the key of its source."""
        return {file.stem.partition("-")[2]: read_json(file) for file in sorted(self.folder.glob(f"{kind}-*.json"))}

    def offered(self, source: Path) -> tuple[set[str], set[str]]:
        """The names that came from this source, and those that came from any other."""
        lists = self._each("offered")
        return set(lists.pop(_key(source), ())), {name for names in lists.values() for name in names}

    def newly_offered(self, source: Path) -> set[str]:
        """Since the store last followed this source."""
        return set(self._read(f"progress-{_key(source)}").get("new", ()))

    def expected(self) -> set[str]:
        return {name for names in self._each("offered").values() for name in names}

    def begin(self, source: Path, names: Collection[str], state: str, held: Collection[str], part: Part) -> None:
        """If the `state` of the source is new, the store is unfinished until every part has seen it."""
        if unlisted := set(held) - self.expected():
            self._write(f"offered-{KEPT}", sorted({*self._read(f"offered-{KEPT}"), *unlisted}))
        before = self._read(progress := f"progress-{_key(source)}")
        if before.get("state") != state or before.get("parts", part.count) != part.count:
            to_do = {"parts": part.count, "to_do": list(range(1, part.count + 1))}
            new = sorted({*before.get("new", ()), *(set(names) - self.offered(source)[0].intersection(held))})
            self._write(progress, {"source": str(source.absolute()), "state": state, "new": new} | to_do)
        self._write(f"offered-{_key(source)}", sorted({*names, *self.offered(source)[0].intersection(held)}))

    def end_part(self, source: Path, state: str, part: Part) -> bool:
        """Returns whether no other is left to do. The store stays unfinished until `finish`."""
        progress = self._read(name := f"progress-{_key(source)}")
        if progress.get("state") != state or progress.get("parts", part.count) != part.count:
            return False
        if to_do := [number for number in progress.get("to_do", ()) if number != part.index + 1]:
            self._write(name, progress | {"to_do": to_do})
        return not to_do

    def finish(self, source: Path, state: str, names: set[str], gone: set[str], kept: set[str]) -> None:
        """The source now offers `names`. Those that are `gone` have left the store, and the `kept` only the source."""
        lists, own = self._each("offered"), _key(source)
        for key, listed in lists.items():
            # A source that was moved, perhaps while it was being sharded, has nothing left to add.
            if key != own and set(listed) - gone <= names:
                self._write(f"progress-{key}", ())
        lists[KEPT] = {*lists.get(KEPT, ()), *kept} - (names - self.refused().keys())
        for key, listed in (lists | {own: names}).items():
            self._write(f"offered-{key}", sorted(set(listed) - gone))
        self.note_refusals((), {}, {})
        self._write(f"progress-{own}", {"source": str(source.absolute()), "state": state})

    def check_is_finished(self, held: Collection[str]) -> None:
        for key, progress in self._each("progress").items():
            if to_do := progress.get("to_do"):
                left = f"--part {', '.join(map(str, to_do[:20]))} of {progress['parts']}"
                cause = f"{left} has not ended" if progress["parts"] > 1 else "that has not ended"
                raise self._unfinished(f"It is being sharded from {progress['source']}, and {cause}", key)
        if missing := self.missing(held).keys():
            key = next(key for key, names in self._each("offered").items() if missing & names)
            raise self._unfinished(f"It lacks {len(missing)} case(s) that it was given, such as {min(missing)}", key)

    def _unfinished(self, cause: str, key: str) -> UserError:
        return UserError(
            f"The store {self.store} is unfinished. {cause}. Wait for 'dist-ad shard', or run it again. "
            f"If the source is gone for good, take the store as it is: rm {shlex.quote(str(self.folder))}/*-{key}.json"
        )

    def note_refusals(self, tried: Collection[str], causes: Mapping[str, str], facts: Mapping[str, Any]) -> None:
        kept = {name: cause for name, cause in self.refused().items() if name not in tried} | dict(causes)
        known = self.refused_cases()
        known |= {name: known.get(name, {}) | own for name, own in facts.items()}
        self._write("refused-cases", {name: known[name] for name in sorted(kept.keys() & known.keys())})
        self._write("refused", dict(sorted(kept.items())))

    def refused(self) -> dict[str, str]:
        expected = self.expected() if (causes := self._read("refused")) else set()
        return {name: cause for name, cause in causes.items() if name in expected}

    def refused_cases(self) -> dict[str, dict[str, Any]]:
        """For each: the "case" as its facts, and whether it "was_stored" in an earlier form."""
        return self._read("refused-cases")

    def outdated(self) -> dict[str, str]:
        """Refusals of a case's new form, after which any old form must not be used."""
        return {name: cause for name, cause in self.refused().items() if not cause.startswith(NAME_IS_TAKEN)}

    def missing(self, held: Collection[str]) -> dict[str, str]:
        absent = self.expected() - set(held) - self.refused().keys()
        return dict.fromkeys(absent, "It is missing: it was deleted, or sharding has not finished. Shard again.")
