"""Finds the B-scan in a picture that holds more: margins, captions, a fundus panel. A clean scan is left as it is."""

from dataclasses import dataclass

import numpy as np

from dist_ad.evaluation.competence import Readings, reason
from dist_ad.oct.anatomy.looks import looks
from dist_ad.oct.anatomy.panels import BLANK, Box, panels
from dist_ad.oct.anatomy.roi import WHITE, shrink
from dist_ad.oct.checks import CHECKS
from dist_ad.oct.scan import BScan

#: Scanners shift a scan to align it, and leave a strip of up to these fractions of its height and of its width.
WHITE_SHIFT, BLACK_SHIFT = (0.2, 0.1), (0.06, 0.06)
#: A clean scan may have this many odd lines at each edge.
RIM = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Cutout(BScan):
    #: Where it lies in its picture, and how many B-scans were found there.
    box: Box
    b_scans: int

    def readings(self) -> Readings:
        return looks(self.pixels) | {"b_scans": self.b_scans}


def bright_on_dark(pixels: np.ndarray) -> np.ndarray:
    """Most of a B-scan is background, and the retina stands out from it to one side."""
    greys = np.sort(pixels[:: len(pixels) // 64 + 1, :: pixels.shape[1] // 32 + 1], axis=None, kind="stable")
    darkest, low, median, lightest = greys[(np.array([0.02, 0.3, 0.5, 0.98]) * len(greys)).astype(int)].tolist()
    return 255 - pixels if low > 127 and median - darkest > lightest - median else pixels


def _has_ink(strip: np.ndarray, paper: int) -> bool:
    """Writing has paper above and below it, unlike the part of the scan that a slanting border leaves in a strip."""
    away = abs(strip.astype(np.int16) - paper)
    is_enclosed = np.maximum.accumulate(away < 30) & np.maximum.accumulate(away[::-1] < 30)[::-1]
    return bool(np.count_nonzero((is_enclosed & (away > 128)).any(0)) > 12)


def _is_scanners_border(pixels: np.ndarray, box: Box) -> bool:
    """Whether all outside `box` is what a shift leaves: a narrow strip, white or black, at one end of each axis."""
    for axis, lines in enumerate((pixels[:, box[1]], pixels[box[0]].T)):
        strips = [strip for strip in (lines[: box[axis].start], lines[box[axis].stop :]) if len(strip) > RIM]
        for strip in strips:
            is_white = np.mean(strip >= WHITE) > 0.7 and shrink(strip, (1, 64)).min() > 200
            widest = WHITE_SHIFT[axis] if is_white else BLACK_SHIFT[axis] if strip.mean() < 3 * BLANK else 0
            if len(strips) > 1 or len(strip) > widest * len(lines) or _has_ink(strip, 255 if is_white else 0):
                return False
    return True


def _without_white_rows(pixels: np.ndarray, box: Box) -> Box:
    """A white margin has no straight edge where it meets a scan's own white border."""
    kept = box[0].start + np.flatnonzero(bright_on_dark(pixels[box]).min(1) < WHITE)
    return (slice(int(kept[0]), int(kept[-1]) + 1), box[1]) if len(kept) else box


def _level_with_others(pixels: np.ndarray, box: Box, others: list[Box]) -> Box:
    """A black footer has no edge against a scan's black background, but a fundus panel ends where the scan does."""
    own, columns = box
    beside = [rows for rows, _ in others if own.start <= rows.start and rows.stop <= own.stop]
    start, stop = min((rows.start for rows in beside), default=0), max((rows.stop for rows in beside), default=0)
    rest = np.concatenate([pixels[own.start : start, columns], pixels[stop + RIM : own.stop, columns]])
    is_level = stop - start > 0.72 * (own.stop - own.start) and rest.size and np.ptp(rest) <= BLANK
    return (slice(start, stop), columns) if is_level else box


def find_b_scan(pixels: np.ndarray) -> tuple[Box, int]:
    """Its box, and the number of B-scans that were found. Unless that is one, the box is the whole picture."""
    whole = slice(0, pixels.shape[0]), slice(0, pixels.shape[1])
    boxes = found = panels(pixels)
    if len(found) > 1:
        boxes = [box for box in found if not reason(CHECKS, looks(bright_on_dark(pixels[box])), {})]
    if len(boxes) != 1:
        return whole, len(boxes)
    found.remove(box := boxes[0])
    box = _without_white_rows(pixels, _level_with_others(pixels, box, found) if found else box)
    return whole if _is_scanners_border(pixels, box) else box, 1


def cut_out(scan: BScan) -> Cutout:
    box, count = find_b_scan(scan.pixels)
    pixels = bright_on_dark(part := scan.pixels[box])
    # A store's ROI is that of the whole picture.
    roi = scan.roi if pixels is part and part.shape == scan.pixels.shape else None
    mask = None if scan.mask is None else scan.mask[box]
    return Cutout(np.ascontiguousarray(pixels), scan.label, mask, scan.spacing_mm, roi, box=box, b_scans=count)
