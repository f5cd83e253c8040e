"""Finds the cases in a folder of NIfTI or DICOM files, or in a manifest."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonpath, relpath
from pathlib import Path
from typing import Any

from dist_ad.data.case import Label
from dist_ad.data.manifest import NORMAL_WORDS, UNKNOWN_WORDS, Row, is_manifest, plain_id, read_manifest
from dist_ad.data.splits import SPLIT_WORDS, SPLITS
from dist_ad.data.stamps import Stamp
from dist_ad.errors import UserError, log
from dist_ad.files import digest, safe_name, walk_inputs
from dist_ad.imaging.dicom import IMAGES, Series, find_series
from dist_ad.imaging.nifti import is_nifti
from dist_ad.pet.modality import COLUMNS
from dist_ad.pet.scan import PetCase, read_conversion, read_scan
from dist_ad.pet.sources.find_dicom import pair, visits
from dist_ad.pet.sources.find_listed import facts_of, listed_inputs, listing_of
from dist_ad.pet.sources.find_nifti import PLAIN_NAME, is_mask, nifti_scans
from dist_ad.pet.sources.inputs import Inputs

NORMAL_FOLDER = "normal"
#: These hold patients. Any other name might be a patient's, whose visits must stay together.
CLASS_FOLDER = re.compile(r"(ab)?normal|tumou?rs?|lesions?|(lung.)?cancer|lymphoma|melanoma|diseased?|positive", re.I)
_DOUBTS = "|".join((*NORMAL_WORDS, *UNKNOWN_WORDS, "neg", "wnl", "no", "not", "pending", "tbd", ".*free"))
#: The start of a class that names no disease, such as "No finding" or "?".
NO_DISEASE = re.compile(rf"({_DOUBTS})s?(?![a-z])|\W+$", re.I)


def _label_of_folders(folders: Sequence[str]) -> Label:
    if any(folder.lower() == NORMAL_FOLDER for folder in folders):
        return "normal"
    # The innermost counts, as in "lymphoma/controls".
    classes = [folder for folder in folders if CLASS_FOLDER.fullmatch(folder) or NO_DISEASE.match(folder)]
    return "lesions" if classes and CLASS_FOLDER.fullmatch(classes[-1]) else "unknown"


def _label_of_row(row: Row) -> Label:
    return "unknown" if row.label == "lesions" and NO_DISEASE.match(row.cells["label"]) else row.label


def _case(top: str, parts: Sequence[str], source: Path, inputs: Inputs, problem: str | None) -> PetCase:
    """Take the name, patient, split and label from `parts`, the folders below the source, which is called `top`."""
    parts = parts or (top,)
    # The split's folder may lie inside a wrapper, or be the source itself. The patient's is the first below it.
    depth = next((n for n, part in enumerate(parts, 1) if part.lower() in SPLIT_WORDS), 0)
    split, below_split = SPLIT_WORDS.get((top, *parts)[depth].lower()), parts[depth:]
    patient = next((part for part in below_split if not CLASS_FOLDER.fullmatch(part)), "/".join(parts))
    changes = (files := Stamp(inputs.files)).quick
    if inputs.facts or inputs.structures or inputs.mask_problem:
        changes = digest([changes, inputs.facts, inputs.structures, inputs.mask_problem])
    about: dict[str, Any] = {"name": safe_name(parts), "source": str(source), "patient": digest(patient)}
    about |= {"split": split, "label": _label_of_folders((top, *parts)), "stamp": changes, "files": files}
    return PetCase(**about, has_ct=bool(inputs.ct), load=partial(read_scan, inputs), problem=problem, inputs=inputs)


def _with_patient(case: PetCase, pet: Series | None) -> PetCase:
    """Only a digest of the id is kept. It is enough to keep a patient's scans in one split."""
    patient = pet and pet.header.get("PatientID")
    return replace(case, patient=digest(str(patient))) if patient else case


def _leading_id(name: str) -> str:
    """Up to its first number: "sub-01_ses-2" is a visit of "sub-01"."""
    return re.split(r"(?<=\d)[\W_]", name)[0]


def _nifti_case(root: Path, key: str, inputs: Inputs, problem: str | None) -> PetCase:
    folder = inputs.pet[0].parent
    known = read_conversion(folder)
    if known.get("tracer"):
        inputs = replace(inputs, facts={"tracer": known["tracer"]})
    parts = folder.relative_to(root).parts
    case = _case(root.name, [*parts, *filter(None, [key])], inputs.pet[0], inputs, problem)
    if key:
        case = replace(case, patient=_case(root.name, [*parts, _leading_id(key)], folder, inputs, None).patient)
    if not known:
        return case
    noted: Label = "normal" if known["normal"] else "lesions" if known.get("diseased") else "unknown"
    label = noted if case.label == "unknown" else case.label
    return replace(case, patient=known["patient"], split=case.split or known["split"], label=label)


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


