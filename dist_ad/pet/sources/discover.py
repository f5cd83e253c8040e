"""Finds the scans in a folder of volumes or DICOM files, or in a manifest."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from os.path import commonpath, relpath
from pathlib import Path
from typing import Any

from dist_ad.data.splits import SPLIT_WORDS, SPLITS
from dist_ad.data.stamps import Stamp
from dist_ad.errors import UserError
from dist_ad.files import digest, files_under, safe_name
from dist_ad.imaging.archives import on_disk
from dist_ad.imaging.dicom import IMAGES, Series, find_series
from dist_ad.imaging.identity import patient_id
from dist_ad.imaging.volume_files import data_files, is_volume_file, stem_of
from dist_ad.pet.modality import COLUMNS
from dist_ad.pet.scan import PetCase, read_conversion, read_scan
from dist_ad.pet.sources.find_dicom import pair, visits, why_unused
from dist_ad.pet.sources.find_listed import facts_of, listed_inputs, listing_of
from dist_ad.pet.sources.find_volumes import PLAIN_NAME, Paired, outlines_other_things, pair_volumes
from dist_ad.pet.sources.inputs import Inputs
from dist_ad.pet.sources.roles import Named
from dist_ad.sources.manifest import Row, is_manifest, read_manifest
from dist_ad.sources.patients import patient_key
from dist_ad.sources.places import Location, Place, places
from dist_ad.sources.survey import Finding, Survey


@dataclass(frozen=True)
class _Found:
    """A scan's files, before its place among the others is known."""

    name: Sequence[str]
    location: Location
    source: Path
    inputs: Inputs
    problem: str | None
    pet: Series | None = None
    ct: Series | None = None
    split: str | None = None
    stated_id: str | None = None


def _cells(found: _Found) -> dict[str, str | None]:
    inputs, pet, ct = found.inputs, found.pet, found.ct
    cells = {"image": pet.folder if pet else inputs.pet[0], "ct": ct.folder if ct else next(iter(inputs.ct), "none")}
    others = {"mask": inputs.mask, "series": pet and pet.uid, "ct_series": ct and ct.uid}
    others |= {"structures": "; ".join(inputs.structures), **inputs.facts, "unresolved": inputs.mask_problem}
    return {column: str(cell) if cell else None for column, cell in (cells | others).items()}


def _finding(found: _Found, place: Place, is_given: bool = False) -> Finding:
    """A header's patient outranks a path's, unless a manifest `is_given` one."""
    stated = None if is_given else patient_id(found.pet.header if found.pet else {"PatientID": found.stated_id})
    patient = place.patient or found.location[1] or "/".join(found.name)
    return Finding(
        name=safe_name(found.name),
        patient=patient_key(stated or patient),
        patient_name=None if stated else patient,
        split=found.split or place.split,
        label=place.label,
        class_name=place.class_name,
        problem=found.problem,
        question=place.question,
        files=list(map(str, found.inputs.files)),
        cells=_cells(found),
        details={"source": str(on_disk(found.source)), "inputs": found.inputs.as_json()},
    )


def _as_converted(finding: Finding) -> Finding:
    """With what `convert` noted beside it."""
    if not is_volume_file(source := Path(finding.details["source"])) or not (known := read_conversion(source.parent)):
        return finding
    stated = {"tracer": known["tracer"]} if known.get("tracer") else {}
    details = finding.details | {"inputs": finding.details["inputs"] | {"facts": stated}}
    finding = replace(finding, details=details, cells=finding.cells | stated, split=finding.split or known["split"])
    if finding.label == "unknown":
        finding = replace(
            finding, label="normal" if known["normal"] else "lesions" if known.get("diseased") else "unknown"
        )
    return replace(finding, patient=known["patient"], patient_name=None)


