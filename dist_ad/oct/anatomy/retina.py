"""Brings any B-scan's retina into one frame: flat, at one scale and one contrast, with its two boundaries known."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from dist_ad.errors import UserError
from dist_ad.oct.anatomy.roi import resize, without_border

#: Scanners image about 2 mm of depth. Spread over this many rows, a healthy retina is about THICKNESS rows thick.
DEPTH_ROWS, THICKNESS = 288, 44
#: Disease moves the thickness of a retina's thinner part within these multiples. Beyond them, the scale is at fault.
PLAUSIBLE_THICKNESS = (0.75, 1.6)
COLUMNS, TRACED_COLUMNS = 448, 112
#: The frame's rows above and below the pigment epithelium.
ABOVE, BELOW = 104, 24
#: The grey of the vitreous, of the retina's median and of the pigment epithelium, in the frame.
VITREOUS, TISSUE, EPITHELIUM = 0.1, 0.42, 0.8


@dataclass(frozen=True, eq=False)
class Retina:
    #: (ABOVE + BELOW, COLUMNS)
    image: np.ndarray
    #: From the inner limiting membrane to the pigment epithelium, where the scan has pixels.
    inside: np.ndarray
    #: The scan's row of the epithelium in each of the frame's columns, and the scan's rows to one of the frame's.
    baseline: np.ndarray
    scale: float

    def to_scan(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A map over the frame, on the scan's own grid. It is 0 outside the frame."""
        widened = resize(values, (len(values), shape[1]))
        baseline = resize(self.baseline[None], (1, shape[1]))
        first = max(0, int(baseline.min() - ABOVE * self.scale))
        last = min(shape[0], int(baseline.max() + BELOW * self.scale) + 1)
        result = np.zeros(shape, np.float32)
        rows = (np.arange(first, last, dtype=np.float32)[:, None] - baseline) / self.scale + ABOVE
        result[first:last] = _at_rows(widened, rows, 0)
        return result


def _at_rows(image: np.ndarray, rows: np.ndarray, outside: float) -> np.ndarray:
    """Each column of `image`, interpolated at its own rows."""
    padded = np.pad(image, ((1, 2), (0, 0)), constant_values=outside).ravel()
    rows = (rows + 1).clip(0, len(image) + 1).astype(np.float32)
    whole = np.floor(rows)
    index = whole.astype(np.intp) * image.shape[1] + np.arange(image.shape[1])
    upper = padded[index]
    return upper + (rows - whole) * (padded[index + image.shape[1]] - upper)


