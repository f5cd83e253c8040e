"""Made-up lesions, drawn from shapes and noise alone. No real tumour, mask or site goes into them.

The ranges are wide on purpose. Whatever a network can tell from its training scans' own uptake, it calls a lesion, so
a real lesion needs only to lie within them.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dist_ad.pet.scan import BODY_SUV

DIAMETER_MM, BULKY_DIAMETER_MM, BULKY_PROBABILITY = (9, 55), (55, 130), 0.06
SLENDER_PROBABILITY = 0.25
SUV = (2.5, 30)
#: Wider lesions are made less faint, as faint uptake that wide is nearly always muscle or an organ.
FAINT_RADIUS_MM = 18
#: The scanner's blur, as a full width at half maximum.
BLUR_MM = (5, 12)
#: A lesion must reach this multiple of the uptake that it lies in, and this SUV. No reader would outline a fainter one.
LEAST_CONTRAST, LEAST_SUV = 1.6, 1.8
#: Clinics outline a small lesion at this fraction of its peak.
OUTLINE_FRACTION = 0.41
SITE_STEP_MM = 12
#: Tumours beside the bladder, the heart or a kidney are the hardest to tell, so sites there are this much likelier.
BESIDE_HOT, HOT_ORGAN_SUV = 4, 6


class Lesion(NamedTuple):
    """In a box of its own."""

    #: The fraction of each voxel that it fills, before and after the scanner's blur.
    solid: np.ndarray
    blurred: np.ndarray
    suv: np.ndarray
    outline: np.ndarray


def _log_uniform(rng: np.random.Generator, bounds: tuple[float, float]) -> float:
    return math.exp(rng.uniform(*np.log(bounds)))


def smooth_noise(rng: np.random.Generator, axes_mm: list[np.ndarray], scale_mm: float) -> np.ndarray:
    """Of unit variance, with lumps about `scale_mm` apart."""
    knots = [np.arange(axis[0] - scale_mm * rng.random(), axis[-1] + scale_mm, scale_mm) for axis in axes_mm]
    noise = rng.standard_normal([len(own) for own in knots], np.float32)
    for axis, own in zip(axes_mm, knots, strict=True):
        weights = np.exp(-np.square((axis[:, None] - own) / scale_mm) / 0.8)
        noise = np.tensordot(noise, (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype("f"), (0, 1))
    return noise


def make_lesion(rng: np.random.Generator, spacing_mm: np.ndarray, blur_mm: float) -> Lesion:
    """One to four lumpy lobes of uneven uptake. The larger it is, the more often its middle is necrotic."""
    radius = _log_uniform(rng, BULKY_DIAMETER_MM if rng.random() < BULKY_PROBABILITY else DIAMETER_MM) / 2
    halves = np.ceil((1.9 * radius + blur_mm) / spacing_mm).astype(int)
    axes = [(np.arange(-n, n + 1) + rng.uniform(-0.5, 0.5)) * mm for n, mm in zip(halves, spacing_mm, strict=True)]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).astype(np.float32)
    # Some grow along a wall or a vessel, and are flat or long, and bent.
    is_slender = radius < BULKY_DIAMETER_MM[0] / 2 and rng.random() < SLENDER_PROBABILITY
    stretch, distances = np.array([-0.8, rng.uniform(-0.4, 0.4), 0.3]) * is_slender, []
    for lobe in range(rng.choice([1, 1, 1, 2, 3, 4])):
        centre, size = (rng.uniform(-0.8, 0.8, 3) * radius, rng.uniform(0.4, 0.8)) if lobe else (np.zeros(3), 1)
        to_unit = Rotation.random(rng=rng).as_matrix() / (size * radius * np.exp(stretch + rng.uniform(-0.4, 0.4, 3)))
        own = (points - centre.astype("f")) @ to_unit.astype("f")
        own[..., 0] += is_slender * rng.uniform(0, 2) * np.square(own[..., 2])
        distances.append(np.sqrt(np.square(own).sum(-1)))
    depth_mm = radius * (1 - np.min(distances, 0) + rng.uniform(0, 0.2) * smooth_noise(rng, axes, 0.7 * radius))
    solid = (0.5 + depth_mm / spacing_mm.mean()).clip(0, 1)

    uptake = np.exp(rng.uniform(0, 0.4) * smooth_noise(rng, axes, _log_uniform(rng, (8, 30))))
    if rng.random() < min(0.6, (radius - 12) / 40):
        rim_mm = rng.uniform(0.2, 0.7) * radius * (1 + 0.4 * smooth_noise(rng, axes, radius))
        uptake *= 1 - rng.uniform(0.6, 1) * (0.5 + (depth_mm - rim_mm) / 8).clip(0, 1)
    else:
        # Uptake often falls off towards the edge.
        uptake *= 1 + rng.uniform(0, 1.5) * (depth_mm / radius).clip(0, 1)
    sigmas = blur_mm / 2.355 / spacing_mm
    blurred, suv = (ndimage.gaussian_filter(x, sigmas, mode="constant", truncate=3) for x in (solid, solid * uptake))
    peak = _log_uniform(rng, (SUV[0] * np.clip(radius / FAINT_RADIUS_MM, 1, 2), SUV[1]))
    # The blur takes from a small lesion's peak.
    suv *= peak * blurred.max() ** 0.5 / max(suv.max(), 1e-6)
    suv *= 1 + rng.uniform(0, 0.08) * smooth_noise(rng, axes, max(6, blur_mm))
    # A bulky lesion is outlined whole, however uneven.
    return Lesion(solid, blurred, suv, (suv >= OUTLINE_FRACTION * suv.max()) | (blurred > 0.6))


def _sites(
    rng: np.random.Generator, suv: np.ndarray, ct: np.ndarray | None, spacing_mm: np.ndarray, count: int
) -> np.ndarray:
    """Anywhere in the body, but more often deep in it, near uptake, and in bone or lung."""
    steps = (SITE_STEP_MM / spacing_mm).round().clip(min=1).astype(int)
    coarse = tuple(slice(None, None, step) for step in steps)
    uptake = suv[coarse].clip(0, 3)
    body = uptake > BODY_SUV
    weights = ndimage.uniform_filter(body.astype("f"), 5) ** 4 * (0.5 + ndimage.uniform_filter(uptake, 3)) * body
    is_hot = suv[coarse] > HOT_ORGAN_SUV
    weights *= np.where(ndimage.maximum_filter(is_hot, 5) & ~is_hot, BESIDE_HOT, 1)
    if ct is not None:
        weights *= 1 + (ct[coarse] > 150) + (ct[coarse] < -500)
    if not (totals := weights.clip(min=0).cumsum(dtype=float))[-1]:
        return np.zeros((0, 3), int)
    chosen = np.unravel_index(np.searchsorted(totals, rng.random(count) * totals[-1]), weights.shape)
    return np.stack(chosen, 1) * steps + rng.integers(steps, size=(count, 3))


def add_lesions(
    rng: np.random.Generator, suv: np.ndarray, ct: np.ndarray | None, spacing_mm: np.ndarray, count: int
) -> np.ndarray:
    """Draws up to `count` into `suv` and `ct`, and returns their outlines."""
    outlines, body, blur_mm = np.zeros(suv.shape, bool), suv > BODY_SUV / 2, rng.uniform(*BLUR_MM)
    for site in _sites(rng, suv, ct, spacing_mm, count):
        lesion = make_lesion(rng, spacing_mm, blur_mm)
        first = site - np.array(lesion.suv.shape) // 2
        low, high = first.clip(min=0), np.minimum(first + lesion.suv.shape, suv.shape)
        box, own = (tuple(map(slice, low - origin, high - origin)) for origin in (0, first))
        solid, blurred, uptake, outline = (part[own] * body[box] for part in lesion)
        if not outline.any():
            continue
        # A tumour may displace the tissue, or grow through it.
        changed = suv[box] * (1 - rng.random() * blurred) + uptake
        if changed[outline].max() < LEAST_SUV or uptake.max() < LEAST_CONTRAST * np.median(suv[box][outline]):
            continue
        suv[box], outlines[box] = changed, outlines[box] | outline
        # Many lesions do not show on a CT without contrast.
        if ct is not None and rng.random() < 0.5:
            ct[box] += solid * (rng.uniform(20, 60) - ct[box]) * np.where(ct[box] > 100, rng.random(), 1)
    return outlines
