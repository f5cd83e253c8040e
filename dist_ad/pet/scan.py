"""One PET/CT scan on its PET's own grid, and its case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.data.case import Case, Label
from dist_ad.errors import UserError
from dist_ad.files import read_json
from dist_ad.imaging.resample import coverage, resample, resample_mask
from dist_ad.imaging.volume import Volume
from dist_ad.pet.sources.inputs import Images, Inputs

#: Beside the files that `convert` writes: what they no longer say themselves.
CONVERSION = "conversion.json"
AIR_HU = -1024
#: Fat and lung take up more than this, and the air around the body less.
BODY_SUV = 0.15
#: No scan in SUV has one voxel in a thousand above this.
IMPLAUSIBLE_SUV = 500
HIGHEST_TYPICAL_SUV = 3
#: A mask of lesions is smaller than the first, and has less aerated lung than the second.
MOST_LESION_ML, MOST_AIR_ML, LUNG_HU = 20_000, 700, -600


@dataclass(frozen=True, eq=False)
class Scan:
    suv: Volume
    #: Both on the grid of `suv`.
    ct: np.ndarray | None = None
    mask: np.ndarray | None = None
    #: How it was converted, and any warnings.
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def image(self) -> np.ndarray:
        return self.suv.voxels


@dataclass(frozen=True, kw_only=True)
class PetCase(Case[Scan]):
    has_ct: bool
    #: These two are known once it is in a store. The tracer is the one that it states.
    has_mask: bool = False
    tracer: str | None = None
    #: Its files, unless it comes from a store.
    inputs: Inputs | None = None

    def label_given(self, has_lesions: bool | None) -> Label:
        """`has_lesions` is what its mask says, if it has one."""
        if has_lesions is None:
            return self.label
        if self.label == ("normal" if has_lesions else "lesions"):
            facts = ("normal", "marks lesions") if has_lesions else ("a disease", "is empty")
            raise UserError(
                "Its class is {}, and its mask {}. Correct its folder or label, or its mask.".format(*facts)
            )
        return "lesions" if has_lesions else "normal"

    def label_of(self, scan: Scan) -> Label:
        return self.label_given(None if scan.mask is None else bool(scan.mask.any()))


def read_conversion(folder: Path) -> dict[str, Any]:
    found = read_json(folder / CONVERSION) if (folder / CONVERSION).is_file() else None
    return found if isinstance(found, dict) and "dist_ad" in found else {}


def check_images(images: Images) -> None:
    suv, ct, mask = images.suv, images.ct, images.mask
    for name, volume in (("PET", suv), ("CT", ct), ("mask", mask)):
        if volume and volume.voxels.dtype.kind == "f" and (count := np.count_nonzero(~np.isfinite(volume.voxels))):
            raise UserError(f"The {name} holds {count} voxels that are NaN or infinite. Replace them.")
    if suv.voxels.min() < -100:
        raise UserError("The PET holds values far below zero, as a CT does. Are the two swapped?")
    if np.count_nonzero(suv.voxels > IMPLAUSIBLE_SUV) > suv.voxels.size / 1000:
        top = suv.voxels.max()
        raise UserError(f"The PET reaches {top:.0f}, too high for SUV. For Bq/ml, give a manifest's suv_factor.")
    if not suv.voxels.max() > BODY_SUV:
        raise UserError(f"The PET shows no body: no voxel is above SUV {BODY_SUV}.")
    if ct and ct.voxels.min() > -10:
        raise UserError("The CT holds neither air nor fat. It must be in Hounsfield units. Are the two swapped?")


def _check_is_lesions(mask: np.ndarray, ct: np.ndarray | None, voxel_ml: float) -> None:
    air_ml = 0 if ct is None else np.count_nonzero(ct[mask] < LUNG_HU) * voxel_ml
    if (
        mask.mean() > 0.75
        or mask.sum() * voxel_ml > MOST_LESION_ML
        or air_ml > max(MOST_AIR_ML, mask.sum() * voxel_ml / 10)
    ):
        raise UserError(
            f"Its mask marks {mask.sum() * voxel_ml / 1000:.1f} litres, {mask.mean():.0%} of the scan, with "
            f"{air_ml / 1000:.1f} of lung or air: that is anatomy, and not lesions. In a manifest, give the lesions' "
            "values as 'structures', or put 'none' in 'mask'."
        )


def assemble(images: Images) -> Scan:
    """Check the images, and bring them onto the PET's grid."""
    check_images(images)
    suv, ct, mask = images.suv, images.ct, images.mask
    ct_voxels, mask_voxels, warnings = None, None, list(images.notes.get("warnings", ()))
    body = suv.voxels > BODY_SUV
    if (typical := float(np.median(suv.voxels[body][::7]))) > HIGHEST_TYPICAL_SUV:
        warnings.append(f"The body's median SUV is {typical:.1f}, where about 0.7 is usual. Check its units and dose.")
    if ct:
        covered = 1 if ct.grid.matches(suv.grid) else coverage(ct.grid, suv.grid)[body].mean()
        if covered < 0.5:
            raise UserError(f"The CT covers {covered:.0%} of the body in the PET. Do they belong together?")
        if covered < 0.95:
            warnings.append(f"The CT covers {covered:.0%} of the body in the PET; the rest is taken as air.")
        # Scanners pad beyond their field with -3024 and the like.
        within_range = Volume(ct.voxels.clip(AIR_HU, np.iinfo(np.int16).max), ct.affine)
        ct_voxels = resample(within_range, suv.grid, outside=AIR_HU).round().astype(np.int16)
    if mask:
        lesions = Volume(mask.voxels > 0, mask.affine)
        mask_voxels, given_ml = resample_mask(lesions, suv.grid), np.count_nonzero(lesions.voxels) * mask.grid.voxel_ml
        if given_ml and not mask_voxels.any():
            raise UserError("Nothing of the mask is left on the PET's grid. Do they belong together?")
        _check_is_lesions(mask_voxels, ct_voxels, suv.grid.voxel_ml)
        if (kept_ml := np.count_nonzero(mask_voxels) * suv.grid.voxel_ml) < 0.7 * given_ml:
            warnings.append(f"Of the mask's {given_ml:.1f} ml, {kept_ml:.1f} are left on the PET's grid.")
    return Scan(suv, ct_voxels, mask_voxels, {**images.notes, "warnings": warnings})


def read_scan(inputs: Inputs, needs_mask: bool = True) -> Scan:
    images = inputs.read(needs_mask)
    try:
        return assemble(images)
    except UserError as error:
        if needs_mask or not images.mask:
            raise
        warnings = [*images.notes["warnings"], f"It has no mask. {error}"]
        return assemble(Images(images.suv, images.ct, None, {**images.notes, "warnings": warnings}))
