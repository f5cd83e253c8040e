"""What the names in a folder of B-scans say: which files are masks, and which pictures make up a volume."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dist_ad.data.splits import SPLIT_WORDS
from dist_ad.oct.sources.files import stem_of
from dist_ad.sources.labels import words_of
from dist_ad.sources.places import numbered_class, shared_depth

_MASK_STEMS = ("mask", "label", "seg", "segmentation", "gt", "truth", "groundtruth", "reference", "annotation")
#: A file with one of these words is a mask if it is otherwise named as a scan is.
LESION_WORDS = {"anomaly", "lesion", "lesions", "fluid"}
MASK_WORDS = {word + ending for word in _MASK_STEMS for ending in ("", "s", "str", "sts")}
IMAGE_WORDS = {"image", "images", "img", "imgs", "scan", "scans", "oct", "bscan", "bscans", "tiffs", "8bittiffs"}
IMAGE_WORDS |= {"imagestr", "imagests"}
#: A mask with one of these in its name outlines anatomy.
ANATOMY_WORDS = {"layer", "layers", "boundary", "boundaries", "ilm", "rnfl", "choroid", "vessel", "vessels"}
_NO_PART_OF_A_NAME = MASK_WORDS | IMAGE_WORDS | LESION_WORDS | {"ground", "original", "originals", "raw", "0000"}


def pair_masks(files: Sequence[Path]) -> tuple[dict[Path, list[Path]], dict[Path, str]]:
    """Each scan with the masks that could be its own, and why each other mask is of no use."""
    shared = shared_depth({file.parent.parts for file in files})

    def words(file: Path) -> list[str]:
        return words_of("/".join([*file.parent.parts[shared:], stem_of(file)]))

    def is_named_as_mask(file: Path) -> bool:
        # "images_and_masks" holds both, and "mask_images" masks.
        folders = [words_of(folder) for folder in file.parent.parts[shared:]]
        folders = [own[:1] if len(own) == 2 and own[1] in IMAGE_WORDS else own for own in folders]
        return any(
            MASK_WORDS & set(own) for own in (words_of(file.name), *(f for f in folders if not IMAGE_WORDS & set(f)))
        )

    def keys(file: Path) -> Iterator[tuple[str, ...]]:
        yield (key := tuple(word for word in words(file) if word not in _NO_PART_OF_A_NAME))
        # Masks may lie in a tree of their own, beside the splits.
        yield ("", *(word for word in key if word not in SPLIT_WORDS))

    plain = {next(keys(file)) for file in files if LESION_WORDS.isdisjoint(words(file)) and not is_named_as_mask(file)}

    def is_mask(file: Path) -> bool:
        return is_named_as_mask(file) or (not LESION_WORDS.isdisjoint(words(file)) and next(keys(file)) in plain)

    anatomy = {file for file in files if set(words(file)) & (ANATOMY_WORDS if is_mask(file) else {"layers"})}
    scans: dict[Path, list[Path]] = {file: [] for file in files if not is_mask(file) and file not in anatomy}
    by_key, lone = defaultdict(list), dict.fromkeys(anatomy, "Its name says that it outlines anatomy, not lesions.")
    for scan in scans:
        for key in keys(scan):
            by_key[key].append(scan)
    for mask in (file for file in files if file not in scans and file not in anatomy):
        exact, loose = (by_key[key] for key in keys(mask))
        if len(owners := exact or loose) == 1:
            scans[owners[0]].append(mask)
        else:
            lone[mask] = "It is named like a mask, and matches no one scan."
    return scans, lone


def volume_of(top: str, file: Path) -> tuple[str, ...] | None:
    """For one that is saved as a numbered picture for each B-scan, in a folder such as AMD7: its folders."""
    if not file.stem.isdecimal() or not any(numbered_class(name.lower()) for name in (top, *file.parent.parts)):
        return None
    return tuple(part for part in file.parent.parts if part.lower() not in IMAGE_WORDS) or (top,)
