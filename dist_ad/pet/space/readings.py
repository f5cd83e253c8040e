"""What a PET/CT scan looks like, in a few numbers. None of them follows hot uptake, so disease hardly moves them."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft, ndimage
from torch import Tensor

from dist_ad.imaging.resample import coarser, resample
from dist_ad.imaging.volume import Volume, transform
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.pet.space.registration import HIGHEST_SUV, TEMPLATE, Fit, Sketch, at_heights, at_template

#: Fine along the body, where gaps and seams lie.
VOXEL_MM = np.array([15, 15, 6])
#: The body is whatever takes up this fraction of its typical SUV.
BODY_FRACTION = 0.25
MUSCLE_QUANTILE = 0.7
#: So much of the highest uptake is more than any tumour, and less than a body.
SURELY_BODY_ML = 12_000
#: PET and CT are compared by what is finer than the first, at offsets of up to the second.
DETAIL_MM, SEARCH_MM = 25, 150
#: A plane is empty if it holds less than this fraction of the body in the fullest planes on both sides.
EMPTY_FRACTION = 0.04
#: A template that differs less than this from its mirror image cannot tell which way round a scan is.
LEAST_ASYMMETRY = 2e-4
#: The reference organs are where the template takes up more than this.
REFERENCE_SUV = 1.5
HEALING_BLOCK = 3
#: A block may hold a lesion if it reaches this many times the median uptake of the body.
HOT = 5


def _levels(uptake: np.ndarray, voxel_ml: float) -> tuple[float, float]:
    """The body's median, whatever the units, and the level of its muscle, which depends less on how much is fat."""
    values = np.sort(uptake[uptake > 0] if uptake.max() > 0 else [1e-6])
    typical = values[-1 - min(round(SURELY_BODY_ML / voxel_ml), len(values) // 4)]
    # Each round finds the body from the last round's median.
    for _ in range(8):
        body = values[np.searchsorted(values, BODY_FRACTION * typical) :]
        typical = body[len(body) // 2]
    return float(typical), float(body[int(MUSCLE_QUANTILE * len(body))])


def _gap_mm(planes: np.ndarray, step_mm: float) -> float:
    around = np.minimum(np.maximum.accumulate(planes), np.maximum.accumulate(planes[::-1])[::-1])
    return float(np.count_nonzero((planes < EMPTY_FRACTION * around) & (around > 0.2 * planes.max())) * step_mm)


def _seams(tissue: np.ndarray) -> np.ndarray:
    """How many times more the anatomy changes across each plane than it does nearby."""
    planes, change = tissue.sum((0, 1)), abs(np.diff(tissue)).sum((0, 1))
    # Resampling can spread a step over two planes.
    pairs, is_inner = change[1:] + change[:-1], np.minimum(planes[2:], planes[:-2]) > EMPTY_FRACTION * planes.max()
    usual = ndimage.median_filter(pairs, 5, mode="mirror") + 0.01 * planes.max()
    return ndimage.maximum_filter1d(np.where(is_inner, pairs / usual, 0), 3)[3:-3]


def _fit_of(pet: np.ndarray, ct: np.ndarray, spacing_mm: np.ndarray) -> dict[str, float]:
    """The correlation of their outlines and lungs as they lie, and how far the CT would have to move to fit best."""
    shape = [fft.next_fast_len(side, real=True) for side in pet.shape]
    frequencies = [fft.fftfreq(side, mm).astype(np.float32) for side, mm in zip(shape, spacing_mm, strict=True)]
    x, y, z = np.ix_(*frequencies[:2], frequencies[2][: shape[2] // 2 + 1])
    detail = 1 - np.exp(-2 * (np.pi * DETAIL_MM) ** 2 * (x**2 + y**2 + z**2))
    first, second = (fft.rfftn(volume, shape) * detail for volume in (pet, ct))
    products = [first * second.conj(), abs(first) ** 2, abs(second) ** 2]
    correlations, *energies = (fft.irfftn(product, shape) for product in products)
    correlations /= max(np.sqrt(energies[0].flat[0] * energies[1].flat[0]), 1e-9)
    x, y, z = np.ix_(*(own * side * mm**2 for own, side, mm in zip(frequencies, shape, spacing_mm, strict=True)))
    distances = np.sqrt(x**2 + y**2 + z**2)
    best = np.where(distances < SEARCH_MM, correlations, -1).argmax()
    return {"ct_fit": float(correlations.flat[0]), "ct_offset_mm": float(distances.flat[best])}


def of_images(scan: Scan, use_ct: bool) -> dict[str, float]:
    grid = coarser(scan.suv.as_ras().grid, VOXEL_MM)
    uptake, step_mm = resample(scan.suv, grid), float(grid.spacing_mm[2])
    typical, muscle = _levels(uptake, grid.voxel_ml)
    pet = (uptake / typical).clip(0, 1)
    in_pet, seams = (pet > BODY_FRACTION).sum((0, 1)), _seams(pet)
    readings = {"uptake": muscle, "gap_mm": _gap_mm(in_pet, step_mm)}
    readings["length_mm"] = float(np.count_nonzero(in_pet > EMPTY_FRACTION * in_pet.max()) * step_mm)
    if use_ct and scan.ct is not None:
        ct = (resample(Volume(scan.ct, scan.suv.affine), grid) / 1000 + 1).clip(0, 1.3)
        in_ct = (ct > 0.5).sum((0, 1))
        larger = np.maximum(in_pet, in_ct)
        is_lone = (np.minimum(in_pet, in_ct) < 0.25 * larger) & (larger > 0.2 * larger.max())
        readings["unmatched_mm"] = float(is_lone.sum() * step_mm)
        # Without the couch, which is thin.
        patient = ndimage.maximum_filter(ndimage.minimum_filter(ct > 0.15, (3, 3, 1)), (3, 3, 1))
        # Fat counts nearly as much as muscle does, and lung partly.
        readings |= _fit_of((2 * pet).clip(max=1), (2 * ct).clip(max=1) * patient, grid.spacing_mm)
        # A patient who moves leaves a seam in the PET alone.
        seams = np.minimum(seams, _seams(ct))
    return readings | {"seam": float(seams.max(initial=1))}


def of_anatomy(sketch: Sketch, fit: Fit, template: Tensor) -> dict[str, float]:
    """Beside the training scans' mean anatomy. `template` is as `register` takes it."""
    template = template[: 1 + len(sketch.values)].float().cpu()
    points = torch.tensor(transform(fit.to_template, sketch.points_mm(sketch.body))).float()
    values = torch.from_numpy(sketch.values[: len(template) - 1, sketch.body])
    known, *expected = at_template(template, points)
    ours, inside = torch.stack(expected), known > 0.5
    readings = {"agreement": fit.agreement, "registered": float(fit.is_sound)}
    middle = transform(TEMPLATE.affine, np.argwhere((template[0] * template[1] > BODY_SUV).numpy()).mean(0))
    # A large tumour on the left would pass for a liver.
    is_hot = values[0] > np.log1p(0.9 * HIGHEST_SUV)
    for axis, name in enumerate(("sidedness", "facing")):
        # 1 for a scan that is as lopsided as the template, and -1 for its mirror image.
        mirrored = points.clone()
        mirrored[:, axis] = 2 * middle[axis] - points[:, axis]
        known, *others = at_template(template, mirrored)
        if (both := inside & (known > 0.5) & ~is_hot).sum() > 100:
            theirs = torch.stack(others)[:, both]
            half = (ours[:, both] - theirs) / 2
            toward, whole = ((x * half).mean(1) + LEAST_ASYMMETRY for x in (values[:, both] - theirs - half, half))
            readings[name] = float((toward / whole).min())
    # Registration slides a scan that is upside down to wherever a part of it fits, so each way gets its own slide.
    heights, gains = torch.arange(-600.0, 601, 30), []
    for sign in (1, -1):
        turned = (points - torch.tensor([0, 0, points[:, 2].mean()])) * torch.tensor([1, 1, sign])
        overlap, mismatch = at_heights(template, turned, values, heights, 400)
        gains.append(float((0.4 * overlap - mismatch).max().clamp(min=0)) + 1)
    readings["uprightness"] = gains[0] / gains[1]
    if (organs := inside & (ours[0] > np.log1p(REFERENCE_SUV))).sum() > 20:
        readings["reference"] = float(values[0, organs].median().expm1())
    return readings


def healing(suv: Tensor, healed: Tensor) -> dict[str, float]:
    """The median change of the body's blocks, apart from a common factor. Hot ones are meant to change."""
    block = [min(HEALING_BLOCK, side) for side in suv.shape]
    before, after = F.avg_pool3d(torch.stack([suv, healed]).float(), block)
    is_hot = F.max_pool3d(suv[None].float(), block)[0] > HOT * before[before > BODY_SUV].median()
    ratios = (after / before)[(before > BODY_SUV) & ~is_hot]
    return {"healing": float((ratios / ratios.median().clamp(min=0.01) - 1).abs().median())} if len(ratios) else {}
