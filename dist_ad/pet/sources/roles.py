"""Whether a volume is a PET, a CT or a mask: by its sidecar, its layout, its names, and last by its values."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from dist_ad.errors import UserError
from dist_ad.imaging.structures import is_lesion
from dist_ad.imaging.volume_files import read_volume, stem_of
from dist_ad.pet.sources.nnunet import CHANNEL, Dataset, dataset_of
from dist_ad.pet.sources.sidecars import is_uncorrected, read_sidecars

#: The words for each role. Where several files have one role, the earlier word wins.
_MASK_WORDS = ("seg", "mask", "label", "segmentation", "gt", "truth", "groundtruth", "annotation", "roi", "voi")
ROLES = {"mask": _MASK_WORDS, "ct": ("ctres", "ct"), "pet": ("suv", "pet", "pt")}
_WORDS = {word + s: (role, rank) for role, own in ROLES.items() for rank, word in enumerate(own) for s in ("", "s")}
_JOINED = re.compile(r"(?:ac|wb|ld|fdg|psma)?(suv|pet|ct|seg|mask|label)(?:ac|wb|bw|res|img|image)?(\d*)")
_SAY_NOTHING = {"image", "img", "images", "nifti", "nii"}
_NEUTRAL_FOLDER = re.compile(r"images?|imgs?|nifti|anat|derivatives|(images|labels)t[rs]")
_UNCORRECTED = re.compile(r"(?<![a-z])(pet|pt)?(nac|no.?ac|non.?ac|uncorrected)(pet)?(?![a-z])")
_LESION_WORD = re.compile(r"(gtv[a-z]?|mtv|tumou?rs?|lesions?)\d*")
_MASK_FOLDER = re.compile(r"gtvs?|mtvs?|rtstructs?|contours?")
_ON_A_GRID = re.compile(
    r"(?i)[\W_]*(resampled|registered|reg|aligned|warped)?[\W_]+(to|in|on|onto)[\W_]+(pet|ct|suv)([\W_]space)?$"
)
#: Words that say how a file was made, and neither whose it is nor what it outlines.
DESCRIPTIVE = re.compile(
    r"manual|auto(matic)?|final|corrected|edited|consensus|expert|binary|resampled|registered|cropped|segment|ground"
    r"|desc|space|wb|whole|ac|fdg|psma|18f|68ga|(reader|rater|v|suv|thr|threshold)\d*|\d+(mm|p|pct)"
)
_RANDOM_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Named:
    path: Path
    #: Its folders below the source and the words of its name, without those that give a role.
    folders: tuple[str, ...]
    words: tuple[str, ...]
    #: The start of its name, where that may say whose it is.
    owner: tuple[str, ...]
    #: "pet", "ct" or "mask". None where only its values could say.
    role: str | None = None
    rank: int = 0
    #: Whether the numbers in its name say nothing of whose it is, as a series' number does not.
    is_free: bool = False
    #: Why it is of no use.
    unused: str | None = None
    dataset: Dataset | None = None
    #: The id that its sidecar states.
    patient: str = ""


def role_by_values(path: Path) -> str | None:
    """Other images, such as MR, look as a PET does."""
    with suppress(UserError):
        voxels = read_volume(path, as_stored=True).voxels
        sample = voxels[::3, ::3, ::3]
        is_whole = bool((sample == sample.round()).all())
        if voxels.min() < (-10 if is_whole else -100):
            return "ct"
        return "mask" if is_whole and voxels.max() < 256 and (sample == 0).mean() > 0.5 else "pet"
    return None


def _role_of_folder(name: str) -> tuple[str, int] | None:
    words = [word for word in re.split(r"[\W_]+", re.sub(r"^labelst[rs]$", "labels", name)) if word not in _SAY_NOTHING]
    if _MASK_FOLDER.fullmatch(name):
        return "mask", 0
    found = [_WORDS[word] for word in words if word in _WORDS]
    if not found or not all(word in _WORDS or _LESION_WORD.fullmatch(word) for word in words):
        return None
    masks = [own for own in found if own[0] == "mask"]
    return (
        masks[0] if masks else found[0] if len({role for role, _ in found}) == 1 and len(found) == len(words) else None
    )


def _by_name(stem: str) -> tuple[list[tuple[str, int]], list[str], list[str]]:
    """The roles that its words give, in order; its other words; and those of them that come before any role's."""
    words = [
        word for word in re.split(r"[\W_]+", _ON_A_GRID.sub("", stem)) if word and word.lower() not in _SAY_NOTHING
    ]
    roles = [_WORDS[word.lower()] for word in words if word.lower() in _WORDS]
    rest = [word for word in words if word.lower() not in _WORDS]
    # As in "PETAC" and "CT2". Beside a plain word such a one is more likely a patient's id.
    for place, word in reversed(list(enumerate(rest))) if not roles else ():
        if joined := _JOINED.fullmatch(word.lower()):
            return [_WORDS[joined[1]]], [*rest[:place], *filter(None, [joined[2]]), *rest[place + 1 :]], rest[:place]
    return roles, rest, list(takewhile(lambda word: word.lower() not in _WORDS, words))


