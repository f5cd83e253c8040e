"""What the names in a folder of B-scans say: which files are masks, and each scan's split, class and patient."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dist_ad.data.manifest import NORMAL_WORDS, UNKNOWN_WORDS
from dist_ad.data.splits import SPLIT_WORDS, Label

DISEASE_WORDS = ("abnormal", "ungood", "anomalous", "disease", "diseased", "amd", "cnv", "csr", "dme", "dr", "drusen")
MASK_WORDS = (
    "mask",
    "masks",
    "label",
    "labels",
    "seg",
    "segmentation",
    "segmentations",
    "gt",
    "ground_truth",
    "reference",
)
IMAGE_WORDS = ("image", "images", "img", "imgs", "scan", "scans", "oct", "bscans", "tiffs", "8bittiffs")
_CLASSES = "|".join((*NORMAL_WORDS, *DISEASE_WORDS))
KERMANY_NAME = re.compile(rf"({_CLASSES})\d?-(\d+)-\d+")
SRINIVASAN_FOLDER = re.compile(rf"({_CLASSES})[ _-]?\d+")
_MARK = re.compile(rf"^({'|'.join(MASK_WORDS)})[_. -]|[_. -]({'|'.join(MASK_WORDS)})$")
_IMAGE_MARK = re.compile(rf"^({'|'.join(IMAGE_WORDS)})[_. -]|[_. -]({'|'.join(IMAGE_WORDS)})$")
#: Up to the first number, where more follows it.
_LEADING_ID = re.compile(r"(\D*\d+)[_. -]+\w")


@dataclass(frozen=True)
class Place:
    split: str | None
    label: Label
    patient: str
    #: For a volume that is saved as one picture a B-scan: its folders.
    volume: tuple[str, ...] | None


def _lowered(relative: Path) -> tuple[list[str], str]:
    return [part.lower() for part in relative.parent.parts], relative.stem.lower()


def is_mask(relative: Path) -> bool:
    folders, stem = _lowered(relative)
    return stem in MASK_WORDS or bool(_MARK.search(stem)) or any(folder in MASK_WORDS for folder in folders)


def pairing_key(relative: Path) -> tuple[str, ...]:
    """The same for a scan and its mask."""
    folders, stem = _lowered(relative)
    stem = (_MARK if _MARK.search(stem) else _IMAGE_MARK).sub("", stem)
    return tuple(part for part in (*folders, stem) if part not in MASK_WORDS and part not in IMAGE_WORDS)


def _label(word: str) -> Label:
    return "normal" if word in NORMAL_WORDS else "lesions"


def places(root: Path, relatives: Sequence[Path]) -> list[Place]:
    folders_of = [(root.name.lower(), *_lowered(relative)[0]) for relative in relatives]
    children = defaultdict(set)
    for folders in set(folders_of):
        for depth, folder in enumerate(folders):
            children[folders[:depth]].add(folder)
    # A folder beside a normal one is a class too, whatever it is called, and so is its like in another split.
    classes = {name for names in children.values() if not names.isdisjoint(NORMAL_WORDS) for name in names}
    classes = {*classes, *NORMAL_WORDS, *DISEASE_WORDS} - {*SPLIT_WORDS, *IMAGE_WORDS}

    def own_folders(folders: tuple[str, ...]) -> tuple[str, ...]:
        """Those below the split and the class. Any that all scans share say nothing."""
        marks = [n for n, name in enumerate(folders) if name in classes or name in SPLIT_WORDS]
        first = max(marks, default=0) + 1
        while not marks and first < len(folders) and len(children[folders[:first]]) == 1:
            first += 1
        return tuple(name for name in folders[first:] if name not in IMAGE_WORDS)

    found = []
    for relative, folders in zip(relatives, folders_of, strict=True):
        stem, own = relative.stem.lower(), own_folders(folders)
        split = next((SPLIT_WORDS[name] for name in (*folders[1:], folders[0]) if name in SPLIT_WORDS), None)
        kermany = KERMANY_NAME.fullmatch(stem)
        srinivasan = next(filter(None, map(SRINIVASAN_FOLDER.fullmatch, reversed(folders))), None)
        named = kermany or srinivasan
        word = next((name for name in reversed(folders) if name in classes), named[1] if named else "unknown")
        if kermany:
            patient = kermany[2]
        elif srinivasan or own:
            patient = srinivasan[0] if srinivasan else own[0]
        else:
            patient = leading[1] if (leading := _LEADING_ID.match(stem)) else relative.as_posix()
        volume = None
        if srinivasan and stem.isdigit():
            volume = tuple(part for part in relative.parent.parts if part.lower() not in IMAGE_WORDS) or (root.name,)
        found.append(Place(split, "unknown" if word in UNKNOWN_WORDS else _label(word), patient, volume))
    return found
