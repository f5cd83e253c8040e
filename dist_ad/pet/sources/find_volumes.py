"""Pairs each PET that is a volume's file with its CT and its mask."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dist_ad.imaging.structures import is_lesion
from dist_ad.imaging.volume_files import stem_of
from dist_ad.pet.sources.inputs import Inputs
from dist_ad.pet.sources.nnunet import CHANNEL
from dist_ad.pet.sources.roles import DESCRIPTIVE, Named, name_all, role_by_values
from dist_ad.pet.sources.sidecars import sidecars_of
from dist_ad.pet.sources.tracers import known_tracer
from dist_ad.sources.places import shared_depth
from dist_ad.sources.survey import Survey

#: autoPET's own names, which outrank all others in their folder.
PLAIN_NAME = re.compile(r"(suv|ctres|ct|seg)\.nii(\.gz)?", re.IGNORECASE)
_SAY_WHICH = "Rename it, or give a manifest whose 'mask' names the right one or says 'none'."
_TRACER = re.compile(r"^(fdg|psma)_[0-9a-f]{10,16}_|_trc-([a-z0-9]+)", re.IGNORECASE)


@dataclass(frozen=True)
class Paired:
    pet: Named
    #: The parts of its case's name, and what its file's name says of its patient.
    name: tuple[str, ...]
    stem: str
    inputs: Inputs
    problem: str | None = None
    split: str | None = None


def tracer_in_name(path: Path) -> str | None:
    return known_tracer(named[1] or named[2]) if (named := _TRACER.search(path.name)) else None


def _key(file: Named) -> tuple[str, ...]:
    return tuple(word.lower().lstrip("0") or "0" for word in file.words)


def _numbers(file: Named) -> tuple[str, ...]:
    return tuple(word for word in _key(file) if any(map(str.isdigit, word)))


def _is_within(part: Sequence[str], whole: Sequence[str]) -> bool:
    rest = iter(whole)
    return all(word in rest for word in part)


def _own_words(mask: Named, pet: Named | None) -> str:
    """What its name says that it outlines: without its scan's name, and without words for how it was made."""
    if is_lesion(stem := stem_of(mask.path)) is False and "gtv" in stem.lower():
        return stem
    words = list(re.finditer(r"([^\W_]+)[\W_]*", stem))
    words = [found for found in words if found[1] in mask.words]
    names = [list(pet.words)] if pet else []
    names += [re.findall(r"[^\W_]+", folder) for folder in mask.folders if re.search(r"\d", folder)]
    for name in names:
        texts = [found[1].lower() for found in words]
        shared = shared_depth({tuple(texts), tuple(word.lower() for word in name)})
        # "Prostate" alone is not the patient Prostate_001.
        if shared == len(name) or re.search(r"\d", "".join(texts[:shared])):
            words = words[shared:]
    theirs = {word.lower() for name in names for word in name if is_lesion(word) is None}
    return "".join(
        w[0] for w in words if not (w[1].isdecimal() or w[1].lower() in theirs or DESCRIPTIVE.fullmatch(w[1].lower()))
    )


def outlines_other_things(mask: Named, pet: Named | None = None) -> bool:
    return is_lesion(_own_words(mask, pet)) is False


def _is_anothers(file: Named, pet: Named) -> bool:
    """Inside a scan's own folder, short numbers are those of series."""
    ours, theirs = (
        tuple(w for w in own.owner if not (pet.folders and re.fullmatch(r"[1-9]\d?", w))) for own in (pet, file)
    )
    if ours[: len(theirs)] != theirs[: len(ours)] or (file.patient and pet.patient and file.patient != pet.patient):
        return True
    if file.is_free or pet.is_free or not _numbers(pet) or _is_within(_key(pet), _key(file)):
        return False
    ids = [[word for word in own.words if re.fullmatch(r"0\d\d+|[A-Za-z]\d+", word)] for own in (file, pet)]
    if pet.folders:
        return all(ids) and set(ids[0]).isdisjoint(ids[1])
    return not _is_within(_numbers(file), _numbers(pet))


def _goes_with(file: Named, pet: Named, is_only_of_its_owner: bool) -> bool:
    """Among several PETs in one place."""
    if _key(file) == _key(pet) or (pet.words and _is_within(_key(pet), _key(file)) and _numbers(file) == _numbers(pet)):
        return True
    if pet.is_free and is_only_of_its_owner and pet.owner and file.owner == pet.owner:
        return not _is_anothers(file, pet)
    return file.role == "ct" and _is_within(_key(file), _key(pet))


def _best(files: Sequence[Named], pet: Named, what: str, survey: Survey) -> tuple[Path | None, str | None]:
    def rank(file: Named) -> tuple[int, ...]:
        return not PLAIN_NAME.fullmatch(file.path.name), what != "mask" and _key(file) != _key(pet), file.rank

    best = [file for file in files if rank(file) == min(map(rank, files))]
    # Masks of different things are no versions of one mask.
    if what == "mask" and len({tuple(sorted(_key(file))) for file in files}) > 1 and rank(best[0])[0]:
        best = list(files)
    survey.pass_over((own.path for own in files if own not in best), f"Its scan has another {what} that comes first.")
    survey.pass_over((own.path for own in best[1:]), f"It is one of several files that could be a scan's {what}.")
    problem = f"{' and '.join(str(own.path) for own in best)} could be its {what}. Keep one, or name one in a manifest."
    return best[0].path if best else None, problem if best[1:] else None


