"""A case is a scan that has been found, and not yet read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Protocol

from dist_ad.data.pseudonyms import pseudonym
from dist_ad.data.stamps import Stamp, is_same
from dist_ad.errors import UserError

if TYPE_CHECKING:
    import numpy as np

Label = Literal["normal", "lesions", "unknown"]


class AnyScan(Protocol):
    @property
    def image(self) -> "np.ndarray":
        """The values that identify it. Its mask and its maps are on their grid."""

    @property
    def mask(self) -> "np.ndarray | None": ...


@dataclass(frozen=True, kw_only=True, slots=True)
class Case[S: AnyScan](ABC):
    name: str
    #: The path of its image, and its place there if that file holds several.
    source: str
    frame: int | None = None
    #: Changes when its files do. A store or a result records `full_stamp`, and compares through `has_stamp`.
    stamp: str
    files: Stamp | None = field(default=None, compare=False)
    #: A digest of the id, which is written down only as its `pseudonym`.
    patient: str
    #: The split that the user gave it, if any.
    split: str | None
    #: As far as is known without reading its mask.
    label: Label
    load: Callable[[bool], S] = field(compare=False)
    #: Why it cannot be read, where that is already plain.
    problem: str | None = None
    #: Identifies the image under whatever name. It is known once the case is in a store.
    image_digest: str | None = None

    @property
    def full_stamp(self) -> str:
        """It reads the files."""
        return self.files.in_full(self.stamp) if self.files else self.stamp

    def has_stamp(self, recorded: str) -> bool:
        """Whether its files are as they were when a store or a result recorded their stamp."""
        return is_same(recorded, self.stamp, self.files)

    def stamps(self) -> tuple[Stamp | None, ...]:
        return (self.files,)

    def facts(self) -> dict[str, Any]:
        """Its plain fields, in a form that may be written down."""
        values = {own.name: getattr(self, own.name) for own in fields(self) if own.compare}
        plain = {name: value for name, value in values.items() if isinstance(value, str | int | None)}
        return plain | {"patient": pseudonym(self.patient)}

    def read(self, needs_mask: bool = True) -> S:
        if self.problem:
            raise UserError(self.problem)
        return self.load(needs_mask)

    @abstractmethod
    def label_of(self, scan: S) -> Label:
        """Its label, now that any mask has been read."""
