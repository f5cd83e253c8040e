"""One B-scan, and a B-scan that has been found but not yet read."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from dist_ad.data.splits import Label
from dist_ad.imaging.oct_files import Spacing


@dataclass(frozen=True, eq=False)
class BScan:
    #: (row, column), in 8 bits.
    pixels: np.ndarray
    label: Label = "unknown"
    mask: np.ndarray | None = None
    spacing_mm: Spacing | None = None
    #: The Gabor ROI, where a store holds it.
    roi: np.ndarray | None = None


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    #: The image's file, and the B-scan's place in it.
    source: str
    frame: int
    #: The first changes with the image and its spacing, and the second with all else that a store keeps.
    stamp: str
    annotation_stamp: str
    patient: str
    split: str | None
    #: As far as is known without reading its mask.
    label: Label
    volume: str | None
    #: Its order in the volume.
    position: int
    read: Callable[[], BScan] = field(compare=False)
