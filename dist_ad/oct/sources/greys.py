"""From the values of a file to 8 bits of grey, bright on dark."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from PIL import Image
from scipy import ndimage

from dist_ad.errors import UserError
from dist_ad.oct.anatomy.cutout import bright_on_dark, find_b_scan

#: A pixel is coloured if its channels differ by more than this, of 255. Compression and slight tints stay below it.
CHROMA = 40
#: The whites that floats are scaled to, and the fraction by which filtering and resampling may overshoot them.
WHITES, OVERSHOOT = (1, 255, 1023, 4095, 65535), 0.15
#: Scaled values that span fewer greys than this are stretched.
LEAST_GREYS = 32


def _erase_lines(grey: np.ndarray, coloured: np.ndarray) -> None:
    """Viewers draw layers and cursors in thin coloured lines. An icon is short, and stays."""
    marks, _ = ndimage.label(ndimage.maximum_filter(coloured & ~ndimage.grey_opening(coloured, 5), 3))
    is_long = [max(np.divide(marks[box].shape, grey.shape)) > 0.25 for box in ndimage.find_objects(marks)]
    if any(is_long):
        lines = np.array([False, *is_long])[marks] & ndimage.binary_dilation(coloured)
        grey[:] = grey[tuple(ndimage.distance_transform_edt(lines, return_distances=False, return_indices=True))]


def _luminance(colours: np.ndarray) -> np.ndarray:
    if colours.dtype == np.uint8 and colours.shape[-1] == 3:
        return np.array(Image.fromarray(colours).convert("L"))
    mean = colours.mean(-1, np.float32)
    return mean if colours.dtype.kind == "f" else mean.round().astype(colours.dtype)


def without_colour(values: np.ndarray, path: object, is_mask: bool = False) -> np.ndarray:
    """`values` has its channels last, if it has any. False colour is refused."""
    if values.ndim == 2 or values.shape[-1] == 1:
        return values.reshape(values.shape[:2])
    colours = values[..., : 3 if values.shape[-1] > 2 else 1]
    # No viewer shows what lies under a transparent pixel. Some writers leave all of the channel at 0.
    if values.shape[-1] in (2, 4) and values[..., -1].any():
        colours = colours * (values[..., -1:] > 0)
    highest, lowest = (reduce(extreme, np.moveaxis(colours, -1, 0)) for extreme in (np.maximum, np.minimum))
    if is_mask:
        return highest
    grey, white = _luminance(colours), max(float(highest.max()), 1 if values.dtype.kind == "f" else 255)
    if (coloured := highest - lowest > np.array(CHROMA * white / 255, values.dtype)).any():
        # Margins and a fundus panel may have any colour.
        box, _ = find_b_scan(standardised([grey], path)[0])
        if coloured[box].sum() > 0.3 * np.count_nonzero(highest[box] > white / 4):
            raise UserError(
                f"{path} is in colour, as a photograph or a false-colour scan is. Export the B-scan in grey."
            )
        _erase_lines(grey[box], coloured[box])
    return grey


def _black_and_white(low: float, high: float, is_float: bool) -> tuple[float, float]:
    if is_float:
        fitting = (
            white for white in WHITES if -OVERSHOOT * white <= low and white / 4 < high <= (1 + OVERSHOOT) * white
        )
        return (0, white) if (white := next(fitting, None)) else (low, high if high > low else low + 1)
    # Files of 16 bits often use only 8, 10 or 12 of them.
    black = min(0, low)
    span = 1 if high - black <= 1 else max(255, 2 ** math.ceil(math.log2(high - black + 1)) - 1)
    return (low, high) if LEAST_GREYS <= high - low < LEAST_GREYS * span / 255 else (black, black + span)


def standardised(frames: Sequence[np.ndarray], path: object) -> list[np.ndarray]:
    if any(frame.dtype != np.uint8 for frame in frames):
        if not all(np.isfinite(frame).all() for frame in frames):
            raise UserError(f"{path} holds pixels that are NaN or infinite. Replace them.")
        low, high = min(float(frame.min()) for frame in frames), max(float(frame.max()) for frame in frames)
        black, white = _black_and_white(low, high, frames[0].dtype.kind == "f")
        scaled = ((frame.astype(np.float32) - black) * (255 / (white - black)) for frame in frames)
        frames = [frame.round().clip(0, 255).astype(np.uint8) for frame in scaled]
    return [bright_on_dark(frame) for frame in frames]
