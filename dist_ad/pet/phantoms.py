"""Synthetic PET/CT built from ellipsoids. Normal organs are as hot as the lesions, so no SUV threshold can work."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from dist_ad.data.splits import SPLITS
from dist_ad.distributed.threads import for_each
from dist_ad.files import replacing, seed_from
from dist_ad.imaging.nifti import write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet.scan import Scan
from dist_ad.pet.settings import PetPhantoms

EXTENT_MM = np.array([440, 300, 800])
BLUR_MM = 4

#: Centre (right, front, head) and radii in mm, HU, and the range of SUV. Later parts cover earlier ones.
PARTS = {
    "trunk": ((0, 0, -100), (165, 110, 330), 20, (0.6, 0.9)),
    "shoulders": ((0, 0, 130), (175, 90, 90), 30, (0.6, 0.9)),
    "neck": ((0, -5, 230), (50, 50, 70), 40, (0.8, 1.1)),
    "skull": ((0, 0, 315), (72, 88, 78), 600, (0.7, 1.0)),
    "brain": ((0, 0, 320), (60, 75, 60), 35, (7, 11)),
    "right lung": ((75, 0, 85), (55, 68, 95), -800, (0.3, 0.5)),
    "left lung": ((-75, 0, 85), (52, 68, 95), -800, (0.3, 0.5)),
    "liver": ((55, 10, -45), (85, 72, 58), 110, (2.0, 2.8)),
    "heart": ((-25, 30, 50), (45, 40, 42), 170, (2, 9)),
    "right kidney": ((65, -45, -135), (26, 24, 46), 220, (4, 8)),
    "left kidney": ((-65, -45, -120), (26, 24, 46), 220, (4, 8)),
    "spine": ((0, -72, -50), (18, 18, 290), 700, (1.1, 1.5)),
    "bladder": ((0, 25, -315), (38, 34, 36), -120, (9, 25)),
}


def phantom(seed: int, spacing_mm: float, with_lesions: bool) -> Scan:
    rng = np.random.default_rng(seed)
    shape = tuple(round(side / spacing_mm) for side in EXTENT_MM)
    affine = np.diag([spacing_mm] * 3 + [1.0])
    affine[:3, 3] = (1 - np.array(shape)) / 2 * spacing_mm
    scale, offset = rng.uniform([0.92, 0.92, 0.96], [1.08, 1.08, 1.02]), rng.uniform(-1, 1, 3) * [15, 10, 5]
    axes = [(affine[a, 3] + spacing_mm * np.arange(shape[a]) - offset[a]) / scale[a] for a in range(3)]

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        """The fraction of each voxel that lies inside."""
        x, y, z = np.ix_(*[((axis - c) / r) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True)])
        return np.clip(0.5 + (1 - np.sqrt(x + y + z)) * radii.min() / spacing_mm, 0, 1)

    suv, ct = np.zeros(shape), np.full(shape, -1000.0)
    for centre, radii, hu, uptake in PARTS.values():
        inside = ellipsoid(centre + rng.uniform(-5, 5, 3), radii * rng.uniform(0.94, 1.06, 3))
        suv += inside * (rng.uniform(*uptake) - suv)
        ct += inside * (hu - ct)

    mask = np.zeros(shape, bool)
    sites = np.argwhere(ndimage.binary_erosion((suv > 0.25) & (suv < 3), iterations=max(1, round(15 / spacing_mm))))
    for site in rng.choice(sites, rng.integers(1, 4) if with_lesions else 0):
        inside = ellipsoid(np.array([axis[i] for axis, i in zip(axes, site, strict=True)]), rng.uniform(11, 24, 3))
        suv += inside * rng.uniform(3, 10)
        mask |= inside >= 0.5

    suv = ndimage.gaussian_filter(suv, BLUR_MM / spacing_mm)
    suv = (suv + 0.06 * np.sqrt(suv) * rng.standard_normal(shape)).clip(min=0)
    ct += rng.normal(0, 8, shape) * (ct > -950)
    return Scan(Volume(suv.astype(np.float32), affine), ct.round().astype(np.int16), mask)


def write_scan(folder: Path, scan: Scan) -> None:
    """In autoPET's layout."""
    with replacing(folder) as draft:
        draft.mkdir()
        for name, voxels in (("SUV", scan.suv.voxels), ("CTres", scan.ct), ("SEG", scan.mask)):
            if voxels is not None:
                write_nifti(draft / f"{name}.nii.gz", Volume(voxels, scan.suv.affine))


def write_phantoms(root: Path, settings: PetPhantoms, external: bool = False) -> None:
    """A third of the training scans hold lesions and have no masks. Three in four of the other splits' do, with masks.

    External ones are as many as the test scans, in larger voxels.
    """
    counts = {"external": settings.test} if external else {split: getattr(settings, split) for split in SPLITS}
    spacing_mm = settings.spacing_mm * (1.2 if external else 1)

    def write(split: str, number: int) -> None:
        training = split == "train"
        scan = phantom(seed_from(split, number), spacing_mm, number % 3 == 0 if training else number % 4 != 3)
        folder = (root if external else root / split) / f"phantom-{split}{number:03d}"
        write_scan(folder, Scan(scan.suv, scan.ct) if training and number % 3 == 0 else scan)

    work = {f"{split}{n}": partial(write, split, n) for split, count in counts.items() for n in range(count)}
    for_each("phantoms", work)