def _dicom_cases(root: Path, files: Sequence[Path], masks: Sequence[Path]) -> Iterator[PetCase]:
    def split_rank(file: Path) -> int:
        return max(SPLITS.index(SPLIT_WORDS.get(part.lower(), "train")) for part in file.relative_to(root).parts)

    # Of two copies of an image the first is kept, and that must not be the one for training.
    files = sorted(files, key=split_rank, reverse=True)
    paired = [(visit, *pair(visit)) for visit in visits(find_series(files))]
    beside = _masks_beside([pet for _, pet, _, _ in paired], masks)
    for visit, pet, inputs, problem in paired:
        if (own := beside[pet]) and not inputs.mask:
            several = f"{' and '.join(map(str, own))} could be its mask. Keep one, or name one in a manifest."
            inputs = replace(inputs, mask=own[0], mask_problem=several if own[1:] else None)
        folder = Path(commonpath({one.folder for one in visit if one.modality in IMAGES}))
        if folder == root and pet.folder.relative_to(root).parts[1:]:
            folder = pet.folder.parent
        yield _with_patient(_case(root.name, folder.relative_to(root).parts, pet.folder, inputs, problem), pet)


def _in_folder(root: Path) -> list[PetCase]:
    plain, others, other_files = [], [], []
    lone_masks: list[Path] = []
    for _, files in walk_inputs(root):
        niftis = list(filter(is_nifti, files))
        found = [_nifti_case(root, *one) for one in nifti_scans(niftis)]
        if any(PLAIN_NAME.fullmatch(Path(case.source).name) for case in found):
            plain += found
        else:
            others += found
            other_files += [file for file in files if not is_nifti(file)]
            lone_masks += [] if found else filter(is_mask, niftis)
    dicom = list(_dicom_cases(root, other_files, lone_masks))
    # A NIfTI beside a DICOM series is an export of it, in units that nobody knows.
    sources = [Path(case.source) for case in dicom]
    folders = {folder for source in sources for folder in (source, source.parent) if folder.is_relative_to(root)}
    return [*plain, *(case for case in others if Path(case.source).parent not in folders), *dicom]


def _listed_case(row: Row, shared: Path, filled: set[str]) -> PetCase:
    """What the manifest does not say comes from the folders below `shared`, as it would without one."""
    image, pet, problem = row.path("image") or row.manifest, None, None
    try:
        inputs, pet = listed_inputs(row, image)
        inputs = replace(inputs, facts=facts_of(row))
    except UserError as error:
        inputs, problem = Inputs([row.manifest]), str(error)
    written, below = list(row.relative("image").parts), list(image.relative_to(shared).parts)
    if is_nifti(image):
        stem = image.name.partition(".nii")[0]
        written[-1:], below[-1:] = ([] if stem.lower() == "suv" else [own] for own in (stem, _leading_id(stem)))
    case = _case(shared.name, below, pet.folder if pet else image, inputs, problem)
    if problem:
        case = replace(case, stamp=digest(row.line))
    patient = row.patient or plain_id(str((pet and pet.header.get("PatientID")) or ""))
    chosen = [digest(pet.uid)[:8]] if pet and "series" in row.cells else []
    return replace(
        case,
        name=safe_name([row.cells["case"]] if "case" in row.cells else [*written, *chosen]),
        patient=digest(patient) if patient else case.patient,
        split=row.split if "split" in filled else case.split,
        label=_label_of_row(row) if "label" in filled else case.label,
    )


def _in_manifest(manifest: Path) -> list[PetCase]:
    rows, lines = read_manifest(manifest, COLUMNS, report=True), dict[str, int]()
    shared = Path(commonpath([(row.path("image") or manifest).parent for row in rows]))
    filled = {column for row in rows for column in row.cells}
    listing_of.cache_clear()
    cases = [_listed_case(row, shared, filled) for row in rows]
    for row, case in zip(rows, cases, strict=True):
        if not case.problem and (first := lines.setdefault(case.name.lower(), row.line)) != row.line:
            raise row.error(f"its case, {case.name}, is that of row {first} too. Remove one, or give each a 'case'.")
    return cases


def discover(source: Path) -> list[PetCase]:
    if not source.is_dir() and not is_manifest(source):
        raise UserError(f"{source} is not a folder. Give the folder that holds the scans, a manifest or a store.")
    cases = _in_manifest(source) if is_manifest(source) else _in_folder(source)
    if not cases:
        raise UserError(f"{source} holds no PET scan. Give DICOM files, or folders with SUV.nii.gz and CT.nii.gz.")
    uses = Counter(case.name.lower() for case in cases)

    def told_apart(case: PetCase) -> PetCase:
        mark = case.stamp if case.problem or not case.inputs else digest(relpath(case.inputs.pet[0], source))
        return replace(case, name=f"{case.name}-{mark[:8]}")

    named = [case if uses[case.name.lower()] == 1 else told_apart(case) for case in cases]
    return sorted(named, key=lambda case: case.name)