def _masks_beside(
    root: Path, pets: Sequence[Series], masks: Sequence[Named], survey: Survey
) -> dict[Series, list[Path]]:
    """A mask that is a volume goes with the only PET of its name, or else with the only one that it lies beside."""
    within, named, found = defaultdict(list), defaultdict(list), defaultdict(list)
    for pet in pets:
        for folder in (pet.folder, *pet.folder.parents):
            within[folder].append(pet)
        for key in set(map(patient_key, pet.folder.relative_to(root).parts)):
            named[key].append(pet)
    for mask in masks:
        own, above = mask.path.parent, mask.path.parent.parent
        near = within[own] or (within[above] if mask.folders == mask.path.parent.relative_to(root).parts[:-1] else [])
        if not mask.folders and mask.owner:
            # At the top, its name must be a scan's, unless the source is that one scan.
            near = named[patient_key("_".join(mask.owner))] or [
                pet for pet in near if root in (pet.folder, pet.folder.parent)
            ]
        elif mask.folders and not near:
            near = named[patient_key(mask.folders[-1])]
        if len(near) == 1 and not outlines_other_things(mask):
            found[near[0]].append(mask.path)
        elif near:
            reason = "It is not plain which PET it belongs to." if near[1:] else "It outlines anatomy, by its name."
            survey.unused[str(mask.path)] = reason
    return found


def _in_dicom(root: Path, files: Sequence[Path], masks: Sequence[Named], survey: Survey) -> Iterator[_Found]:
    @cache
    def split_rank(folder: Path) -> int:
        return max(
            SPLITS.index(SPLIT_WORDS.get(part.lower(), "train")) for part in ("", *folder.relative_to(root).parts)
        )

    # Of two copies of an image the first is kept, and that must not be the one for training.
    series, unused = find_series(sorted(files, key=lambda file: split_rank(file.parent), reverse=True))
    paired = [(visit, *pair(visit)) for visit in visits(series)]
    beside = _masks_beside(root, [pet for _, pet, *_ in paired], masks, survey)
    taken = {file for *_, inputs, _ in paired for file in (inputs.pet[0], *inputs.ct[:1], inputs.mask)}
    unused |= {file: why_unused(own) for own in series if own.files[0] not in taken for file in own.files}
    survey.unused |= {str(file): reason for file, reason in unused.items() if str(file) not in survey.unused}
    for visit, pet, ct, inputs, problem in paired:
        if (own := beside[pet]) and not inputs.mask:
            several = f"{' and '.join(map(str, own))} could be its mask. Keep one, or name one in a manifest."
            inputs = replace(inputs, mask=own[0], mask_problem=several if own[1:] else None)
        folder = Path(commonpath({one.folder for one in visit if one.modality in IMAGES}))
        if folder == root and pet.folder.relative_to(root).parts[1:]:
            folder = pet.folder.parent
        parts = tuple(part.removesuffix(".zip") for part in folder.relative_to(root).parts)
        yield _Found(parts or [root.name], (parts, ""), pet.folder, inputs, problem, pet, ct)


def _of_volumes(root: Path, scan: Paired) -> _Found:
    location = scan.pet.folders, scan.stem
    return _Found(
        scan.name or [root.name],
        location,
        scan.pet.path,
        scan.inputs,
        scan.problem,
        None,
        None,
        scan.split,
        scan.pet.patient,
    )


def _in_folder(root: Path, survey: Survey) -> list[Finding]:
    files = survey.files_in(root)
    paired, lone_masks = pair_volumes(root, volumes := list(filter(is_volume_file, files)), survey)
    plain = {scan.pet.path.parent for scan in paired if PLAIN_NAME.fullmatch(scan.pet.path.name)}
    parts = {*volumes, *(own for file in volumes for own in data_files(file))}
    survey.pass_over((f for f in files if f.parent in plain and f.suffix.lower() == ".dcm"), "SUV.nii.gz comes first.")
    found = list(_in_dicom(root, [f for f in files if f not in parts and f.parent not in plain], lone_masks, survey))
    folders = {folder for own in found for folder in (own.source, own.source.parent) if folder.is_relative_to(root)}
    for scan in paired:
        # It is taken for an export of the series, unless it is named as another patient's at the top.
        if scan.pet.path.parent in folders - plain and (scan.pet.folders or scan.pet.is_free or not scan.pet.owner):
            survey.unused |= dict.fromkeys(map(str, scan.inputs.files), "It lies beside a DICOM series, which is used.")
        else:
            found.append(_of_volumes(root, scan))
    findings = map(_finding, found, places(root.name, [own.location for own in found], True))
    survey.findings = list(map(_as_converted, findings))
    survey.account_for(files, "PET/CT scan")
    return survey.findings


