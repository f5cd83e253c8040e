"""B-scans as each detector's networks see them."""

import numpy as np

from dist_ad.oct.anatomy.retina import find_retina
from dist_ad.oct.anatomy.roi import gabor_roi, resize, without_border
from dist_ad.oct.scan import BScan

Arrays = dict[str, np.ndarray]


def square_view(scan: BScan, side: int) -> Arrays:
    image, _ = without_border(scan.pixels)
    roi = gabor_roi(image) if scan.roi is None else scan.roi
    return {"image": (255 * resize(image, (side, side))).round().astype(np.uint8), "roi": resize(roi, (side, side))}


def flat_view(scan: BScan) -> Arrays:
    retina = find_retina(scan.pixels)
    return {"image": retina.image.astype(np.float16), "inside": retina.inside}
