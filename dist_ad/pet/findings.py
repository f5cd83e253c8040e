"""What a scan's maps come to at a threshold."""

from dataclasses import dataclass

import numpy as np

from dist_ad.config.pet import Growing
from dist_ad.pet.lesions import measure, segment
from dist_ad.pet.model import Maps
from dist_ad.pet.scan import BODY_SUV, Scan


@dataclass(frozen=True, eq=False)
class Findings:
    score: float
    mask: np.ndarray
    lesions: list[dict[str, float]]
    assessed_share: float
    warnings: list[str]


def find(scan: Scan, maps: Maps, threshold: float, growing: Growing) -> Findings:
    mask = segment(maps.score, threshold, scan.suv, maps.healed, growing)
    assessed_share = float(maps.assessed[scan.suv.voxels > BODY_SUV].mean())
    warnings = [*scan.notes.get("warnings", ()), *maps.warnings]
    if assessed_share < 0.99:
        warnings.append(f"{1 - assessed_share:.0%} of the body is outside the field of view, and was not assessed.")
    return Findings(float(maps.score.max()), mask, measure(mask, scan.suv, maps.score), assessed_share, warnings)
