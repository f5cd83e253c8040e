"""Synthetic B-scans of a layered retina, with fluid or drusen in half of those that are held out."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from dist_ad.distributed.threads import for_each
from dist_ad.files import replacing, seed_from
from dist_ad.oct.settings import OctPhantoms

SHAPE = (256, 384)
#: From the epithelium up: each layer's thickness in pixels, its grey, and how much of it the fovea takes away.
LAYERS = [(4, 0.85, 0), (2, 0.45, 0), (2, 0.8, 0), (11, 0.2, -0.3)]
LAYERS += [(4, 0.45, 1), (5, 0.25, 1), (10, 0.48, 1), (3, 0.75, 1)]
OUTER_NUCLEAR = 3
VITREOUS = 0.08


def phantom(seed: int, diseased: bool) -> tuple[np.ndarray, np.ndarray]:
    """The picture in 8 bits, and its lesions."""
    rng = np.random.default_rng(seed)
    rows, across = np.arange(SHAPE[0])[:, None], np.linspace(-1, 1, SHAPE[1])
    floor = rng.uniform(140, 175) + rng.uniform(-15, 15) * across - rng.uniform(0, 25) * across**2
    fovea = np.exp(-(((across - rng.uniform(-0.1, 0.1)) / rng.uniform(0.1, 0.16)) ** 2)) * rng.uniform(0.7, 0.95)
    site = (1 - ((across - rng.uniform(-0.5, 0.5)) / rng.uniform(0.15, 0.35)) ** 2).clip(min=0)
    has_fluid = diseased and rng.random() < 0.75
    drusen = rng.uniform(8, 14) * site * np.sin(across * rng.uniform(15, 30)) ** 2 * (diseased and not has_fluid)

    vessels = ndimage.gaussian_filter(rng.normal(size=SHAPE), (2, 3)) * 8
    choroid = VITREOUS + (0.4 + 0.08 * vessels) * np.exp(-(rows - floor).clip(min=0) / rng.uniform(18, 30))
    image = np.where(rows > floor - drusen, choroid, VITREOUS)
    mask = (rows <= floor) & (rows > floor - drusen) & (drusen > 2)
    bottom, scale = floor - drusen, rng.uniform(0.92, 1.1)
    for number, (thickness, grey, pit) in enumerate(LAYERS):
        height = scale * thickness * (1 - pit * fovea) * (1 - 0.15 * across**2)
        if number == OUTER_NUCLEAR:
            height = height + has_fluid * rng.uniform(12, 26) * site**2 - 0.5 * drusen
        image = np.where((rows <= bottom) & (rows > bottom - height), grey, image)
        if number == OUTER_NUCLEAR and has_fluid:
            for column in rng.choice(np.flatnonzero(site > 0.6), rng.integers(2, 6)):
                down = (rows - bottom[column] + height[column] / 2) / (0.42 * height[column])
                mask |= down**2 + ((np.arange(SHAPE[1]) - column) / rng.uniform(5, 14)) ** 2 < 1
        bottom = bottom - height
    image = np.where(mask, 0.05 if has_fluid else 0.55, image)
    shadows = ndimage.gaussian_filter1d((rng.random(SHAPE[1]) < 0.01) * 2.0, 1.5).clip(max=0.6)
    image = ndimage.gaussian_filter(image * (1 - shadows * (rows > bottom + 8)), 0.8) * rng.uniform(0.85, 1.1)
    image = image * rng.gamma(40, 1 / 40, SHAPE) + rng.normal(0, rng.uniform(0.01, 0.03), SHAPE)
    if rng.random() < 0.3:
        image[(rows < rng.uniform(5, 20) + rng.uniform(-12, 12) * across)] = 1
    return (255 * image.clip(0, 1)).astype(np.uint8), mask


def _write(path: Path, diseased: bool) -> None:
    pixels, mask = phantom(seed_from("phantom", path.stem), diseased)
    Image.fromarray(pixels).save(path)
    if diseased:
        Image.fromarray(mask).save(path.with_stem(f"{path.stem}_mask"))


def write_phantoms(root: Path, settings: OctPhantoms, external: bool = False) -> None:
    """External ones are as many as the test scans, and differ only in their seeds."""
    counts = {"external": settings.test} if external else settings.model_dump()
    with replacing(root) as draft:
        work = {}
        for split, count in counts.items():
            for number in range(count):
                diseased = split != "train" and number % 2 == 1
                path = draft / split / ("abnormal" if diseased else "normal") / f"{split}{number:04d}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                work[path.stem] = partial(_write, path, diseased)
        for_each("phantoms", work)
