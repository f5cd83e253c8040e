"""The paper's preprocessing: white borders filled, and the retina's region from horizontal Gabor filters."""

import numpy as np
from PIL import Image
from PIL.Image import Resampling
from scipy import ndimage
from skimage.filters import threshold_otsu

from dist_ad.oct.scan import Arrays, BScan

WHITE = 245
#: The region is found at this size, whatever the scan's.
WORKING_SHAPE = (256, 128)
GABOR_WAVELENGTHS = (6, 12, 24)


def resize(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Bilinear, and averaging where it shrinks. Masks stay masks, and all else becomes float32."""
    resized = np.array(Image.fromarray(image.astype(np.float32)).resize((shape[1], shape[0]), Resampling.BILINEAR))
    return resized > 0.5 if image.dtype == bool else resized


def shrink(pixels: np.ndarray, shape: tuple[int, int], method: Resampling = Resampling.BOX) -> np.ndarray:
    """By default the mean of each block. It stays in 8 bits, which is much the quickest."""
    return np.asarray(Image.fromarray(pixels).resize(shape[::-1], method))


def white_border(pixels: np.ndarray) -> np.ndarray:
    """The white regions that touch the edge, which exports leave where they shift or turn a scan."""
    white = pixels >= WHITE
    rim = np.concatenate([white[0], white[-1], white[:, 0], white[:, -1]])
    if not rim.any():
        return np.zeros_like(white)
    regions, count = ndimage.label(white)
    contact = np.bincount(np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]]), minlength=count + 1)
    # A saturated layer reaches the edge too, but only with its end.
    is_border = contact >= 0.04 * min(pixels.shape)
    is_border[0] = False
    # Compression and resampling leave a grey seam.
    return ndimage.maximum_filter(is_border[regions], 2 * max(2, round(min(pixels.shape) / 250)) + 1)


def without_border(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scan from 0 to 1 with its border set to the background's grey, and where that border was."""
    border, image = white_border(pixels), pixels.astype(np.float32) / 255
    if border.any():
        rest = image[~border]
        image[border] = np.quantile(rest[::7], 0.4) if rest.size else 0
    return image, border


def _gabor_energy(image: np.ndarray, wavelength: float) -> np.ndarray:
    sigma = 0.4 * wavelength
    rows = np.arange(-int(3 * sigma), int(3 * sigma) + 1)
    envelope = np.exp(-0.5 * (rows / sigma) ** 2)
    wave = np.exp(2j * np.pi * rows / wavelength)
    # Without its mean, the filter ignores how bright the background is.
    kernel = envelope * (wave - np.average(wave, weights=envelope)) / envelope.sum()
    along = ndimage.gaussian_filter1d(image, sigma / 4, axis=1, truncate=3)
    return np.hypot(*(ndimage.correlate1d(along, part, axis=0) for part in (kernel.real, kernel.imag)))


def gabor_roi(image: np.ndarray) -> np.ndarray:
    """The layered band of a scan without borders. Each column is filled, so that dark fluid stays inside."""
    small = resize(image, WORKING_SHAPE)
    # The root keeps the few brightest layers from setting the threshold alone.
    response = np.sqrt(np.max([_gabor_energy(small, wavelength) for wavelength in GABOR_WAVELENGTHS], axis=0))
    layered = ndimage.grey_closing(response > 0.88 * threshold_otsu(response), size=(7, 7))
    regions, count = ndimage.label(layered)
    if not count:
        return np.zeros(image.shape, bool)
    areas = np.bincount(regions.ravel())[1:]
    kept = np.concatenate([[False], areas >= 0.06 * areas.max()])[regions]
    filled = np.maximum.accumulate(kept) & np.maximum.accumulate(kept[::-1])[::-1]
    return resize(filled, image.shape)


def square_view(scan: BScan, side: int) -> Arrays:
    image, _ = without_border(scan.pixels)
    roi = gabor_roi(image) if scan.roi is None else scan.roi
    return {"image": (255 * resize(image, (side, side))).round().astype(np.uint8), "roi": resize(roi, (side, side))}
