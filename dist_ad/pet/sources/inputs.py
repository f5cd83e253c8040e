"""The files of one scan, and how they become images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from dist_ad.errors import UserError
from dist_ad.imaging.archives import on_disk
from dist_ad.imaging.structures import NoLesions, UnclearMask, is_lesion
from dist_ad.imaging.volume import Grid, Volume
from dist_ad.imaging.volume_files import data_files, is_volume_file, read_mask, read_volume
from dist_ad.pet.sources.nnunet import FOLDER
from dist_ad.pet.sources.sidecars import read_sidecars, suv_factor, tracer_in


@dataclass(frozen=True, eq=False)
class Images:
    """Each on its own grid."""

    suv: Volume
    ct: Volume | None
    mask: Volume | None
    notes: Mapping[str, Any]


def _settled(volumes: Mapping[str, Volume | None]) -> tuple[list[Volume | None], list[str]]:
    """Where a file gives two places, the one counts that another image shares, and otherwise the sform."""
    sure = [volume.grid for volume in volumes.values() if volume and volume.other_affine is None]
    settled, warnings = [], []
    for name, volume in volumes.items():
        if volume and volume.other_affine is not None:
            other = Grid(volume.voxels.shape, volume.other_affine)
            takes_other = any(map(other.matches, sure)) and not any(map(volume.grid.matches, sure))
            warnings.append(
                f"The {name}'s qform and sform disagree. Its {'qform' if takes_other else 'sform'} is used."
            )
            volume = Volume(volume.voxels, other.affine if takes_other else volume.affine)
            sure.append(volume.grid)
        settled.append(volume)
    return settled, warnings


@dataclass(frozen=True)
class Inputs:
    #: One volume's file, or the files of a DICOM series.
    pet: Sequence[Path]
    ct: Sequence[Path] = ()
    mask: Path | None = None
    #: For a DICOM mask: whether it was drawn on the CT.
    mask_is_on_ct: bool = False
    #: The names or the values of the lesions in the mask.
    structures: Sequence[str] = ()
    #: A mask that was only found is left out if it plainly holds no lesions. One that a manifest names is not.
    mask_is_listed: bool = False
    #: Why no mask could be chosen.
    mask_problem: str | None = None
    #: What a manifest says, by column. It outranks the headers.
    facts: Mapping[str, Any] = field(default_factory=dict)
    sidecars: Sequence[Path] = ()
    #: The one in its file's name, by a known layout's rule.
    named_tracer: str | None = None

    @property
    def files(self) -> list[Path]:
        """As they lie on the disk."""
        named = [*self.pet, *self.ct, *filter(None, [self.mask]), *self.sidecars]
        return list(dict.fromkeys(own for file in named for own in (on_disk(file), *data_files(file))))

    def as_json(self) -> dict[str, Any]:
        paths = {key: list(map(str, getattr(self, key))) for key in ("pet", "ct", "sidecars")}
        return vars(self) | paths | {"mask": self.mask and str(self.mask)}

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> Self:
        paths: dict[str, Any] = {key: list(map(Path, found[key])) for key in ("pet", "ct", "sidecars")}
        paths["mask"] = found["mask"] and Path(found["mask"])
        return cls(**found | paths)

    def _suv(self) -> tuple[Volume, np.ndarray | None, dict[str, Any]]:
        """With where a series' slices lie on it."""
        factor, planes, warnings = self.facts.get("suv_factor"), None, []
        factors, rule, about = np.array([factor or 1.0]), "the manifest's factor", dict[str, Any]()
        if is_volume_file(self.pet[0]):
            volume, sidecar = read_volume(self.pet[0]), read_sidecars(self.sidecars, self.pet[0])
            if not factor:
                factors[0], rule, about = suv_factor(sidecar, self.facts)
            tracer = tracer_in(sidecar) or self.named_tracer
            about["scanner"] = f"{sidecar.get('Manufacturer', '')} {sidecar.get('ManufacturersModelName', '')}".strip()
        else:
            from dist_ad.imaging.dicom_volume import planes_of, read_series
            from dist_ad.pet.sources.suv import facts_in, suv_conversion, tracer_of

            volume, headers = read_series(self.pet)
            if not factor:
                conversion = suv_conversion(headers, self.facts)
                factors, rule, about = conversion.factors, conversion.rule, {"uptake_minutes": conversion.minutes}
            tracer, planes, about = tracer_of(headers[0]), planes_of(volume, headers), about | facts_in(headers[0])
            if len(headers) < (stated := int(headers[0].get("NumberOfSlices") or 0)):
                warnings.append(f"The PET has {len(headers)} slices, and its header says {stated}. Is an end missing?")
        if (factors != 1).any():
            volume = Volume(volume.voxels * factors.astype(np.float32), volume.affine, volume.other_affine)
        notes = {"suv_rule": rule, "suv_factor": float(factors[0]), "tracer": self.facts.get("tracer") or tracer}
        notes |= {key: value for key, value in about.items() if value}
        return volume, planes, notes | {"supplied": sorted(self.facts), "warnings": warnings}

    def _ct(self) -> tuple[Volume | None, np.ndarray | None]:
        if not self.ct or is_volume_file(self.ct[0]):
            return read_volume(self.ct[0], as_stored=True) if self.ct else None, None
        from dist_ad.imaging.dicom_volume import planes_of, read_series

        volume, headers = read_series(self.ct, may_be_uneven=True)
        return volume, planes_of(volume, headers)

    def _mask(self, drawn_on: Grid, planes: np.ndarray | None) -> tuple[Volume | None, dict[str, Any]]:
        if self.mask_problem:
            raise UnclearMask(self.mask_problem)
        if not self.mask:
            return None, {}
        if is_volume_file(self.mask):
            mask, taken = read_mask(self.mask, self.structures, must_occur=not FOLDER.fullmatch(self.mask.parent.name))
        else:
            from dist_ad.imaging.dicom_masks import read_dicom_mask

            mask, taken = read_dicom_mask(self.mask, drawn_on, self.structures, planes)
        left_out = [] if self.structures else [name for name in taken if not taken[name]]
        warnings = [f"These structures are not taken for lesions: {', '.join(left_out)}."] if left_out else []
        if not self.structures and len(taken) == 1 and not is_lesion(only := next(iter(taken))):
            warnings.append(f"Its mask's one structure, '{only}', is taken for lesions.")
        return mask, {"structures": [name for name in taken if taken[name]], "warnings": warnings} if taken else {}

    def read(self, needs_mask: bool = True) -> Images:
        (suv, planes, notes), (ct, ct_planes) = self._suv(), self._ct()
        try:
            mask, about_mask = (
                self._mask(ct.grid, ct_planes) if ct and self.mask_is_on_ct else self._mask(suv.grid, planes)
            )
        except UserError as error:
            if needs_mask and (self.mask_is_listed or not isinstance(error, NoLesions)):
                raise
            mask, about_mask = None, {"warnings": [f"It has no mask. {error}"]}
        (placed, ct, mask), warnings = _settled({"PET": suv, "CT": ct, "mask": mask})
        warnings += notes["warnings"] + about_mask.get("warnings", [])
        return Images(placed or suv, ct, mask, notes | about_mask | {"warnings": warnings})
