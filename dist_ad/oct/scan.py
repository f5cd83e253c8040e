"""One B-scan, and its case."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dist_ad.data.case import Case, Label
from dist_ad.data.pseudonyms import pseudonym
from dist_ad.data.stamps import Stamp

#: Down a B-scan, across it, and from one to the next, where that is known.
Spacing = tuple[float, float, float | None]
#: A B-scan as a detector's networks see it.
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class BScan:
    #: (row, column), in 8 bits.
    pixels: np.ndarray
    label: Label = "unknown"
    mask: np.ndarray | None = None
    spacing_mm: Spacing | None = None
    #: The Gabor ROI, where a store holds it.
    roi: np.ndarray | None = None

    @property
    def image(self) -> np.ndarray:
        return self.pixels


@dataclass(frozen=True, kw_only=True, slots=True)
class OctCase(Case[BScan]):
    #: `stamp` changes with the image and its spacing, and this with all else that a store keeps.
    annotation_stamp: str
    #: Those of its patient, if it has one itself.
    masks: Stamp | None = field(default=None, compare=False)
    volume: str | None
    #: Its order in the volume.
    position: int

    def facts(self) -> dict[str, Any]:
        # It depends on the patient's digest. A class with slots has no super() before Python 3.14.
        return Case.facts(self) | {"annotation_stamp": pseudonym(self.annotation_stamp)}

    def stamps(self) -> tuple[Stamp | None, ...]:
        return self.files, self.masks

    def label_of(self, scan: BScan) -> Label:
        return scan.label