def _listed(row: Row, shared: Path) -> _Found:
    image, pet, ct, problem = row.path("image") or row.manifest, None, None, row.unresolved
    try:
        inputs, pet, ct = listed_inputs(row, image)
        inputs = replace(inputs, facts=facts_of(row))
    except UserError as error:
        inputs, problem = Inputs([row.manifest]), problem or str(error)
    name, folders, stem = list(row.relative("image").parts), image.relative_to(shared).parts, ""
    if is_volume_file(image):
        stem, folders = "" if stem_of(image).lower() == "suv" else stem_of(image), folders[:-1]
        name[-1:] = filter(None, [stem])
    name += [digest(pet.uid)[:8]] if pet and "series" in row.cells else []
    name = [row.cells["case"]] if "case" in row.cells else name
    return _Found(name, (folders, stem), pet.folder if pet else image, inputs, problem, pet, ct)


def _in_manifest(manifest: Path, survey: Survey) -> list[Finding]:
    """What the manifest does not say comes from headers and folders, as it would without one."""
    rows, lines = read_manifest(manifest, COLUMNS, report=True), dict[str, int]()
    shared = Path(commonpath([(row.path("image") or manifest).parent for row in rows]))
    filled = {column for row in rows for column in row.cells}
    listing_of.cache_clear()
    found = [_listed(row, shared) for row in rows]
    for row, own, place in zip(rows, found, places(shared.name, [own.location for own in found], True), strict=True):
        survey.findings.append(finding := _finding(own, row.place(place, filled), "patient" in row.cells))
        if not own.problem and (first := lines.setdefault(finding.name.lower(), row.line)) != row.line:
            raise row.error(f"its case, {finding.name}, is that of row {first} too. Remove one, or give each a 'case'.")
    folders = {path for row in rows for path in row.paths() if path.is_dir()}
    survey.pass_over((f for own in folders for f in files_under(own) if is_volume_file(f)), "No row takes it.")
    survey.account_for([], "")
    return survey.findings


def survey_of(source: Path) -> Survey:
    if not source.is_dir() and not is_manifest(source):
        raise UserError(f"{source} is not a folder. Give the folder that holds the scans, a manifest or a store.")
    findings = (_in_manifest if is_manifest(source) else _in_folder)(source, survey := Survey())
    if not findings:
        unused = f"\n{survey.unused_text()}" if survey.unused else ""
        raise UserError(
            f"{source} holds no PET scan. Give DICOM files, or folders with SUV.nii.gz and CT.nii.gz.{unused}"
        )
    uses, marks = Counter(finding.name.lower() for finding in findings), set()

    def told_apart(number: int, finding: Finding) -> Finding:
        mark = digest(relpath(finding.details["inputs"]["pet"][0], source))
        marks.add(mark := digest(number) if mark in marks else mark)
        return replace(finding, name=f"{finding.name}-{mark[:8]}")

    named = [own if uses[own.name.lower()] == 1 else told_apart(number, own) for number, own in enumerate(findings)]
    survey.findings = sorted(named, key=lambda finding: finding.name)
    return survey


def case_of(finding: Finding) -> PetCase:
    inputs = Inputs.from_json(finding.details["inputs"])
    changes = (files := Stamp(filter(Path.is_file, map(Path, finding.files)))).quick
    if inputs.facts or inputs.structures or inputs.mask_problem:
        changes = digest([changes, inputs.facts, inputs.structures, inputs.mask_problem])
    about: dict[str, Any] = {key: getattr(finding, key) for key in ("name", "patient", "split", "label", "problem")}
    about |= {"source": finding.details["source"], "stamp": changes, "files": files, "has_ct": bool(inputs.ct)}
    return PetCase(**about, load=partial(read_scan, inputs), inputs=inputs)
