"""A case is a scan that has been found, and not yet read."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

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
    #: Changes when its files do.
    stamp: str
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

    def has_stamp(self, recorded: str) -> bool:
        """Whether its files are as they were when a store or a result recorded their stamp."""
        return recorded == self.stamp

    def read(self, needs_mask: bool = True) -> S:
        if self.problem:
            raise UserError(self.problem)
        return self.load(needs_mask)

    @abstractmethod
    def label_of(self, scan: S) -> Label:
        """Its label, now that any mask has been read."""
