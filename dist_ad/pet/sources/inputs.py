"""The files of one scan, and how they become images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.errors import UserError
from dist_ad.imaging.nifti import is_nifti, read_nifti
from dist_ad.imaging.structures import UnclearMask, is_lesion
from dist_ad.imaging.volume import Volume


@dataclass(frozen=True, eq=False)
class Images:
    """Each on its own grid."""

    suv: Volume
    ct: Volume | None
    mask: Volume | None
    notes: Mapping[str, Any]


@dataclass(frozen=True)
class Inputs:
    #: One NIfTI file, or the files of a DICOM series.
    pet: Sequence[Path]
    ct: Sequence[Path] = ()
    mask: Path | None = None
    #: For a DICOM mask: whether it was drawn on the CT, and which structures to take.
    mask_is_on_ct: bool = False
    structures: Sequence[str] = ()
    #: A mask that was only found may be left out, where it is unclear. One that a manifest names may not.
    mask_is_listed: bool = False
    #: Why no mask could be chosen.
    mask_problem: str | None = None
    #: What a manifest says, by column. It outranks the headers.
    facts: Mapping[str, Any] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        return [*self.pet, *self.ct, *filter(None, [self.mask])]

    def _suv(self) -> tuple[Volume, dict[str, Any]]:
        factor, tracer = self.facts.get("suv_factor"), self.facts.get("tracer")
        factors, rule = np.array([factor or 1.0]), "the manifest's factor" if factor else "stored as SUV"
        warnings = []
        if is_nifti(self.pet[0]):
            volume = read_nifti(self.pet[0])
        else:
            from dist_ad.imaging.dicom_volume import read_series
            from dist_ad.pet.sources.suv import suv_conversion, tracer_of

            volume, headers = read_series(self.pet)
            if not factor:
                conversion = suv_conversion(headers, self.facts)
                factors, rule = conversion.factors, conversion.rule
            tracer, stated = tracer or tracer_of(headers[0]), int(headers[0].get("NumberOfSlices") or 0)
            if len(headers) < stated:
                warnings.append(f"The PET has {len(headers)} slices, and its header says {stated}. Is an end missing?")
        if (factors != 1).any():
            volume = Volume(volume.voxels * factors.astype(np.float32), volume.affine)
        notes = {"suv_rule": rule, "suv_factor": float(factors[0]), "tracer": tracer}
        return volume, notes | {"supplied": sorted(self.facts), "warnings": warnings}

    def _ct(self) -> Volume | None:
        if not self.ct or is_nifti(self.ct[0]):
            return read_nifti(self.ct[0], as_stored=True) if self.ct else None
        from dist_ad.imaging.dicom_volume import read_series

        return read_series(self.ct)[0]

    def _mask(self, suv: Volume, ct: Volume | None) -> tuple[Volume | None, dict[str, Any]]:
        if self.mask_problem:
            raise UnclearMask(self.mask_problem)
        if not self.mask or is_nifti(self.mask):
            return read_nifti(self.mask, as_stored=True) if self.mask else None, {}
        from dist_ad.imaging.dicom_masks import read_dicom_mask

        mask, taken = read_dicom_mask(self.mask, (ct if ct and self.mask_is_on_ct else suv).grid, self.structures)
        left_out = [] if self.structures else [name for name in taken if not taken[name]]
        warnings = [f"These structures are not taken for lesions: {', '.join(left_out)}."] if left_out else []
        if not self.structures and len(taken) == 1 and not is_lesion(only := next(iter(taken))):
            warnings.append(f"Its mask's one structure, '{only}', is taken for lesions.")
        return mask, {"structures": [name for name in taken if taken[name]], "warnings": warnings}

    def read(self, needs_mask: bool = True) -> Images:
        (suv, notes), ct = self._suv(), self._ct()
        try:
            mask, about_mask = self._mask(suv, ct)
        except UserError as error:
            if needs_mask and (self.mask_is_listed or not isinstance(error, UnclearMask)):
                raise
            mask, about_mask = None, {"warnings": [f"It has no mask. {error}"]}
        warnings = notes["warnings"] + about_mask.get("warnings", [])
        return Images(suv, ct, mask, notes | about_mask | {"warnings": warnings})
