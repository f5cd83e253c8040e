"""Finds the case that a result came from, even if its files have moved or are named otherwise."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from dist_ad.data.case import Case
from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.files import array_digest

#: What a result says of its input.
Record = Mapping[str, Any]


class InputFinder[C: Case[Any]]:
    def __init__(self, cases: Sequence[C]) -> None:
        self._by_name, self._by_place = {case.name: case for case in cases}, defaultdict(list)
        for case in cases:
            self._by_place[case.source, case.frame].append(case)

    @cached_property
    def _by_image(self) -> dict[str, C]:
        """The last resort, since it reads every case that is not in a store."""
        found: dict[str, C] = {}
        for case in stop.between(self._by_name.values()):
            with suppress(UserError):
                found.setdefault(case.image_digest or array_digest(case.read(False).image), case)
        return found

    def likely(self, record: Record) -> list[C]:
        """Those at its place or of its name, the unchanged first."""
        found = filter(
            None, [*self._by_place[record["source"], record.get("frame")], self._by_name.get(record["case"])]
        )
        return sorted(
            found, key=lambda case: (not case.has_stamp(record.get("stamp", "")), case.name != record["case"])
        )

    def unchanged(self, record: Record) -> C | None:
        at_its_place = self._by_place[record["source"], record.get("frame")]
        return next((case for case in at_its_place if case.has_stamp(record["stamp"])), None)

    def _candidates(self, record: Record) -> Iterator[C]:
        yield from self.likely(record)
        yield from filter(None, [self._by_image.get(record["image"])])

    def find(self, record: Record, needs_mask: bool = True) -> tuple[C, Any]:
        """The case, and its scan."""
        for case in self._candidates(record):
            if array_digest((scan := case.read(needs_mask)).image) == record["image"]:
                return case, scan
        raise UserError(
            f"The input of {record['case']} ({record['source']}) is not among the given scans, or it has changed. "
            "Give the folder that was scored, run 'dist-ad detect' on it again, or delete that case's results."
        )
