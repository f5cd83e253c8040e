"""What the names in a folder of B-scans say: which files are masks, and each scan's split, class and patient."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from dist_ad.data.case import Label
from dist_ad.data.manifest import NORMAL_WORDS, UNKNOWN_WORDS
from dist_ad.data.splits import SPLIT_WORDS

DISEASE_WORDS = {"abnormal", "ungood", "anomalous", "disease", "diseased", "amd", "cnv", "csr", "dme", "dr", "drusen"}
_MASK_STEMS = ("mask", "label", "seg", "segmentation", "gt", "truth", "groundtruth", "reference", "annotation")
MASK_WORDS = {word + ending for word in _MASK_STEMS for ending in ("", "s")}
IMAGE_WORDS = {"image", "images", "img", "imgs", "scan", "scans", "oct", "bscan", "bscans", "tiffs", "8bittiffs"}
EYE_WORDS = {"od", "os", "oi", "l", "r", "left", "right"}
KERMANY_NAME = re.compile(r"(normal|cnv|dme|drusen)\d?-(\d+)-\d+")
SRINIVASAN_FOLDER = re.compile(r"(normal|amd|dme)[ _-]?\d{1,3}")
RETOUCH_FOLDER = re.compile(r"(train|test)\d{3}")
#: Up to the first number, where more follows it.
_LEADING_ID = re.compile(r"(\D*\d+)[_. -]+\w")
_NO_PART_OF_A_NAME = MASK_WORDS | IMAGE_WORDS | {"ground", "anomaly", "lesion", "fluid"}


@dataclass(frozen=True)
class Place:
    split: str | None
    #: The folder or the part of the name that gives the label.
    class_name: str | None
    label: Label
    #: None where nothing says which scans are one patient's.
    patient: str | None
    #: For a volume that is saved as one picture a B-scan: its folders.
    volume: tuple[str, ...] | None


def _words(text: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", text.lower())


def _shared_depth(paths: set[tuple[str, ...]]) -> int:
    """The folders that all scans lie in tell none from another."""
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def pair_masks(files: Sequence[Path]) -> tuple[dict[Path, list[Path]], list[Path]]:
    """Each scan with the masks that could be its own, and the masks that match no scan."""
    shared = _shared_depth({file.parent.parts for file in files})

    def words(file: Path) -> list[str]:
        return _words("/".join([*file.parent.parts[shared:], file.stem]))

    def is_mask(file: Path) -> bool:
        folders = [set(_words(folder)) for folder in file.parent.parts[shared:]]
        return any(own & MASK_WORDS for own in (set(_words(file.stem)), *(f for f in folders if not f & IMAGE_WORDS)))

    def keys(file: Path) -> Iterator[tuple[str, ...]]:
        yield (key := tuple(word for word in words(file) if word not in _NO_PART_OF_A_NAME))
        # Masks may lie in a tree of their own, beside the splits.
        yield ("", *(word for word in key if word not in SPLIT_WORDS))

    scans: dict[Path, list[Path]] = {file: [] for file in files if not is_mask(file)}
    by_key, lone = defaultdict(list), []
    for scan in scans:
        for key in keys(scan):
            by_key[key].append(scan)
    for mask in (file for file in files if file not in scans):
        exact, loose = (by_key[key] for key in keys(mask))
        if len(owners := exact or loose) == 1:
            scans[owners[0]].append(mask)
        else:
            lone.append(mask)
    return scans, lone


def _label(name: str | None) -> Label:
    if not name or name in UNKNOWN_WORDS:
        return "unknown"
    return "normal" if (_words(name) or [""])[0] in NORMAL_WORDS else "lesions"


def places(top: str, files: Sequence[Path]) -> list[Place]:
    """`files` lie below a folder called `top`."""
    folders_of = [tuple(part.lower() for part in (top, *file.parent.parts)) for file in files]
    children = defaultdict(set)
    for folders in set(folders_of):
        for depth, folder in enumerate(folders):
            children[folders[:depth]].add(folder)
    # A folder beside a normal one is a class too, whatever it is called, and so is its like in another split.
    classes = {name for names in children.values() if not names.isdisjoint(NORMAL_WORDS) for name in names}
    classes = {*classes, *NORMAL_WORDS, *DISEASE_WORDS} - {*SPLIT_WORDS, *IMAGE_WORDS}
    shared, no_patient = _shared_depth(set(folders_of)), classes | IMAGE_WORDS | EYE_WORDS

    def patient_of(folders: tuple[str, ...], stem: str) -> str | None:
        def named_after(marks: Container[str]) -> list[str]:
            first = max((n + 1 for n, name in enumerate(folders) if name in marks), default=shared)
            return [name for name in folders[first:] if name not in no_patient]

        known = [name for name in folders[1:] if RETOUCH_FOLDER.fullmatch(name) or SRINIVASAN_FOLDER.fullmatch(name)]
        in_name = [leading[1]] if (leading := _LEADING_ID.match(stem)) else []
        candidates = [*known, *named_after(classes | SPLIT_WORDS.keys()), *in_name, *named_after(SPLIT_WORDS)]
        return next(iter(candidates), None)

    found = []
    for file, folders in zip(files, folders_of, strict=True):
        stem, kermany = file.stem.lower(), KERMANY_NAME.fullmatch(file.stem.lower())
        split = next((SPLIT_WORDS[name] for name in (*folders[1:], folders[0]) if name in SPLIT_WORDS), None)
        numbered = [match[1] for match in map(SRINIVASAN_FOLDER.fullmatch, folders) if match]
        names = [*(name for name in reversed(folders) if name in classes), *([kermany[1]] if kermany else numbered)]
        name, volume = next(iter(names), None), None
        if numbered and stem.isdecimal():
            volume = tuple(part for part in file.parent.parts if part.lower() not in IMAGE_WORDS) or (top,)
        found.append(Place(split, name, _label(name), kermany[2] if kermany else patient_of(folders, stem), volume))
    return found
