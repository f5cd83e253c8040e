"""Finds the studies in a folder of NIfTI or DICOM files, or in a manifest."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonpath
from pathlib import Path

from dist_ad.data.manifest import Row, is_manifest, read_manifest
from dist_ad.data.splits import SPLIT_WORDS
from dist_ad.errors import UserError
from dist_ad.files import digest, read_json, safe_name, stamp, walk_inputs
from dist_ad.imaging.dicom import IMAGES, Series, find_series
from dist_ad.imaging.nifti import is_nifti
from dist_ad.pet.find_dicom import pair, visits
from dist_ad.pet.find_listed import facts_of, listed_inputs, series_under
from dist_ad.pet.find_nifti import is_mask, nifti_studies
from dist_ad.pet.inputs import Inputs
from dist_ad.pet.scan import CONVERSION, Study, read_scan

log = logging.getLogger(__name__)

NORMAL_FOLDER = "normal"


def _study(top: str, parts: Sequence[str], source: Path, inputs: Inputs, problem: str | None) -> Study:
    """Take the name, patient, split and label from `parts`, the folders below the source, which is called `top`."""
    parts = parts or (top,)
    # The split's folder may lie inside a wrapper, or be the source itself. The patient's is the first below it.
    depth = next((n for n, part in enumerate(parts, 1) if part.lower() in SPLIT_WORDS), 0)
    split, below_split = SPLIT_WORDS.get((top, *parts)[depth].lower()), parts[depth:]
    patient = next((part for part in below_split if part.lower() != NORMAL_FOLDER), "/".join(parts))
    normal = any(part.lower() == NORMAL_FOLDER for part in (top, *parts))
    changes = stamp(inputs.files)
    if inputs.facts or inputs.structures or inputs.mask_problem:
        changes = digest([changes, inputs.facts, inputs.structures, inputs.mask_problem])
    load = partial(read_scan, inputs)
    return Study(
        safe_name(parts), str(source), digest(patient), split, normal, changes, bool(inputs.ct), load, problem, inputs
    )


def _with_patient(study: Study, pet: Series | None) -> Study:
    """Only a digest of the id is kept. It is enough to keep a patient's scans in one split."""
    patient = pet and pet.header.get("PatientID")
    return replace(study, patient=digest(str(patient))) if patient else study


def _nifti_study(root: Path, key: str, inputs: Inputs, problem: str | None) -> Study:
    folder = inputs.pet[0].parent
    known = read_json(folder / CONVERSION) if (folder / CONVERSION).is_file() else {}
    if known.get("tracer"):
        inputs = replace(inputs, facts={"tracer": known["tracer"]})
    study = _study(root.name, [*folder.relative_to(root).parts, *filter(None, [key])], inputs.pet[0], inputs, problem)
    if not known:
        return study
    return replace(
        study, patient=known["patient"], split=study.split or known["split"], normal=study.normal or known["normal"]
    )


def _masks_beside(pets: Sequence[Series], masks: Sequence[Path]) -> dict[Series, list[Path]]:
    """A NIfTI mask goes with the only PET in its own folder, or else in the one above."""
    within, found = defaultdict(list), defaultdict(list)
    for pet in pets:
        for folder in (pet.folder, *pet.folder.parents):
            within[folder].append(pet)
    for mask in masks:
        if len(near := within[mask.parent] or within[mask.parent.parent]) == 1:
            found[near[0]].append(mask)
        else:
            log.warning(f"{mask} is left out: it is not plain which PET it belongs to. A manifest can say.")
    return found


def _dicom_studies(root: Path, files: Sequence[Path], masks: Sequence[Path]) -> Iterator[Study]:
    paired = [(visit, *pair(visit)) for visit in visits(find_series(files))]
    beside = _masks_beside([pet for _, pet, _, _ in paired], masks)
    for visit, pet, inputs, problem in paired:
        if (own := beside[pet]) and not inputs.mask:
            several = f"{' and '.join(map(str, own))} could be its mask. Keep one, or name one in a manifest."
            inputs = replace(inputs, mask=own[0], mask_problem=several if own[1:] else None)
        folder = Path(commonpath({one.folder for one in visit if one.modality in IMAGES}))
        if folder == root and pet.folder.relative_to(root).parts[1:]:
            folder = pet.folder.parent
        yield _with_patient(_study(root.name, folder.relative_to(root).parts, pet.folder, inputs, problem), pet)


def _in_folder(root: Path) -> list[Study]:
    studies, other_files = [], []
    lone_masks: list[Path] = []
    for _, files in walk_inputs(root):
        niftis = list(filter(is_nifti, files))
        if found := [_nifti_study(root, *one) for one in nifti_studies(niftis)]:
            studies += found
        else:
            other_files += [file for file in files if not is_nifti(file)]
            lone_masks += filter(is_mask, niftis)
    return [*studies, *_dicom_studies(root, other_files, lone_masks)]


def _listed_study(row: Row) -> Study:
    image, facts, pet, problem = row.path("image") or row.manifest, facts_of(row), None, None
    try:
        inputs, pet = listed_inputs(row, image)
    except UserError as error:
        inputs, problem = Inputs([row.manifest]), str(error)
    parts = list(row.relative("image").parts)
    if is_nifti(image):
        stem = parts.pop().partition(".nii")[0]
        parts += [stem] * (stem.lower() != "suv")
    study = _study(row.manifest.stem, parts, pet.folder if pet else image, replace(inputs, facts=facts), problem)
    # Without a patient's id, scans are one patient's only if they share a folder.
    study = replace(study, patient=digest(str(image.parent if parts[1:] and "case" not in row.cells else image)))
    study = replace(study, patient=digest(row.patient)) if row.patient else _with_patient(study, pet)
    name = safe_name([row.cells["case"]]) if "case" in row.cells else study.name
    return replace(study, name=name, split=row.split, normal=row.label == "normal")


def discover(source: Path) -> list[Study]:
    series_under.cache_clear()
    studies = (
        list(map(_listed_study, read_manifest(source, report=True))) if is_manifest(source) else _in_folder(source)
    )
    if not studies:
        raise UserError(
            f"{source} holds no PET study. Give DICOM files, or for each study a folder with SUV.nii.gz and CT.nii.gz."
        )
    uses = Counter(study.name.lower() for study in studies)
    named = [s if uses[s.name.lower()] == 1 else replace(s, name=f"{s.name}-{s.stamp[:8]}") for s in studies]
    if twice := [name for name, count in Counter(study.name for study in named).items() if count > 1]:
        raise UserError(f"{source} lists {twice[0].rpartition('-')[0]} twice. Keep one row.")
    return sorted(named, key=lambda study: study.name)
