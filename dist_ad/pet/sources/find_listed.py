"""The scan that a row of a manifest names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from dist_ad.files import files_under
from dist_ad.imaging.archives import exists
from dist_ad.imaging.dicom import MASKS, Series, find_series
from dist_ad.imaging.identity import contradiction
from dist_ad.imaging.volume_files import is_volume_file
from dist_ad.pet.sources.find_dicom import ambiguity, choose_ct, choose_pet, same_frame, stranger, visits, with_mask
from dist_ad.pet.sources.find_volumes import pair_volumes, tracer_in_name
from dist_ad.pet.sources.inputs import Inputs
from dist_ad.pet.sources.sidecars import sidecars_of
from dist_ad.pet.sources.tracers import tracer_name
from dist_ad.sources.manifest import Row
from dist_ad.sources.survey import Survey

#: What each number can be. A value outside is in other units.
RANGES = {"weight_kg": (0.3, 700), "height_m": (0.2, 2.8), "dose_mbq": (1, 5000)}
RANGES |= {"half_life_s": (60, 1e7), "suv_factor": (0, 1e3)}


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


class Listing:
    """The DICOM series under a path, indexed, since many rows may name one folder."""

    def __init__(self, path: Path) -> None:
        self.series = [] if is_volume_file(path) else find_series(files_under(path) if path.is_dir() else [path])[0]
        self.visit_of = {one: visit for visit in visits(self.series) for one in visit}
        self._by_key = defaultdict(list)
        for one in self.series:
            for key in (None, one.uid, str(one.header.get("SeriesNumber"))):
                self._by_key[one.modality, key].append(one)

    def chosen(self, row: Row, column: str, modality: str) -> list[Series]:
        wanted = row.cells.get(column)
        found = self._by_key[modality, wanted] or self._by_key[modality, wanted and wanted.removesuffix(".0")]
        if wanted and not found:
            offered = "; ".join(map(str, self._by_key[modality, None][:10]))
            raise row.error(f"the {column} '{wanted}' is none of these: {offered}.")
        return found


listing_of = lru_cache(maxsize=4)(Listing)


def _one(row: Row, found: Sequence[Series], what: str, column: str, path: Path) -> Series:
    if len(found) != 1:
        raise row.error(ambiguity(found, what, column) or f"{path} holds no {what}.")
    return found[0]


def listed_inputs(row: Row, image: Path) -> tuple[Inputs, Series | None, Series | None]:
    """A folder that is named as the image also supplies the CT and the mask, unless the row names those."""
    if missing := next((path for path in row.paths() if not exists(path)), None):
        raise row.error(f"there is no {missing}.")
    listing, pet, ct = listing_of(image), None, None
    if pets := listing.chosen(row, "series", "PT"):
        pet = _one(row, choose_pet(pets), "attenuation-corrected PET", "series", image)
        inputs = Inputs(pet.files)
    elif is_volume_file(image):
        inputs = Inputs([image], sidecars=sidecars_of(image), named_tracer=tracer_in_name(image))
    else:
        found = pair_volumes(image, list(filter(is_volume_file, files_under(image))), Survey())[0]
        if len(found) != 1 or found[0].problem:
            raise row.error(found[0].problem or f"{image} holds several scans." if found else f"{image} holds no PET.")
        inputs = found[0].inputs

    path, visit = row.path("ct"), listing.visit_of[pet] if pet else []
    if row.says_none("ct") or (path and is_volume_file(path)):
        inputs = replace(inputs, ct=[path] if path else [])
    else:
        cts = listing_of(path or image).chosen(row, "ct_series", "CT")
        if not path and "ct_series" not in row.cells:
            cts = [one for one in visit if one.modality == "CT"]
        if cts or path:
            # A series' number is unique only within its study.
            cts = [one for one in visit if one in cts] or cts
            ct = _one(row, choose_ct(cts, pet) if pet else cts, "CT", "ct_series", path or image)
            if doubt := pet and stranger(pet, ct, is_listed=bool(path) or "ct_series" in row.cells):
                raise row.error(doubt)
            inputs = replace(inputs, ct=ct.files)

    if row.says_none("mask"):
        return replace(inputs, mask=None, mask_problem=None), pet, ct
    if path := row.path("mask"):
        inputs = replace(inputs, mask_problem=None)
    masks = [one for one in (listing_of(path).series if path else same_frame(visit, pet, ct)) if one.modality in MASKS]
    if path and not masks and not is_volume_file(path):
        raise row.error(f"{path} holds no RTSTRUCT or DICOM SEG.")
    if pet and masks and not same_frame(masks, pet, ct) and (cause := contradiction(pet.header, masks[0].header)):
        raise row.error(f"the mask {masks[0]} is not of the patient of the PET: {cause}.")
    inputs = replace(with_mask(replace(inputs, mask=path or inputs.mask), masks, pet, ct), mask_is_listed=bool(path))
    structures = [name.strip() for name in re.split(r"[,;|+]", row.cells.get("structures", "")) if name.strip()]
    return replace(inputs, structures=structures or inputs.structures), pet, ct