def _mask(near: Sequence[Named], pet: Named, survey: Survey) -> tuple[Path | None, str | None]:
    said = {
        file: is_lesion(own) if (own := _own_words(file, pet)) else True for file in near if file.role in ("mask", None)
    }
    # Beside many organs, a name that we do not know is another organ's.
    anatomy = [
        file for file, own in said.items() if own is False or (own is None and [*said.values()].count(False) > 4)
    ]
    survey.pass_over((own.path for own in anatomy), "Its name says that it outlines anatomy or a margin, not lesions.")
    masks = [file for file in said if file.role and file not in anatomy]
    masks = masks or [file for file in said if file not in anatomy and role_by_values(file.path) == "mask"]
    if len(masks) == 1 and not said[masks[0]]:
        path = masks[0].path
        return path, f"{path} is a mask, and its name does not say that it is of lesions. {_SAY_WHICH}"
    return _best(masks, pet, "mask", survey)


def _pair(pet: Named, near: Sequence[Named], is_named: bool, root: Path, survey: Survey) -> Paired:
    cts = [file for file in near if file.role == "ct"]
    cts = cts or [f for f in near if not f.role and _key(f) == _key(pet) and role_by_values(f.path) == "ct"]
    (ct, problem), (mask, mask_problem) = _best(cts, pet, "CT", survey), _mask(near, pet, survey)
    stem, parts, dataset = stem_of(pet.path), pet.path.parent.relative_to(root).parts, pet.dataset
    inputs = Inputs(
        [pet.path],
        [ct] if ct else [],
        mask,
        structures=dataset.lesion_values if dataset and mask else (),
        mask_problem=mask_problem or (dataset.mask_problem if dataset and mask else None),
        sidecars=sidecars_of(pet.path),
        named_tracer=tracer_in_name(pet.path),
    )
    if not dataset:
        key = "_".join(pet.words)
        name = *parts, *([key] if is_named and key else [])
        return Paired(pet, name, "_".join(pet.owner) if pet.is_free else key, inputs, problem)
    case = re.sub(r"(?i)[\W_]+(pt|pet|suv)$", "", CHANNEL.sub("", stem))
    return Paired(pet, (*parts[:-1], case), case, inputs, problem, dataset.split_of(pet.path, case))


def _index_keys(file: Named) -> list[object]:
    """Files that go together share one of these."""
    return [_numbers(file) or _key(file)[:1], *([("owner", file.owner)] if file.owner else [])]


def _in_one_place(files: Sequence[Named], root: Path, survey: Survey) -> Iterator[Paired]:
    pets, others = (defaultdict[object, list[Named]](list) for _ in range(2))
    has_plain = any(file.role == "pet" and PLAIN_NAME.fullmatch(file.path.name) for file in files)
    for file in files:
        if file.role == "pet":
            pets[() if has_plain else _key(file)].append(file)
        for key in _index_keys(file) if file.role != "pet" else ():
            others[key].append(file)
    of_owner = Counter(own[0].owner for own in pets.values())
    in_folder = Counter(own[0].path.parent for own in pets.values())
    for own in pets.values():
        path, twice = _best(own, own[0], "PET", survey)
        pet, strangers = next(file for file in own if file.path == path), []
        if len(pets) == 1:
            strangers = [file for file in files if file.role != "pet" and _is_anothers(file, pet)]
            near = [file for file in files if file.role != "pet" and file not in strangers]
        else:
            likely = dict.fromkeys(file for key in (*_index_keys(pet), ()) for file in others[key])
            near = [file for file in likely if _goes_with(file, pet, of_owner[pet.owner] == 1)]
        paired = _pair(pet, near, in_folder[pet.path.parent] > 1, root, survey)
        doubtful = [f.path for f in strangers if f.role == "mask" and pet.folders and not outlines_other_things(f, pet)]
        if doubtful and not paired.inputs.mask:
            problem = f"{doubtful[0]} lies with it, and is named as another scan's mask. {_SAY_WHICH}"
            paired = replace(paired, inputs=replace(paired.inputs, mask_problem=problem))
        yield replace(paired, problem=twice or paired.problem)
    for ct in (f for f in files if not pets and f.role == "ct" and PLAIN_NAME.fullmatch(f.path.name)):
        problem = f"{ct.path.parent} holds {ct.path.name} but no SUV.nii.gz, nor another file that is named as a PET."
        yield Paired(ct, ct.path.parent.relative_to(root).parts, "", Inputs([ct.path]), problem)
        return


def pair_volumes(root: Path, files: Sequence[Path], survey: Survey) -> tuple[list[Paired], list[Named]]:
    """The scans, and the masks that lie with no PET of this kind."""
    places = defaultdict(list)
    for file in name_all(root, files):
        if file.unused:
            survey.pass_over([file.path], file.unused)
        else:
            places[tuple(name.lower() for name in file.folders)].append(file)
    paired = [scan for own in places.values() for scan in _in_one_place(own, root, survey)]
    lone = [file for own in places.values() if all(f.role != "pet" for f in own) for file in own if file.role == "mask"]
    for file in (file for own in places.values() for file in own):
        unnamed = "Neither its name, its folder nor a sidecar says whether it is a PET, a CT or a mask."
        reason = f"No PET goes with this {'CT' if file.role == 'ct' else file.role}."
        survey.pass_over([file.path], reason if file.role else unnamed)
    return paired, lone
