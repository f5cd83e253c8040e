"""Ways in which a PET/CT scan goes wrong on its way to a model, and ways in which a sound one is unusual."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage

from dist_ad.imaging.volume import Volume
from dist_ad.pet.scan import AIR_HU, Scan

#: From a scan with a CT, another patient's, and random numbers. Their last axis runs along the body.
Change = Callable[[Scan, Scan, np.random.Generator], Scan]


def _with(scan: Scan, suv: np.ndarray, ct: np.ndarray | None) -> Scan:
    return replace(scan, suv=Volume(np.ascontiguousarray(suv, np.float32), scan.suv.affine), ct=ct, mask=None)


def _ct(scan: Scan) -> np.ndarray:
    assert scan.ct is not None
    return scan.ct


def _scaled(factor: float) -> Change:
    return lambda scan, *_: _with(scan, scan.image * factor, scan.ct)


def _flipped(*axes: int, ct_too: bool = True) -> Change:
    return lambda scan, *_: _with(scan, np.flip(scan.image, axes), np.flip(_ct(scan), axes if ct_too else ()).copy())


def _moved_ct(axis: int, mm: float) -> Change:
    def change(scan: Scan, _: Scan, rng: np.random.Generator) -> Scan:
        shift = np.eye(3)[axis] * rng.choice([-1, 1]) * mm / scan.suv.grid.spacing_mm
        return _with(scan, scan.image, ndimage.shift(_ct(scan), shift, order=1, cval=AIR_HU))

    return change


def _other_ct(scan: Scan, other: Scan, _: np.random.Generator) -> Scan:
    """Centred on this one."""
    offset = (np.array(other.image.shape) - scan.image.shape) // 2
    return _with(
        scan,
        scan.image,
        ndimage.affine_transform(_ct(other), np.ones(3), offset, scan.image.shape, order=0, cval=AIR_HU),
    )


def _without_a_bed(how: str) -> Change:
    def change(scan: Scan, _: Scan, rng: np.random.Generator) -> Scan:
        planes, length = scan.image.shape[2], round(rng.uniform(90, 180) / scan.suv.grid.spacing_mm[2])
        first, suv, ct = rng.integers(planes // 10, planes - length - planes // 10), scan.image.copy(), _ct(scan).copy()
        bed = slice(first, first + length)
        if how == "closed":
            return _with(scan, np.delete(suv, bed, 2), np.delete(ct, bed, 2))
        suv[..., bed] = 0
        ct[..., bed] = AIR_HU if how == "both" else ct[..., bed]
        return _with(scan, suv, ct)

    return change


def _diseased(litres: float, parts: int) -> Change:
    def change(scan: Scan, _: Scan, rng: np.random.Generator) -> Scan:
        suv, ct, grid = scan.image.copy(), _ct(scan).copy(), scan.suv.grid
        body = ndimage.binary_fill_holes(ct > -900) & (suv > 0.2)
        radius_mm = (litres * 1e6 / parts * 3 / (4 * np.pi)) ** (1 / 3)
        for site in rng.choice(
            np.argwhere(ndimage.minimum_filter(body, np.ceil(radius_mm / grid.spacing_mm).astype(int))), parts
        ):
            x, y, z = np.ix_(
                *(((np.arange(n) - at) * mm) ** 2 for n, at, mm in zip(suv.shape, site, grid.spacing_mm, strict=True))
            )
            tumour = body & (x + y + z < radius_mm**2)
            suv[tumour], ct[tumour] = rng.uniform(5, 20), ct[tumour].clip(min=30)
        # Tumour takes up tracer that the rest of the body then lacks.
        return _with(scan, 0.8 * suv, ct)

    return change


def _other_scanner(scan: Scan, _: Scan, rng: np.random.Generator) -> Scan:
    suv = ndimage.gaussian_filter(scan.image, rng.uniform(0, 4) / scan.suv.grid.spacing_mm) * rng.uniform(0.75, 1.3)
    return _with(
        scan, (suv + rng.uniform(0, 0.25) * np.sqrt(suv.clip(0)) * rng.standard_normal(suv.shape)).clip(0), scan.ct
    )


def _shorter(scan: Scan, _: Scan, rng: np.random.Generator) -> Scan:
    planes = slice(*(round(scan.image.shape[2] * end) for end in (rng.uniform(0, 0.15), rng.uniform(0.85, 1))))
    return _with(scan, scan.image[..., planes], _ct(scan)[..., planes].copy())


SOUND: dict[str, Change] = {
    "as it is": lambda scan, *_: scan,
    "3 litres of tumour in 2 masses": _diseased(3, 2),
    "4 litres of tumour in 100 parts": _diseased(4, 100),
    "other blur, noise and gain": _other_scanner,
    "up to 30% shorter": _shorter,
    "CT 10 mm along the body": _moved_ct(2, 10),
}
SPOILED: dict[str, Change] = {
    "uptake times 3": _scaled(3),
    "a third of the uptake": _scaled(1 / 3),
    "left and right swapped": _flipped(0),
    "front and back swapped": _flipped(1),
    "upside down": _flipped(2),
    "turned over": _flipped(0, 1),
    "PET alone, left and right swapped": _flipped(0, ct_too=False),
    "PET alone, front and back swapped": _flipped(1, ct_too=False),
    "CT 50 mm to a side": _moved_ct(0, 50),
    "CT 50 mm to the front or back": _moved_ct(1, 50),
    "CT 50 mm along the body": _moved_ct(2, 50),
    "another patient's CT": _other_ct,
    "a bed position empty in the PET": _without_a_bed("pet"),
    "a bed position empty in both": _without_a_bed("both"),
    "a bed position cut out": _without_a_bed("closed"),
}
