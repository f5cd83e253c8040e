"""What the reader of any format tells of a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dist_ad.oct.scan import Spacing


@dataclass(frozen=True)
class Header:
    frames: int = 1
    patient: str | None = None
    #: For a volume that is saved as one DICOM file a B-scan.
    series: str | None = None
    position: int = 0
    #: The number of B-scans in each series, of a file that has several.
    parts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Axes:
    """How an array was turned into B-scans. Its mask is turned alike."""

    #: The axes between B-scans, into the eye, and across.
    order: tuple[int, int, int]
    is_upside_down: bool
    shape: tuple[int, ...]
    affine: np.ndarray | None

    def frames(self, values: np.ndarray) -> list[np.ndarray]:
        return list(np.ascontiguousarray(values.transpose(self.order)[:, :: -1 if self.is_upside_down else 1]))


@dataclass(frozen=True, eq=False)
class Stack:
    #: Each as (row, column), with the values of the file.
    frames: Sequence[np.ndarray]
    spacing_mm: Spacing | None = None
    #: Of each frame, where they may differ.
    spacings_mm: Sequence[Spacing | None] = ()
    #: Those that the file itself holds, with None for a B-scan that nobody marked.
    masks: Sequence[np.ndarray | None] = ()
    axes: Axes | None = None

    def spacing_of(self, frame: int) -> Spacing | None:
        return self.spacings_mm[frame] if self.spacings_mm else self.spacing_mm


def known_spacing(axial: Any, lateral: Any, between: Any) -> Spacing | None:
    """Writers put 1 or 0 where they do not know."""
    if not 0 < float(axial) < 0.5 or not 0 < float(lateral) < 0.5:
        return None
    return float(axial), float(lateral), float(between) if 0 < float(between or 0) < 1 else None