def best_path(reward: np.ndarray, reach: int, stiffness: float) -> np.ndarray:
    """One row for each column, with the most reward less `stiffness` x each squared step of up to `reach` rows."""
    rows, columns = reward.shape
    penalty = (stiffness * np.arange(-reach, reach + 1) ** 2).astype(np.float32)
    totals = np.full((columns, rows + 2 * reach), -np.inf, np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(totals, rows, axis=1)
    totals[0, reach:-reach] = reward[:, 0]
    for column in range(1, columns):
        totals[column, reach:-reach] = reward[:, column] + (windows[column - 1] - penalty[:, None]).max(0)
    path = [int(totals[-1].argmax()) - reach]
    for column in range(columns - 2, -1, -1):
        path.append(path[-1] - reach + int((windows[column, :, path[-1]] - penalty).argmax()))
    return np.array(path[::-1])


def _smooth_floor(path: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """A smooth curve that passes under the path's bumps, so that flattening keeps drusen and detachments."""
    bending = np.diff(np.eye(len(path)), 3, axis=0)
    stiffness, weights = 3e3 * bending.T @ bending, trust
    for _ in range(6):
        curve = np.linalg.solve(np.diag(weights + 1e-6) + stiffness, (weights + 1e-6) * path)
        miss = path - curve
        weights = trust / (1 + (miss / np.where(miss < 0, 1.5, 4)) ** 2)
    return curve


def _shifted(image: np.ndarray, down: int) -> np.ndarray:
    return image[(np.arange(len(image)) - down).clip(0, len(image) - 1)]


def _trace(image: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The pigment epithelium's row and the retina's thickness in each traced column, with the scan `rows` high."""
    small = ndimage.gaussian_filter(resize(image, (rows, TRACED_COLUMNS)), (1.2, 0.5))
    dark, bright = np.quantile(small, 0.25), np.median(small.max(0))
    if bright - dark < 0.02:
        raise UserError("It shows no retina: no band is brighter than the background.")
    small = ((small - dark) / (bright - dark)).clip(0, 1.3)

    # The nerve fibres are as bright as the epithelium, but have no tissue above them.
    above = np.cumsum((5 * small - 0.6).clip(0, 1), axis=0)
    covered = ((_shifted(above, 9) - _shifted(above, 110)) / 16).clip(0, 1)
    ridge = (small - 0.25 * (_shifted(small, 9) + _shifted(small, -9))).clip(max=0.6)
    # And no layer below the epithelium is nearly as bright.
    brightest_below = _shifted(np.maximum.accumulate(ndimage.uniform_filter1d(small, 7, axis=1)[::-1])[::-1], -14)
    reward = ridge * (0.25 + 0.75 * covered) - 0.6 * (brightest_below - 0.5).clip(0, 0.4)
    path = best_path(reward, 8, 0.012)
    trust = ridge[path, np.arange(TRACED_COLUMNS)].clip(0.02, 0.6) ** 2
    baseline = _smooth_floor(path, trust / trust.mean())

    # The surface is the rise in brightness with the least tissue above it.
    height = 150
    flat = _at_rows(np.sqrt(small + 0.05), (baseline + np.arange(-height, -5)[:, None]).clip(0, rows - 1), 0)
    rise = (_shifted(flat, -2) - _shifted(flat, 2)).clip(max=0.3)
    above = np.cumsum((5 * flat**2 - 0.95).clip(0, 1), axis=0)
    reward = rise - 0.025 * (_shifted(above, 3) - _shifted(above, 60)).clip(max=12)
    return baseline, height - best_path(reward, 12, 0.004)


def _levels(flat: np.ndarray, inside: np.ndarray, vitreous: np.ndarray) -> np.ndarray:
    smooth = ndimage.uniform_filter(flat, (3, 5))
    dark = np.median(smooth[vitreous]) if vitreous.sum() > 200 else np.quantile(smooth, 0.05)
    bright = max(np.median(smooth[ABOVE - 5 : ABOVE + 5].max(0)), np.quantile(smooth[inside], 0.88), dark + 0.02)
    middle = np.clip((np.median(smooth[inside]) - dark) / (bright - dark), 0.25, 0.65)
    return dark + (bright - dark) * np.array([-0.3, 0, middle, 1, 2])


def find_retina(pixels: np.ndarray) -> Retina:
    image, border = without_border(pixels)
    rows = DEPTH_ROWS
    baseline, thickness = _trace(image, rows)
    relative = np.quantile(thickness, 0.35) / THICKNESS
    if not PLAUSIBLE_THICKNESS[0] < relative < PLAUSIBLE_THICKNESS[1]:
        rows = round(rows * np.clip(relative, 0.95, 1.15) / max(relative, 0.3))
        baseline, thickness = _trace(image, rows)
    baseline, thickness = (resize(curve[None], (1, COLUMNS))[0] for curve in (baseline, thickness))

    heights = np.arange(-ABOVE, BELOW, dtype=np.float32)[:, None]
    flat = _at_rows(resize(image, (rows, COLUMNS)), baseline + heights, np.nan)
    seen = ~np.isnan(flat)
    border = border | (np.ptp(pixels, axis=0) < 8)
    if border.any():
        seen &= _at_rows(resize(border.astype(np.float32), (rows, COLUMNS)), baseline + heights, 1) < 0.5
    inside = seen & (heights >= -thickness) & (heights <= 3)
    if not inside.any():
        raise UserError("It shows no retina.")
    levels = _levels(np.nan_to_num(flat), inside, seen & (abs(heights + thickness + 10) < 6))
    flat = np.interp(flat, levels, [VITREOUS - 0.2, VITREOUS, TISSUE, EPITHELIUM, EPITHELIUM + 0.6])
    scale = len(pixels) / rows
    return Retina(np.where(seen, flat, VITREOUS).astype(np.float32), inside, (baseline + 0.5) * scale - 0.5, scale)


def epithelium_seen(frame: np.ndarray) -> np.ndarray:
    """For each column, from 0 to 1: how plainly a bright epithelium lies under a dark outer retina around it."""
    smooth = ndimage.uniform_filter(frame[ABOVE - 20 : ABOVE + 5], (3, 5))
    return ((ndimage.uniform_filter1d(smooth[15:].max(0) - smooth[:13].min(0), 31) - 0.25) / 0.15).clip(0, 1)
