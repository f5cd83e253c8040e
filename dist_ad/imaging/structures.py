"""Tells from their names which drawn structures are lesions."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dist_ad.errors import UserError

_LESION_WORDS = (
    r"gtv|mtv|tumou?r|lesion|mass(?!eter)|neoplasm|metasta|\bmets?\b|carcinoma|lymphoma|sarcoma|melanoma|cancer|nodule"
)
_LESION = re.compile(_LESION_WORDS)
#: Regions that are named after a lesion, and are not one: margins, surroundings, and what is left without it.
_ABOUT_A_LESION = re.compile(
    r"edema|ptv|ctv|\bitv|margin|background|\bbk?g\b|peri ?tum|\b(ring|shell|rim|bed|exp(anded|ansion)?)\b|\+ ?\d"
    rf"|gtv.*\d ?[mc]m\b|(muscle|fat|lean|body|bone) mass|({_LESION_WORDS})s?[ -]?free"
    rf"|\b(no[nt]?|minus|less|min|sub|without|wo|w/o|excl\w*|except|outside)[ -]*({_LESION_WORDS})"
)
_ANATOMY = re.compile(
    r"external|organ|avoidance|support|couch|body|anatomical|reference|skin|bone|brain|heart|lung|liver|spleen|kidney"
    r"|bladder|bowel|rectum|aorta|blood|cord|muscle|prostate|breast|parotid|thyroid|pancreas|stomach|colon|gland"
    r"|esophagus|trachea|larynx|mandible|mediastin|femur|femoral|vertebra|spine|spinal|marrow|ventricle|myocard|uterus"
    r"|adrenal|duoden|arter|vein|vena|\bribs?\b|\bfat\b|\boar\b|\bhip\b|totalseg|sacrum|sternum|skull|pelvis|\bbbox"
)


class UnclearMask(UserError):
    """A mask that is whole, but may not be this scan's lesions."""


class NoLesions(UnclearMask):
    """One that plainly outlines other things."""


def is_lesion(name: str, kind: str = "") -> bool | None:
    """None where neither its name nor its stated kind says."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z]|[GCP]TV)|_", " ", name).lower()
    if _ABOUT_A_LESION.search(name):
        return False
    if not (lesion := _LESION.search(name)):
        if _LESION.search(kind.lower()):
            return True
        return False if _ANATOMY.search(name) else is_lesion(kind) if kind else None
    # After an organ, a hyphen may be a minus, and planning systems turn it into an underscore.
    before = name[: lesion.start()]
    if _ANATOMY.search(before) and (lesion[0] == "gtv" or before.rstrip().endswith("-")):
        return False if "lungs" in before or before.endswith(" - ") else is_lesion(kind) if kind else None
    return True


def choose(
    path: Path, structures: Mapping[int, tuple[str, str]], wanted: Sequence[str], is_plan: bool = False
) -> list[int]:
    """The lesions' numbers, from each number's name and kind. A plan's many helper structures need not be known."""
    names = {number: name.strip().casefold() for number, (name, _) in structures.items()}
    listed = ", ".join(name for name, _ in structures.values())
    if wanted:
        if missing := [name for name in wanted if name.casefold() not in names.values()]:
            raise UserError(f"{path} has no structure named '{missing[0]}'. It has: {listed}.")
        return [number for number, name in names.items() if name in map(str.casefold, wanted)]
    said = {number: is_lesion(*words) for number, words in structures.items()}
    if list(said.values()) == [None] and not _ANATOMY.search(listed.lower()):
        return list(said)
    if any(said.values()) and (is_plan or None not in said.values()):
        return [number for number, answer in said.items() if answer]
    advice = "Name them in a manifest's 'structures', or put 'none' in its 'mask'."
    if None in said.values():
        raise UnclearMask(f"Which structures in {path} are lesions: {listed}? {advice}")
    raise NoLesions(f"{path} outlines no lesion, only: {listed}.")
