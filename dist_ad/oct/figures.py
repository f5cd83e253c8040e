"""Small pictures of a B-scan: beside its map, and with its ROI."""

import numpy as np
from PIL import Image
from scipy import ndimage

from dist_ad.data.store import Tile
from dist_ad.oct.anatomy.roi import resize
from dist_ad.oct.scan import BScan
from dist_ad.report.page import thumbnail

WIDTH = 448
FOUND, TRUE = (255, 110, 20), (40, 225, 210)


def heat(grey: np.ndarray, values: np.ndarray, threshold: float) -> np.ndarray:
    """Colour sets in at half the threshold."""
    opacity = (0.5 * (values / threshold - 0.5)).clip(0, 0.7)
    return np.stack([grey + opacity * (colour - grey) for colour in FOUND], -1).astype(np.uint8)


def _contour(picture: np.ndarray, region: np.ndarray | None, colour: tuple[int, int, int]) -> None:
    if region is not None:
        region = resize(region, picture.shape[:2])
        picture[region & ~ndimage.binary_erosion(region)] = colour


def overview(scan: BScan, values: np.ndarray, threshold: float) -> Image.Image:
    rows, columns = scan.pixels.shape
    shape = int(np.clip(WIDTH * rows / columns, WIDTH / 2, WIDTH * 0.8)), WIDTH
    grey = resize(scan.pixels, shape)
    coloured = heat(grey, resize(values, shape), threshold)
    _contour(coloured, scan.mask, TRUE)
    return Image.fromarray(np.hstack([np.stack([grey.astype(np.uint8)] * 3, -1), coloured]))


def tile(name: str, scan: BScan) -> Tile:
    picture = np.stack([resize(scan.pixels, (160, 224)).astype(np.uint8)] * 3, -1)
    _contour(picture, scan.roi, FOUND)
    _contour(picture, scan.mask, TRUE)
    facts = {"Size": "{1} x {0}".format(*scan.pixels.shape), "Label": scan.label}
    return Tile(name, thumbnail(picture, (224, 160)), facts)
