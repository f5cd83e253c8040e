"""One picture of a case: projections of the scan, of its healed form and of the map, and a slice over the CT."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import ndimage

from dist_ad.imaging.volume import Volume
from dist_ad.pet.lesions import widen
from dist_ad.pet.scan import BODY_SUV, Scan

DISPLAY_SUV = 8
FOUND, TRUE, UNSEEN = "#e4572e", "#17bebb", "#7a8ca3"


def _draw(axes: Axes, plane: np.ndarray, aspect: float, **style: object) -> None:
    # Head up, and the patient's right (or front) on the left, as radiologists view it.
    axes.imshow(plane[::-1].T, origin="lower", aspect=aspect, interpolation="bilinear", **style)  # type: ignore[arg-type]


def _contour(axes: Axes, plane: np.ndarray, colour: str) -> None:
    if plane.any() and min(plane.shape) > 1:
        axes.contour(plane[::-1].T, [0.5], colors=colour, linewidths=0.9)


def overview_png(scan: Scan, volumes: Mapping[str, Volume], threshold: float) -> bytes:
    shown = Volume((scan.suv.voxels > BODY_SUV) | volumes["mask"].voxels, scan.suv.affine).as_ras().voxels
    box = widen(ndimage.find_objects(shown.astype(np.uint8))[0], (3, 3, 3))

    def upright(voxels: np.ndarray) -> np.ndarray:
        return Volume(voxels, scan.suv.affine).as_ras().voxels[box]

    suv = upright(scan.suv.voxels)
    score, mask, healed, assessed = (upright(volumes[n].voxels) for n in ("anomaly", "mask", "healed", "assessed"))
    contours = [(mask, FOUND)] if scan.mask is None else [(upright(scan.mask), TRUE), (mask, FOUND)]
    x_mm, y_mm, z_mm = scan.suv.as_ras().grid.spacing_mm
    depth = int(np.unravel_index(score.argmax(), score.shape)[1])
    depth_ratio = suv.shape[1] * y_mm / (suv.shape[0] * x_mm)
    figure = Figure(figsize=(12, 4.2))
    figure.subplots_adjust(0.005, 0.01, 0.995, 0.93, wspace=0.03)
    front, side, normal, anomaly, fused = figure.subplots(1, 5, width_ratios=[1, depth_ratio, 1, 1, 1])
    uptake = {"cmap": "gray_r", "vmin": 0, "vmax": DISPLAY_SUV}

    for axes, axis, aspect in ((front, 1, z_mm / x_mm), (side, 0, z_mm / y_mm)):
        _draw(axes, suv.max(axis), aspect, **uptake)
        _contour(axes, assessed.max(axis), UNSEEN)
        for region, colour in contours:
            _contour(axes, region.max(axis), colour)
    _draw(normal, (healed * assessed).max(1), z_mm / x_mm, **uptake)
    _draw(anomaly, score.max(1), z_mm / x_mm, cmap="magma", vmin=0, vmax=2 * threshold)
    if scan.ct is not None:
        _draw(fused, upright(scan.ct)[:, depth], z_mm / x_mm, cmap="gray", vmin=-500, vmax=500)
    opacity = (suv[::-1, depth].T / (DISPLAY_SUV / 2)).clip(0, 0.75)
    _draw(fused, suv[:, depth], z_mm / x_mm, cmap="hot", vmin=0, vmax=DISPLAY_SUV, alpha=opacity)
    _contour(fused, mask[:, depth], "lime")

    titles = ("PET, from the front", "PET, from the side", "Healed", "Anomaly map", "Slice at the top score")
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
        for letter, place in zip("AP" if axes is side else "RL", (0.04, 0.96), strict=True):
            axes.text(place, 0.03, letter, color=UNSEEN, weight="bold", ha="center", transform=axes.transAxes)
    figure.savefig(png := io.BytesIO(), format="png", dpi=90, metadata={"Software": None})
    return png.getvalue()
