"""Tells a folder's NIfTI files apart by their names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dist_ad.imaging.structures import is_lesion
from dist_ad.pet.sources.inputs import Inputs

#: The words for each role. Where several files have one role, the earlier word wins.
ROLES = {"mask": ("seg", "mask", "label", "labels", "segmentation"), "ct": ("ctres", "ct"), "pet": ("suv", "pet", "pt")}
_SAY_NOTHING = {"image", "img", *(word for words in ROLES.values() for word in words)}
#: In autoPET's layout, these names alone count.
PLAIN_NAME = re.compile(r"(suv|ctres|ct|seg)\.nii(\.gz)?", re.IGNORECASE)


def _words(file: Path) -> list[str]:
    return re.split(r"[\W_]+", re.sub(r"\.nii(\.gz)?$", "", file.name, flags=re.IGNORECASE))


def _role(file: Path) -> tuple[str, tuple[int, bool]] | None:
    """With its rank in that role. A mask on the CT's grid comes after one on the PET's."""
    words = [word.lower() for word in _words(file)]
    if not set(words).isdisjoint(ROLES["mask"]) and is_lesion(file.name) is False:
        return None
    # A mask's word counts wherever it is, and otherwise the last, as in "PET_CT_017_ct".
    for word in [*(word for word in words if word in ROLES["mask"]), *reversed(words)]:
        for role, own in ROLES.items():
            if word in own:
                return role, (own.index(word), role == "mask" and "ct" in words)
    return None


def is_mask(file: Path) -> bool:
    return (_role(file) or ("",))[0] == "mask"


def nifti_scans(files: Sequence[Path]) -> Iterator[tuple[str, Inputs, str | None]]:
    """For each scan among one folder's NIfTI files: the rest of its files' names, the files, and any problem."""
    plain = [file for file in files if PLAIN_NAME.fullmatch(file.name)]
    groups: dict[str, dict[str, list[tuple[tuple[int, bool], Path]]]] = defaultdict(lambda: defaultdict(list))
    for file in plain if any(file.name.lower().startswith("suv") for file in plain) else files:
        if role := _role(file):
            rest = "_".join(word for word in _words(file) if word.lower() not in _SAY_NOTHING)
            groups[rest][role[0]].append((role[1], file))
    with_pet = [key for key, roles in groups.items() if roles["pet"]]
    for key, roles in groups.items():
        # A folder's one PET takes its CT and mask whatever else their names say, unless that is another number.
        if len(with_pet) == 1 and key in with_pet:
            numbers = set(re.findall(r"\d+", key))
            akin = [own for other, own in groups.items() if set(re.findall(r"\d+", other)) <= numbers]
            roles = {role: roles[role] or [item for other in akin for item in other[role]] for role in ROLES}
        best = {role: [file for rank, file in roles[role] if rank == min(roles[role])[0]] for role in ROLES}
        if best["pet"]:
            twice = next((" and ".join(map(str, own)) for own in best.values() if own[1:]), None)
            problem = f"{twice} could be the same image. Keep one, or name one in a manifest." if twice else None
            inputs = Inputs(best["pet"][:1], best["ct"][:1], next(iter(best["mask"]), None))
            yield key if with_pet[1:] else "", inputs, problem
        elif not with_pet and set(best["ct"]) & set(plain):
            yield "", Inputs(best["ct"][:1]), f"{files[0].parent} holds {best['ct'][0].name} but no SUV.nii.gz."
