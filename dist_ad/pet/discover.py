"""Finds the studies in a folder of NIfTI or DICOM files."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonpath
from pathlib import Path

import numpy as np

from dist_ad.data.splits import SPLIT_WORDS
from dist_ad.errors import UserError
from dist_ad.files import digest, safe_name, stamp, walk
from dist_ad.imaging.dicom import Series, find_series, read_series
from dist_ad.imaging.nifti import read_nifti
from dist_ad.imaging.suv import suv_conversion
from dist_ad.imaging.volume import Volume
from dist_ad.pet.scan import Scan, Study, assemble

NIFTI_NAME = re.compile(r"(suv|ctres|ct|seg)\.nii(\.gz)?", re.IGNORECASE)
NORMAL_FOLDER = "normal"


def _read_niftis(suv: Path, ct: Path | None, mask: Path | None) -> Scan:
    return assemble(read_nifti(suv), read_nifti(ct) if ct else None, read_nifti(mask) if mask else None, {})


def _read_dicoms(pet: Sequence[Path], ct: Sequence[Path]) -> Scan:
    activity, headers = read_series(pet)
    conversion = suv_conversion(headers)
    suv = Volume(activity.voxels * conversion.factors.astype(np.float32), activity.affine)
    notes = {"suv_rule": conversion.rule, "suv_factor": float(conversion.factors[0])}
    return assemble(suv, read_series(ct)[0] if ct else None, None, notes)


def _study(
    root: Path, folder: Path, source: Path, files: Sequence[Path], has_ct: bool, load: Callable[[], Scan]
) -> Study:
    """Take the name, patient, split and label from the folders between `root` and `folder`."""
    parts = folder.relative_to(root).parts or (root.name,)
    # The split's folder may lie inside a wrapper, or be the root itself. The patient's is the first below it.
    depth = next((n for n, part in enumerate(parts, 1) if part.lower() in SPLIT_WORDS), 0)
    split, below_split = SPLIT_WORDS.get((root.name, *parts)[depth].lower()), parts[depth:]
    patient = next((part for part in below_split if part.lower() != NORMAL_FOLDER), "/".join(parts))
    name = safe_name(parts)
    normal = any(part.lower() == NORMAL_FOLDER for part in (root.name, *parts))
    return Study(name, str(source), digest(patient), split, normal, stamp(files), has_ct, load)


def _nifti_study(root: Path, folder: Path, files: Sequence[Path]) -> Study:
    by_role = {file.name.lower().partition(".")[0]: file for file in files}
    suv, ct = by_role.get("suv"), by_role.get("ctres") or by_role.get("ct")
    load = partial(_read_niftis, suv or folder, ct, by_role.get("seg"))
    study = _study(root, folder, suv or folder, files, bool(ct), load)
    if len(by_role) < len(files):
        return replace(study, problem=f"{folder} holds one image twice: {', '.join(f.name for f in files)}. Keep one.")
    return study if suv else replace(study, problem=f"{folder} holds {files[0].name} but no SUV.nii.gz.")


def _folder_of(*series: Series) -> Path:
    return Path(commonpath({file.parent for one in series for file in one.files}))


def _is_corrected(pet: Series) -> bool:
    corrections = pet.header.get("CorrectedImage")
    return (not corrections or "ATTN" in corrections) and pet.header.get("Units") not in ("PROPCNTS", "PROPCPS")


def _visits(series: Sequence[Series]) -> Iterator[list[Series]]:
    """The series of each study that has a PET. Anonymisers can give a PET and its CT different study UIDs, so a
    study without a CT takes in the patient's CT-only studies of the same day."""

    def day(one: Series) -> tuple[str, str]:
        return one.header.get("PatientID", ""), one.header.get("SeriesDate") or one.header.get("StudyDate", "")

    studies: dict[str, list[Series]] = defaultdict(list)
    lone_cts: dict[tuple[str, str], list[Series]] = defaultdict(list)
    for one in series:
        studies[one.header.get("StudyInstanceUID")].append(one)
    for study in studies.values():
        if all(one.header.Modality == "CT" for one in study) and all(day(study[0])):
            lone_cts[day(study[0])] += study
    for study in studies.values():
        modalities = {one.header.Modality for one in study}
        if "PT" in modalities:
            yield study if "CT" in modalities else study + lone_cts[day(study[0])]


def _dicom_study(root: Path, visit: Sequence[Series]) -> Study:
    every_pet = [one for one in visit if one.header.Modality == "PT"]
    pets, cts = list(filter(_is_corrected, every_pet)), [one for one in visit if one.header.Modality == "CT"]
    pet = (pets or every_pet)[0]
    problem = None
    if not pets:
        problem = f"The PET in {_folder_of(pet)} is not attenuation-corrected."
    elif len(pets) > 1 or len(cts) > 1:
        candidates = pets if len(pets) > 1 else cts
        listed = "; ".join(f"{_folder_of(one)} ({len(one.files)} files)" for one in candidates)
        problem = f"Several series could be its {candidates[0].header.Modality}: {listed}. Keep one."
    folder = _folder_of(*visit)
    if folder == root and _folder_of(pet).relative_to(root).parts[1:]:
        folder = _folder_of(pet).parent
    files, load = (
        [file for one in visit for file in one.files],
        partial(_read_dicoms, pet.files, cts[0].files if cts else []),
    )
    study = replace(_study(root, folder, _folder_of(pet), files, bool(cts), load), problem=problem)
    # Only a digest of the id is kept. It is enough to keep a patient's scans in one split.
    return replace(study, patient=digest(str(patient))) if (patient := pet.header.get("PatientID")) else study


def discover(root: Path) -> list[Study]:
    studies, other_files = [], []
    for folder, files in walk(root):
        if niftis := [file for file in files if NIFTI_NAME.fullmatch(file.name)]:
            studies.append(_nifti_study(root, folder, niftis))
        else:
            other_files += files
    studies += [_dicom_study(root, visit) for visit in _visits(find_series(other_files))]
    if not studies:
        raise UserError(
            f"{root} holds no PET study. Give DICOM files, or for each study a folder with SUV.nii.gz and CTres.nii.gz."
        )
    uses = Counter(study.name.lower() for study in studies)
    named = [s if uses[s.name.lower()] == 1 else replace(s, name=f"{s.name}-{s.stamp[:8]}") for s in studies]
    return sorted(named, key=lambda study: study.name)
