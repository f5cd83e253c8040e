"""What every store of scans offers, whatever its format. See docs/formats.md."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_ad.data.case import Case
from dist_ad.data.ledger import Part
from dist_ad.files import TARS_MARKER, ZARR_MARKER, read_json

#: Our key among a Zarr group's attributes.
ATTRIBUTE = "dist_ad"


def content_of(path: Path) -> str | None:
    """What a store says that it holds, or None for what is no store."""
    if (path / ZARR_MARKER).is_file():
        return read_json(path / ZARR_MARKER).get("attributes", {}).get(ATTRIBUTE, {}).get("content", "other data")
    return read_json(path / TARS_MARKER).get("content", "other data") if (path / TARS_MARKER).is_file() else None


@dataclass(frozen=True)
class Tile:
    name: str
    #: A JPEG in base 64.
    thumbnail: str
    facts: Mapping[str, str]
    warnings: Sequence[str] = ()


class Store[C: Case[Any]](ABC):
    root: Path
    case_type: type[C]

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def record(self, name: str) -> dict[str, Any]:
        """All that it says of a case, with the "digests" of its arrays."""

    @abstractmethod
    def case(self, name: str) -> C: ...

    @abstractmethod
    def content_digest(self, name: str) -> str:
        """Changes with all that training or calibration could see of the case."""

    def has_content(self, name: str, recorded: str) -> bool:
        return name in self and self.content_digest(name) == recorded

    @abstractmethod
    def check(self, name: str) -> None:
        """Raises if the case does not match its checksums."""

    @abstractmethod
    def add(
        self, cases: Sequence[C], part: Part, workers: int | None, taken: Container[str] = ()
    ) -> tuple[Collection[str], dict[str, str]]:
        """Write those of this part that are new or changed. Returns the part's names, and each failure's cause.

        A scan under one of the `taken` names is not replaced by another image from another file.
        """

    @abstractmethod
    def purge(self, names: Collection[str]) -> None:
        """Delete these cases, the earlier forms of all others, and any patient's key that is not a pseudonym."""

    @abstractmethod
    def tiles(self, refused: dict[str, str]) -> tuple[str, list[Tile]]:
        """The legend and the pictures of the quality page. Cases that cannot be shown are added to `refused`."""
