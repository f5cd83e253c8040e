"""Pairs each attenuation-corrected PET series with its CT and its mask."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from dist_ad.imaging.dicom import MASKS, OUR_NAME, Series
from dist_ad.imaging.dicom_masks import frames_of, referenced_series
from dist_ad.imaging.identity import contradiction, names_a_patient, share_a_session
from dist_ad.pet.sources.inputs import Inputs


def is_corrected(pet: Series) -> bool:
    corrections = pet.header.get("CorrectedImage")
    return pet.header.get("AttenuationCorrected") != "NO" and (
        "ATTN" in corrections if corrections else _is_calibrated(pet)
    )


def _is_calibrated(pet: Series) -> bool:
    return pet.header.get("Units") not in ("PROPCNTS", "PROPCPS")


def _preferring(series: Sequence[Series], *tests: Callable[[Series], object]) -> list[Series]:
    """Each test narrows them down, unless it would leave none."""
    return reduce(lambda left, test: list(filter(test, left)) or left, tests, list(series))


def _is_axial(series: Series) -> bool:
    directions = series.header.get("ImageOrientationPatient") or [0] * 6
    return len(directions) == 6 and max(abs(directions[2]), abs(directions[5])) < 0.5


def _is_not_reformatted(series: Series) -> bool:
    return not {"REFORMATTED", "MPR"} & set(series.header.get("ImageType") or ())


def choose_pet(series: Sequence[Series]) -> list[Series]:
    return _preferring(list(filter(is_corrected, series)), _is_calibrated, _is_axial, _is_not_reformatted)


def _by_folder(study: list[Series]) -> list[list[Series]]:
    """Anonymisers and test objects repeat a study's UID. Its PETs stay apart if each has a study's own folder."""
    parts = defaultdict(list)
    for one in study:
        parts[one.folder.parent].append(one)
    counts = [sum(one.modality == "PT" and is_corrected(one) for one in part) for part in parts.values()]
    return list(parts.values()) if set(counts) == {1} else [study]


def visits(series: Sequence[Series]) -> Iterator[list[Series]]:
    """The series of each study that has a PET. Anonymisers can give a PET and its CT different study UIDs, so a
    study without a CT takes in the patient's CT-only studies of the same day."""

    def day(one: Series) -> tuple[str, str]:
        date = one.header.get("SeriesDate") or one.header.get("StudyDate")
        return str(one.header.get("PatientID") or ""), str(date or "")

    def kinds(study: Sequence[Series]) -> set[str]:
        return {one.modality for one in study}

    keys = {one.uid: (day(one)[0], str(one.header.get("StudyInstanceUID"))) for one in series}
    studies: dict[object, list[Series]] = defaultdict(list)
    for one in sorted(series, key=lambda one: one.modality in MASKS):
        # A mask belongs with the series that it was drawn on, whichever study it was filed under.
        drawn_on = sorted(referenced_series(one.header) & keys.keys()) if one.modality in MASKS else []
        studies[keys[drawn_on[0] if drawn_on else one.uid]].append(one)
    lone_cts: dict[tuple[str, str], list[Series]] = defaultdict(list)
    for study in studies.values():
        if "PT" not in kinds(study) and "CT" in kinds(study) and all(day(study[0])):
            lone_cts[day(study[0])] += study
    for study in (part for whole in studies.values() for part in _by_folder(whole)):
        if "PT" in kinds(study):
            yield study if "CT" in kinds(study) else study + lone_cts[day(study[0])]


def ambiguity(candidates: Sequence[Series], what: str, column: str) -> str | None:
    if len(candidates) < 2:
        return None
    listed = "; ".join(map(str, candidates))
    return f"Several series could be its {what}: {listed}. Keep one, or name one in a manifest's '{column}'."


def same_frame(visit: Sequence[Series], *images: Series | None) -> list[Series]:
    """The masks that were drawn on one of `images`, or at least in its coordinates. Our own are no truth."""
    known = {uid for one in images if one for uid in (one.uid, str(one.header.get("FrameOfReferenceUID") or one.uid))}
    masks = [one for one in visit if one.modality in MASKS and one.header.get("ManufacturerModelName") != OUR_NAME]
    return [one for one in masks if known & (referenced_series(one.header) | frames_of(one.header))]


def with_mask(inputs: Inputs, masks: Sequence[Series], pet: Series | None, ct: Series | None) -> Inputs:
    """One drawn on the PET comes before one drawn on the CT, and that before any other."""

    def drawn_on(series: Series | None) -> list[Series]:
        return [mask for mask in masks if series and series.uid in referenced_series(mask.header)]

    if not (best := drawn_on(pet) or drawn_on(ct) or masks):
        return inputs
    on_ct = not drawn_on(pet) and bool(drawn_on(ct))
    return replace(inputs, mask=best[0].files[0], mask_is_on_ct=on_ct, mask_problem=ambiguity(best, "mask", "mask"))


def choose_ct(cts: Sequence[Series], pet: Series) -> list[Series]:
    """Those that were taken in the PET's own coordinates, if any were, and no reformat beside its original."""
    frame = pet.header.get("FrameOfReferenceUID")
    return _preferring(
        cts, lambda ct: frame and ct.header.get("FrameOfReferenceUID") == frame, _is_not_reformatted, _is_axial
    )


def stranger(pet: Series, ct: Series, is_listed: bool) -> str | None:
    """Why the CT cannot be taken for this patient's. Where a manifest pairs them, it takes more than doubt."""
    if cause := contradiction(pet.header, ct.header):
        return f"The CT in {ct.folder} is not of the patient of the PET in {pet.folder}: {cause}."
    if is_listed or share_a_session(pet.header, ct.header) or names_a_patient(pet.header):
        return None
    return (
        f"The CT in {ct.folder} may be another patient's: it shares no study or frame of reference with the PET, "
        "and their ids are anonymous. If it is this patient's, name it in a manifest's 'ct'."
    )


def why_unused(series: Series) -> str:
    if series.modality == "PT":
        return (
            "Its study has another PET that comes first."
            if is_corrected(series)
            else "It is not attenuation-corrected."
        )
    if series.modality == "CT":
        return "No PET goes with this CT, or its PET has another that comes first."
    is_ours = series.header.get("ManufacturerModelName") == OUR_NAME
    return "It is dist_ad's own result." if is_ours else "It was drawn on no scan here, or another mask comes first."


def pair(visit: Sequence[Series]) -> tuple[Series, Series | None, Inputs, str | None]:
    """The PET, its CT, all the files to read, and any problem."""
    every_pet = [one for one in visit if one.modality == "PT"]
    pets = choose_pet(every_pet)
    pet = (pets or every_pet)[0]
    cts = choose_ct([one for one in visit if one.modality == "CT"], pet)
    doubts = [stranger(pet, ct, is_listed=False) for ct in cts]
    cts = [ct for ct, doubt in zip(cts, doubts, strict=True) if not doubt]
    problem = ambiguity(pets, "PET", "series") or ambiguity(cts, "CT", "ct_series")
    if doubts and not cts:
        problem = problem or doubts[0]
    if not pets:
        problem = f"The PET in {pet.folder} is not attenuation-corrected."
    ct = cts[0] if cts else None
    return pet, ct, with_mask(Inputs(pet.files, ct.files if ct else ()), same_frame(visit, pet, ct), pet, ct), problem
