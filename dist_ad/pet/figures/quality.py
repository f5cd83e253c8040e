"""What the quality page shows of a PET/CT scan."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dist_ad.data.store import Tile
from dist_ad.imaging.volume import Volume
from dist_ad.pet.scan import Scan
from dist_ad.report.page import thumbnail

LEGEND = (
    "Cases with warnings come first. Each shows the PET from the front (SUV 0 to 8, with any mask in turquoise) and "
    "the CT's middle slice. The head should be up, and the liver on the left of the picture."
)
SIDE = 128


def preview(scan: Scan) -> dict[str, Any]:
    def upright(voxels: np.ndarray) -> np.ndarray:
        return Volume(voxels, scan.suv.affine).as_ras().voxels[::-1, :, ::-1]

    suv = upright(scan.suv.voxels)
    projection = suv.max(1).T
    panels = [np.stack([1 - projection / 8] * 3, -1)]
    if scan.mask is not None:
        panels[0][upright(scan.mask).any(1).T] = 0.1, 0.75, 0.73
    if scan.ct is not None:
        panels.append(np.stack([upright(scan.ct)[:, suv.shape[1] // 2].T / 1000 + 0.6] * 3, -1))
    width_mm, _, height_mm = scan.suv.as_ras().grid.spacing_mm * suv.shape
    scale = SIDE / max(width_mm, height_mm)
    size = max(1, round(width_mm * scale)) * len(panels), max(1, round(height_mm * scale))
    pixels = (255 * np.hstack(panels).clip(0, 1)).astype(np.uint8)
    return {"thumbnail": thumbnail(pixels, size), "suv_range": [float(suv.min()), float(projection.max())]}


def tile(name: str, record: Mapping[str, Any]) -> Tile:
    notes, spacing = record["notes"], np.linalg.norm(np.array(record["affine"])[:3, :3], axis=0)
    facts = {
        "SUV": "{:.2f} to {:.1f}".format(*record["suv_range"]),
        "Rule": f"{notes.get('suv_rule', 'stored as SUV')}, x {notes.get('suv_factor', 1):.4g}",
        "Tracer": notes.get("tracer") or "not stated",
        "Voxel": f"{' x '.join(f'{side:.1f}' for side in spacing)} mm",
        "Label": ", ".join(filter(None, [record["label"], record["split"]])),
    }
    return Tile(name, record["thumbnail"], facts, notes.get("warnings", ()))
