"""Readings that say whether a picture is one upright B-scan with a visible retina. `Oct.checks` has their limits."""

import math

import numpy as np
from PIL.Image import Resampling
from scipy import ndimage

from dist_ad.oct.anatomy.roi import resize, shrink, white_border

#: Readings are taken at this size, whatever the picture's. Speckle averages out in it, and the layers remain.
ROWS, COLUMNS = 144, 48
#: Tissue is brighter than this, where the background is 0 and the brightest layer 1.
TISSUE = 0.3
#: The fraction of the height that tissue fills in the picture that most scanners give.
USUAL_THICKNESS = 0.25
#: A healthy epithelium stands out by this much or more, and so do healthy layers from each other.
PLAIN_EPITHELIUM, PLAIN_LAYERS = 0.4, 0.2
#: Most of a B-scan's background stays this near to 0.
QUIET = 0.06


def _quantile(values: np.ndarray, fraction: float = 0.5) -> float:
    """On so few values, NumPy's own spends most of its time on its arguments."""
    return float(np.sort(values, axis=None)[int(fraction * values.size)])


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(-2) / np.sqrt((first * first).sum(-2) * (second * second).sum(-2) + 1e-6)


def _around(image: np.ndarray, rows: np.ndarray, offsets: range) -> np.ndarray:
    return image[(rows + np.array(offsets)[:, None]).clip(0, len(image) - 1), np.arange(COLUMNS)]


def _main_band(image: np.ndarray) -> np.ndarray:
    """In each column, the unbroken run of tissue that is the brightest."""
    mass = ndimage.uniform_filter1d(image.clip(0, 1), 15, axis=0, mode="constant")
    is_tissue = mass > 0.25 * mass.max(0)
    runs = np.cumsum(np.diff(is_tissue, axis=0, prepend=False), axis=0)
    return runs == runs[mass.argmax(0), np.arange(COLUMNS)]


def _likeness(image: np.ndarray) -> float:
    """How well the columns agree with their mean, once each is centred on its tissue."""
    weights = image.clip(min=0) ** 2
    centres = (np.arange(len(image)) @ weights / (weights.sum(0) + 1e-6)).round().astype(int)
    columns = _around(image, centres, range(-50, 51))
    columns -= columns.mean(0)
    return float(_cosines(columns, columns.mean(1, keepdims=True)).mean())


def _continuity(detail: np.ndarray) -> float:
    """How well a column's fine detail goes on in the next, at the best slope."""
    shifted = np.stack([detail[shift : len(detail) - 8 + shift, 1:] for shift in range(9)])
    return _quantile(_cosines(shifted, detail[4:-4, :-1]).max(0))


def _layering(band: np.ndarray) -> float:
    """How far the grey dips between two brighter layers. Disease leaves that in some of the columns."""
    walls = np.minimum(np.maximum.accumulate(band), np.maximum.accumulate(band[::-1])[::-1])
    return _quantile((walls - band).max(0), 0.75)


def _epithelium(image: np.ndarray, band: np.ndarray) -> float:
    """How far a thin line under other tissue stands out, where it goes on in the columns on both sides."""
    rows = np.arange(len(image))
    ridge = image - np.maximum(image[(rows - 5).clip(min=0)], image[(rows + 5).clip(max=len(image) - 1)])
    ridge *= band & (np.cumsum(image > 0.4 * TISSUE, axis=0) > 5)
    nearby = ndimage.maximum_filter1d(ridge, 7, axis=0)
    return _quantile(np.minimum(ridge[:, 1:-1], np.minimum(nearby[:, 2:], nearby[:, :-2])).max(0), 0.6)


def _uprightness(image: np.ndarray) -> float:
    """From -1 to 1. Tissue begins at once at the retina's surface, and fades slowly below the choroid."""
    faint = image.clip(0, TISSUE)
    cubes = (steps := faint[3:] - faint[:-3]) * steps * steps
    return _quantile(cubes.sum(0) / (abs(cubes).sum(0) + 1e-6))


def _normalised(small: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """With the background at 0 and the brightest layer at 1; the same, smoothed; and the greys between the two."""
    sharp = small.astype(np.float32)
    smooth = ndimage.uniform_filter1d(sharp, 3, axis=0)
    contrast = max(_quantile(smooth.max(0)), 1)
    return sharp / contrast, smooth / contrast, contrast


def looks(pixels: np.ndarray) -> dict[str, float]:
    # A thin white border is grey at this size, so the rim is left out.
    small = shrink(pixels, (ROWS + 4, COLUMNS + 2))
    border, small = white_border(small)[2:-2, 1:-1], small[2:-2, 1:-1]
    background = 0 if border.all() else _quantile(small[~border], 0.2)
    small = np.where(border, 0, small - background)
    sharp, image, contrast = _normalised(small)
    if contrast <= 1:
        return {"contrast": 0}
    thickness, uprightness = _quantile((image > TISSUE).mean(0)), _uprightness(image)
    mass, surface = image.clip(min=0).sum(0) + 0.1, (image > TISSUE).argmax(0)
    mass /= _quantile(mass)
    is_clear = (surface > 3) & (abs(_around(image, surface, range(-20, -3)).mean(0)) < 0.2)

    is_flat = (np.diff(small, axis=0)[:, 1:] == 0) & (np.diff(small, axis=1)[1:] == 0)
    # Unaveraged, writing shows its paper between the strokes.
    single = shrink(pixels, (ROWS + 4, COLUMNS + 2), Resampling.NEAREST)[2:-2, 1:-1]
    is_tissue, is_paper = small > TISSUE * contrast, abs(single - background) < 0.05 * contrast

    # Layers are sought at one scale, however closely the picture was cropped.
    if (scale := USUAL_THICKNESS / max(thickness, USUAL_THICKNESS)) < 1:
        sharp, image, _ = _normalised(resize(small, (round(ROWS * scale), COLUMNS)))
    band, excess = _main_band(image), (image - TISSUE).clip(min=0)
    signs = {
        "coverage": float(np.mean(abs(np.log(mass)) < 0.6)),
        "reach": min(float(max(mass[:2].mean(), mass[-2:].mean())) / 0.75, 1),
        "vitreous": float(is_clear.mean()),
        "likeness": _likeness(image),
        "continuity": _continuity((sharp - ndimage.uniform_filter1d(sharp, 9, axis=0)) * band),
    }
    layering, epithelium = _layering(image * band), _epithelium(image, band)
    # Disease weakens one sign or two. What passes each by chance passes most of them narrowly.
    resemblance = math.prod(signs.values()) * math.sqrt(max(uprightness, 0) * scale)
    resemblance *= min(epithelium / PLAIN_EPITHELIUM, 1) * min(layering / PLAIN_LAYERS, 1)
    # A close crop has little but choroid below the band, and some scanners' vitreous is hazy.
    backgrounds = abs(image[~band]), abs(image[~np.maximum.accumulate(band)])
    clutter = min(_quantile(own, 0.6) if own.size else 0 for own in backgrounds)
    return signs | {
        "contrast": contrast,
        "flatness": float(is_flat[is_tissue[1:, 1:]].mean()),
        "gaps": float(is_paper[is_tissue].mean()),
        "thickness": thickness,
        "stray": float(excess[~band].sum() / (excess.sum() + 1e-6)),
        "layering": layering,
        "epithelium": epithelium,
        "uprightness": uprightness,
        "resemblance": resemblance * (QUIET / max(clutter, QUIET)) ** 2,
    }
