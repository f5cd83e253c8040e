"""One B-scan, and its case."""

from dataclasses import dataclass

import numpy as np

from dist_ad.data.case import Case, Label
from dist_ad.oct.sources.files import Spacing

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
    volume: str | None
    #: Its order in the volume.
    position: int

    def label_of(self, scan: BScan) -> Label:
        return scan.label
