"""The study that a row of a manifest names."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from dist_ad.data.manifest import Row
from dist_ad.files import files_under
from dist_ad.imaging.dicom import MASKS, Series, find_series
from dist_ad.imaging.nifti import is_nifti
from dist_ad.imaging.tracers import tracer_name
from dist_ad.pet.find_dicom import ambiguity, choose_ct, is_corrected, with_mask
from dist_ad.pet.find_nifti import nifti_studies
from dist_ad.pet.inputs import Inputs

#: What each number can be. A value outside is in other units.
RANGES = {
    "weight_kg": (0.3, 700),
    "height_m": (0.2, 2.8),
    "dose_mbq": (1, 5000),
    "half_life_s": (60, 1e7),
    "suv_factor": (0, 1e3),
}


def facts_of(row: Row) -> dict[str, Any]:
    facts: dict[str, Any] = {column: value for column in RANGES if (value := row.number(column))}
    for column, value in facts.items():
        if not RANGES[column][0] <= value <= RANGES[column][1]:
            raise row.error(f"the {column} {value:g} cannot be right. Is it in the units of the column's name?")
    if moment := row.moment("injection_time"):
        facts["injection_time"] = moment
    if tracer := row.cells.get("tracer"):
        facts["tracer"] = tracer_name(tracer)
    if sex := row.cells.get("sex"):
        facts["sex"] = {"m": "M", "f": "F", "w": "F"}.get(sex[0].lower(), "O")
    return facts


@lru_cache(maxsize=4)
def series_under(path: Path) -> list[Series]:
    """Rows often name one folder several times."""
    return find_series(files_under(path))


def _chosen(row: Row, column: str, candidates: Sequence[Series]) -> list[Series]:
    if not (wanted := row.cells.get(column)):
        return list(candidates)
    numbers = {wanted, wanted.removesuffix(".0")}
    if found := [one for one in candidates if numbers & {one.uid, str(one.header.get("SeriesNumber"))}]:
        return found
    raise row.error(f"the {column} '{wanted}' is none of these: {'; '.join(map(str, candidates))}.")


def _one(row: Row, found: Sequence[Series], what: str, column: str, path: Path) -> Series:
    if len(found) != 1:
        raise row.error(ambiguity(found, what, column) or f"{path} holds no {what}.")
    return found[0]


def listed_inputs(row: Row, image: Path) -> tuple[Inputs, Series | None]:
    """A folder that is named as the image also supplies the CT and the mask, unless the row names those."""
    if missing := next((path for path in row.paths() if not path.exists()), None):
        raise row.error(f"there is no {missing}.")
    beside, pet, ct = [] if is_nifti(image) else series_under(image), None, None
    if pets := _chosen(row, "series", [one for one in beside if one.modality == "PT"]):
        pet = _one(row, list(filter(is_corrected, pets)), "attenuation-corrected PET", "series", image)
        inputs = Inputs(pet.files)
    elif is_nifti(image):
        inputs = Inputs([image])
    else:
        found = list(nifti_studies([file for file in files_under(image) if is_nifti(file) and file.parent == image]))
        if len(found) != 1 or found[0][2]:
            raise row.error(found[0][2] or f"{image} holds several studies." if found else f"{image} holds no PET.")
        inputs = found[0][1]

    path = row.path("ct")
    if path and is_nifti(path):
        inputs = replace(inputs, ct=[path])
    elif (cts := [one for one in (series_under(path) if path else beside) if one.modality == "CT"]) or path:
        cts = _chosen(row, "ct_series", cts)
        ct = _one(row, choose_ct(cts, pet) if pet else cts, "CT", "ct_series", path or image)
        inputs = replace(inputs, ct=ct.files)

    path = row.path("mask")
    if path and is_nifti(path):
        inputs = replace(inputs, mask=path)
    else:
        masks = [one for one in (series_under(path) if path else beside) if one.modality in MASKS]
        if path and not masks:
            raise row.error(f"{path} holds no RTSTRUCT or DICOM SEG.")
        inputs = with_mask(inputs, masks, pet, ct)
    structures = [name.strip() for name in re.split(r"[,;|+]", row.cells.get("structures", "")) if name.strip()]
    return replace(inputs, structures=structures), pet
