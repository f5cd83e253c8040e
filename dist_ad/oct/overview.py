"""A small picture of a B-scan beside its map."""

import numpy as np
from PIL import Image
from scipy import ndimage

from dist_ad.oct.roi import resize
from dist_ad.oct.scan import BScan

WIDTH = 448
FOUND, TRUE = (255, 110, 20), (40, 225, 210)


def heat(grey: np.ndarray, values: np.ndarray, threshold: float) -> np.ndarray:
    """Colour sets in at half the threshold."""
    share = (0.5 * (values / threshold - 0.5)).clip(0, 0.7)
    return np.stack([grey + share * (colour - grey) for colour in FOUND], -1).astype(np.uint8)


def overview(scan: BScan, values: np.ndarray, threshold: float) -> Image.Image:
    rows, columns = scan.pixels.shape
    shape = int(np.clip(WIDTH * rows / columns, WIDTH / 2, WIDTH * 0.8)), WIDTH
    grey = resize(scan.pixels, shape)
    coloured = heat(grey, resize(values, shape), threshold)
    if scan.mask is not None:
        truth = resize(scan.mask, shape)
        coloured[truth & ~ndimage.binary_erosion(truth)] = TRUE
    return Image.fromarray(np.hstack([np.stack([grey.astype(np.uint8)] * 3, -1), coloured]))
