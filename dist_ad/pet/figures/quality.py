"""What the quality page shows of a PET/CT scan."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import ndimage

from dist_ad.data.store import Tile
from dist_ad.imaging.resample import coarser, resample
from dist_ad.imaging.volume import Volume
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.report.page import thumbnail

LEGEND = (
    "Cases with warnings come first. Each shows the PET from the front (SUV 0 to 8), and a slice of it in orange over "
    "the CT, through the mask if there is one. The mask is in turquoise. The head should be up, and the liver on the "
    "left of the picture. The liver's SUV is an estimate, from the brightest even region on the patient's right."
)
SIDE = 160
#: A liver holds a cube of this side, and is sought in scans of at least this length.
LIVER_CUBE_MM, LIVER_SCAN_MM = 45, 400
FACTS = {"weight_kg": ("Weight", "{:g} kg"), "dose_mbq": ("Dose", "{:.0f} MBq"), "scanner": ("Scanner", "{}")}
FACTS |= {"uptake_minutes": ("Uptake time", "{:.0f} min"), "liver_suv": ("Liver SUV", "{:.1f}")}
TURQUOISE, ORANGE = (0.1, 0.75, 0.73), np.array([1, 0.45, 0])


def liver_suv(suv: Volume) -> float | None:
    grid = coarser(suv.as_ras().grid, np.full(3, LIVER_CUBE_MM / 3))
    uptake = resample(suv, grid)
    if grid.shape[2] * grid.spacing_mm[2] < LIVER_SCAN_MM or not (body := np.argwhere(uptake > BODY_SUV)).size:
        return None
    low, high = ndimage.minimum_filter(uptake, 3), ndimage.maximum_filter(uptake, 3)
    # The brain and the bladder lie in the middle.
    low[: math.ceil(body[:, 0].mean() + 55 / grid.spacing_mm[0])] = 0
    best = (low * (high < 1.5 * low)).argmax()
    return (
        round(float(ndimage.uniform_filter(uptake, 3).flat[best]), 2)
        if high.flat[best] < 1.5 * low.flat[best]
        else None
    )


def preview(scan: Scan) -> dict[str, Any]:
    def upright(voxels: np.ndarray) -> np.ndarray:
        return Volume(voxels, scan.suv.affine).as_ras().voxels[::-1, :, ::-1]

    suv, mask = upright(scan.suv.voxels), None if scan.mask is None or not scan.mask.any() else upright(scan.mask)
    projection, depth = suv.max(1).T, suv.shape[1] // 2 if mask is None else int(mask.sum((0, 2)).argmax())
    grey = np.zeros_like(projection) if scan.ct is None else (upright(scan.ct)[:, depth].T / 1000 + 0.6).clip(0, 1)
    weight = (suv[:, depth].T / 8).clip(0, 1)[..., None] ** 0.7
    panels = [np.stack([1 - projection / 8] * 3, -1), (1 - weight) * grey[..., None] + weight * ORANGE]
    if mask is not None:
        panels[0][mask.any(1).T] = panels[1][mask[:, depth].T] = TURQUOISE
    width_mm, _, height_mm = scan.suv.as_ras().grid.spacing_mm * suv.shape
    scale = SIDE / max(width_mm, height_mm)
    size = max(1, round(width_mm * scale)) * len(panels), max(1, round(height_mm * scale))
    pixels = (255 * np.hstack(panels).clip(0, 1)).astype(np.uint8)
    figures = {"suv_range": [float(suv.min()), float(projection.max())], "liver_suv": liver_suv(scan.suv)}
    return {"thumbnail": thumbnail(pixels, size)} | figures


def tile(name: str, record: Mapping[str, Any]) -> Tile:
    notes, spacing = record["notes"], np.linalg.norm(np.array(record["affine"])[:3, :3], axis=0)
    facts = {
        "SUV": "{:.2f} to {:.1f}".format(*record["suv_range"]),
        "Rule": f"{notes.get('suv_rule', 'stored as SUV')}, x {notes.get('suv_factor', 1):.4g}",
        "Tracer": notes.get("tracer") or "not stated",
        "Voxel": f"{' x '.join(f'{side:.1f}' for side in spacing)} mm",
        "Label": ", ".join(filter(None, [record["label"], record["split"]])),
    }
    stated = {**notes, "liver_suv": record.get("liver_suv")}
    facts |= {title: form.format(stated[key]) for key, (title, form) in FACTS.items() if stated.get(key)}
    return Tile(name, record["thumbnail"], facts, notes.get("warnings", ()))
