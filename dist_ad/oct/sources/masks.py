"""From the values of a mask to its lesions, and nothing else."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from dist_ad.errors import UserError

#: A mask that was saved without loss has no more values than this.
MOST_CLASSES = 32
WAYS_OUT = "Remove the mask, or write `none` in a manifest's mask column."


def without_ringing(frame: np.ndarray) -> np.ndarray:
    """Lossy formats ring round a mask's edges. The ripples are faint and fine, and a dim class is solid."""
    top, nearby = float(frame.max()), ndimage.maximum_filter(frame, 17)
    marked, floor = (frame > nearby / 2) & (nearby > top / 4), np.maximum(nearby / 7, top / 20)
    solid = ndimage.binary_opening((frame > floor) & (frame < 0.75 * top), np.ones((4, 4)))
    if not solid.any():
        return marked
    level = ndimage.maximum_filter(ndimage.minimum_filter(frame * solid, 3), 5)
    marked |= (level > 0) & (frame > level / 2)
    # Where a class meets a brighter one, its rim is below half of that one's level.
    seams = ndimage.grey_closing(marked, 5) & (frame > floor) & (ndimage.maximum_filter(level, 5) > 0)
    return marked | seams


def _is_layer_map(frame: np.ndarray) -> bool:
    # Some maps number the vitreous too.
    marked = frame != (frame[0, 0] if (frame[0] == frame[0, 0]).mean() > 0.9 else 0)
    thickness, width = marked.sum(0), frame.shape[1]
    runs = marked[0] + (marked[1:] & ~marked[:-1]).sum(0)
    crossings = marked[0] + (marked[1:] & (frame[1:] != frame[:-1])).sum(0)
    # Graders often trace only the middle of a scan, so half of it is enough for several bands or thin lines.
    alike = np.bincount(crossings[crossings >= np.where(thickness <= 3 * crossings, 2, 3)], minlength=1).max()
    classes = np.unique(frame[marked])
    wide_classes = len(classes) <= MOST_CLASSES and sum((frame == own).any(0).mean() > 0.75 for own in classes)
    if alike > width / 2 or wide_classes >= 3:
        return True
    # Lesions can be as wide as one band. But they are ragged, or have gaps, or taper at both ends.
    columns = np.flatnonzero(thickness)
    if len(columns) < 0.85 * width or np.bincount(runs[columns]).max() < 0.95 * np.ptp(columns):
        return False
    return bool(len(columns) == width or thickness[columns[[0, -1]]].max() > 0.4 * np.median(thickness[columns]))


def lesions_of(frames: Sequence[np.ndarray], path: object) -> list[np.ndarray]:
    """Every class counts as lesion."""
    frames = [np.nan_to_num(frame) if frame.dtype.kind == "f" else frame for frame in frames]
    masks = [frame > 0 for frame in frames]
    layered = [_is_layer_map(frame) for frame, mask in zip(frames, masks, strict=True) if mask.any()]
    if 2 * sum(layered) > len(layered):
        raise UserError(
            f"The mask {path} is a map of retinal layers, not of lesions: its bands or lines run across the scan. "
            + WAYS_OUT
        )
    if any(mask.mean() > 0.75 for mask in masks):
        raise UserError(f"The mask {path} marks nearly everything. Its background must be 0, or black.")
    return masks
