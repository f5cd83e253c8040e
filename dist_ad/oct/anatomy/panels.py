"""Divides a picture into its panels, at straight edges, margins and captions."""

from itertools import pairwise

import numpy as np

from dist_ad.oct.anatomy.roi import shrink

#: Rows and columns.
Box = tuple[slice, slice]

#: A line whose greys span no more than this is blank. Compression leaves a little.
BLANK = 4
#: Lines are compared in this many stretches, over each of which speckle averages out.
STRETCHES = 32
#: A panel has at least this fraction of each of the picture's sides, and this many pixels.
LEAST_FRACTION, LEAST_PIXELS = 0.12, 32


def _steps(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each line and stretch: the lasting change of grey across it, and four changes just before and after."""
    padded = lines[np.arange(-5, len(lines) + 5).clip(0, len(lines) - 1)].astype(np.float32)
    steps = abs(padded[2:] - padded[:-2])
    # A thin line, as of an icon, has the same grey on both sides.
    lasting = np.minimum(steps[4:-4], abs(padded[8:-2] - padded[2:-8]))
    return lasting, np.stack([steps[:-8], steps[1:-7], steps[7:-1], steps[8:]])


def _is_join(strip: np.ndarray) -> bool:
    """Whether its middle columns differ far more than its other neighbours. A border may lie between two scans."""
    steps = abs(np.diff(shrink(strip, (3 * STRETCHES, strip.shape[1])).astype(np.float32))).mean(0)
    # JPEG leaves a step at every eighth column.
    ratios = steps[8:-8] / (np.maximum((steps[:-16] + steps[16:]) / 2, np.sort(steps)[len(steps) // 2]) + 0.1)
    return bool(ratios[len(ratios) // 2] > 2.6 or ratios.max() > 4.5)


def _column_cuts(pixels: np.ndarray) -> np.ndarray:
    """Whether there is a cut after each column. A retina crosses every column of its scan."""
    lines = shrink(pixels, (STRETCHES, pixels.shape[1])).T
    steps, around = _steps(lines)
    sharpness = steps.mean(1) / (around.mean(2).max(0) + 0.3)
    # The edge of a shadow or of the optic disc is sharp too, but does not reach through the vitreous.
    is_whole = (steps > 2 * around.max(0) + 1).mean(1) > 0.6
    is_black = (lines <= 1).mean(1) > 0.7
    cuts = (sharpness > 3) & is_whole | (sharpness > 4) & (np.roll(is_black, 1) | np.roll(is_black, -1))
    cuts = cuts[1:] & cuts[:-1] | np.diff(np.ptp(pixels, axis=0) <= BLANK)
    # Compressed writing leaves no blank column beside it, but a dark one, at which the retina ends at once.
    peaks = np.pad(lines.max(1), 1, "edge")
    is_dark, is_lit = peaks <= 3 * BLANK, peaks > 15 * BLANK
    cuts |= np.diff(is_dark[1:-1]) & (is_dark[2:-1] & is_lit[:-3] | is_dark[1:-2] & is_lit[3:])
    return cuts


def _joins(pixels: np.ndarray) -> np.ndarray:
    """B-scans that lie side by side are equally wide, and a fundus panel is square. A faint edge counts there."""
    height, width = pixels.shape
    cuts, squares = np.zeros(width - 1, bool), [height, width - height] if width > 2 * height else []
    for join in (width // 3, width // 2, 2 * width // 3, *squares) if min(height, width) >= 2 * LEAST_PIXELS else ():
        cuts[join - 1] = _is_join(pixels[:, join - 12 : join + 12])
    return cuts


def _row_cuts(pixels: np.ndarray) -> np.ndarray:
    """Whether there is a cut after each row. A blank row may be the scan's own vitreous, so it is no reason for one."""
    steps, around = _steps(shrink(pixels, (len(pixels), STRETCHES)))
    is_edge = (steps > 2 * around.max(0) + 1).mean(1) > 0.7
    cuts, spans = is_edge[1:] & is_edge[:-1], np.ptp(pixels, axis=1)
    runs = np.flatnonzero(np.diff(spans > BLANK, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in runs:
        is_caption = stop - start < np.diff(runs).max() / 3 and spans[start:stop].max() > 100
        for edge, blank in ((start, start - 1), (stop - 1, stop)):
            if 0 <= blank < len(pixels):
                # Speckle ends along a straight line, even where a margin has the background's grey.
                ends = np.mean(abs(pixels[edge] - pixels[blank].mean()) > 2) > 0.4
                cuts[min(edge, blank)] |= is_caption or ends
    return cuts


def panels(pixels: np.ndarray) -> list[Box]:
    least = [max(LEAST_PIXELS, LEAST_FRACTION * side) for side in pixels.shape]

    def divide(box: Box) -> list[Box]:
        if np.ptp(pixels[box]) <= BLANK:
            return []
        # Joins come last, since a letter of a caption would pass for one.
        for axis, find in ((1, _column_cuts), (0, _row_cuts), (1, _joins)):
            start, stop = box[axis].start, box[axis].stop
            # Many clean scans have an odd line or two at their very edge.
            if cuts := [
                cut
                for cut in (np.flatnonzero(find(pixels[box])) + start + 1).tolist()
                if 2 < cut < pixels.shape[axis] - 2
            ]:
                spans = [slice(a, b) for a, b in pairwise([start, *cuts, stop]) if b - a >= least[axis]]
                return [panel for span in spans for panel in divide((box[0], span) if axis else (span, box[1]))]
        return [box]

    return divide((slice(0, pixels.shape[0]), slice(0, pixels.shape[1])))