def _sidecar(path: Path) -> dict[str, Any]:
    """A damaged one is named when the scan is read."""
    with suppress(UserError):
        return read_sidecars([file], path) if (file := path.with_name(f"{stem_of(path)}.json")).is_file() else {}
    return {}


def _owner(words: Sequence[str]) -> tuple[str, ...]:
    """Up to the first number."""
    own = [word.lower() for word in words if not DESCRIPTIVE.fullmatch(word.lower()) and is_lesion(word) is None]
    return tuple(own[: next((n for n, word in enumerate(own, 1) if re.search(r"\d", word)), len(own))])


def _name(path: Path, root: Path, dataset: Dataset | None, channels: Mapping[str, tuple[str, int]]) -> Named:
    parts, stem = path.parent.relative_to(root).parts, stem_of(path)
    of_folders = [own for part in parts if (own := _role_of_folder(part.lower()))]
    # BIDS keeps masks under derivatives/<pipeline>/, in a copy of the subjects' folders.
    parts = tuple(p for n, p in enumerate(parts) if p.startswith("sub-") or parts[n - 1 : n] != ("derivatives",))
    folders = tuple(p for p in parts if not _role_of_folder(p.lower()) and not _NEUTRAL_FOLDER.fullmatch(p.lower()))
    channel = CHANNEL.search(stem) if dataset and path.parent.name.startswith("images") else None
    roles, words, leading = _by_name(stem[: channel.start()] if channel else stem)
    named = Named(path, folders, tuple(words), () if _RANDOM_NAME.match(stem) else _owner(leading), dataset=dataset)
    if channel:
        role, rank = channels.get(channel[1], (None, 0))
        return replace(named, role=role, rank=rank, unused=None if role else "Its channel is neither PET nor CT.")
    masks, sidecar = [own for own in (*roles, *of_folders) if own[0] == "mask"], _sidecar(path)
    modality = str(sidecar.get("Modality", "")).upper()
    stated = {"PT": "pet", "PET": "pet", "CT": "ct", "SEG": "mask"}.get(modality, modality[:8])
    last = next((word.lower() for word in reversed(words) if not word.isdecimal()), "")
    in_folder = not (roles or of_folders) and bool(_LESION_WORD.fullmatch("".join(folders[-1:]).lower()))
    if not masks and (in_folder or _LESION_WORD.fullmatch(last)) and role_by_values(path) == "mask":
        masks, named = [("mask", len(_MASK_WORDS))], replace(named, folders=folders[: len(folders) - in_folder])
    if masks or stated == "mask":
        # One that is drawn on the CT's grid comes after one on the PET's.
        on_ct = any(own[0] == "ct" for own in (*roles, *of_folders))
        return replace(named, role="mask", rank=min(masks, default=("", 0))[1] + 100 * on_ct)
    if stated and stated not in ROLES:
        return replace(named, unused=f"Its sidecar says that its modality is {stated}.")
    # The last word counts, as in "PET_CT_017_ct", unless its folder picks another.
    agreeing = [own for own in roles if of_folders and own[0] == of_folders[-1][0]]
    role, rank = next(reversed(agreeing or roles or of_folders), (None, 0))
    if stated or (roles and of_folders and not agreeing):
        evidence = stated or role_by_values(path)
        role, rank = evidence, rank if evidence == role else 1
    if role == "pet" and (_UNCORRECTED.search(stem.lower()) or is_uncorrected(sidecar)):
        return replace(named, unused="It is a PET without attenuation correction.")
    if role == "pet" and {"sul", "lbm", "bsa"} & {word.lower() for word in words}:
        return replace(named, unused="By its name, it is not in body-weight SUV.")
    if stated and not stem.startswith("sub-"):
        # After its first word or id, such a name holds a protocol, a time and a series' number.
        owner = named.owner if any(map(str.isdigit, "".join(leading[:2]))) and leading[2:] else named.owner[:1]
        named = replace(named, is_free=True, owner=owner[:2], patient=str(sidecar.get("PatientID", "")))
    return replace(named, role=role, rank=rank, is_free=named.is_free or bool(_RANDOM_NAME.match(stem)))


def _channels(dataset: Dataset, files: Sequence[Path]) -> dict[str, tuple[str, int]]:
    """nnU-Net's names of channels choose a normalisation, so autoPET calls both CT. One file's values then decide."""
    first = {found[1]: file for file in files[::-1] if (found := CHANNEL.search(stem_of(file)))}
    roles, names = {}, list(dataset.channels.values())
    for channel, file in first.items():
        name = dataset.channels.get(channel, "")
        if (said := _by_name(name)[0]) and names.count(name) == 1:
            roles[channel] = said[-1]
        elif not re.search(r"(?i)t[12]|mr|flair|adc|dwi", name) and (role := role_by_values(file)) in ("pet", "ct"):
            roles[channel] = str(role), 1
    return roles


def name_all(root: Path, files: Sequence[Path]) -> list[Named]:
    dataset = cache(dataset_of)

    @cache
    def channels(top: Path) -> dict[str, tuple[str, int]]:
        own = [file for file in files if file.parent.parent == top and file.parent.name.startswith("images")]
        return _channels(found, own) if own and (found := dataset(own[0].parent)) else {}

    return [_name(f, root, own := dataset(f.parent), channels(f.parent.parent) if own else {}) for f in files]
