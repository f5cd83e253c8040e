"""A file of one or many B-scans with all that is known about it, and how its B-scans are read."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.data.case import Label
from dist_ad.data.stamps import Stamp
from dist_ad.distributed.threads import MOST_WORKERS
from dist_ad.errors import UserError
from dist_ad.files import digest
from dist_ad.oct.scan import BScan, OctCase, Spacing
from dist_ad.oct.sources.arrays import ARRAYS
from dist_ad.oct.sources.files import META_IMAGES, Stack, declares_burnt_in_text, files_of, read_masks, read_scans
from dist_ad.oct.sources.masks import WAYS_OUT
from dist_ad.oct.sources.pictures import PICTURES

#: An image with no more grey levels than this is a mask.
MOST_MASK_LEVELS = 8


def _stamp(paths: Sequence[Path]) -> Stamp:
    return Stamp(file for path in paths for file in files_of(path) if file.is_file())


class Patient:
    def __init__(self, key: str, masks: Sequence[Path]) -> None:
        self.key, self.masks, self.stamp = key, masks, _stamp(masks)

    @cached_property
    def has_lesions(self) -> bool:
        try:
            return any(frame.any() for mask in self.masks for frame in read_masks(mask))
        except UserError:
            # That mask's own case names the fault. The others are not known to be normal.
            return True


@dataclass(frozen=True, eq=False, slots=True)
class Recording:
    path: Path
    name: str
    frames: int
    patient: str
    split: str | None
    label: Label
    volume: str | None
    position: int
    mask: Path | None = None
    spacing_mm: Spacing | None = None
    #: Why it cannot be read, where that is already plain.
    problem: str | None = None
    #: The number of B-scans in each series, of a file that has several.
    parts: tuple[int, ...] = ()
    lock: threading.Lock = field(default_factory=threading.Lock)

    def _places(self) -> Iterator[tuple[str, str | None, int]]:
        """Each B-scan's name, volume and position."""
        for number, frames in enumerate(self.parts or [self.frames], 1):
            name = f"{self.name}-s{number}" if self.parts else self.name
            if frames > 1:
                yield from ((f"{name}-{frame:03d}", name, frame) for frame in range(frames))
            else:
                yield (name, None, 0) if self.parts else (name, self.volume, self.position)

    def case_names(self) -> list[str]:
        return [name for name, _, _ in self._places()]

    def cases(self, patient: Patient) -> Iterator[OctCase]:
        # Earlier releases stored such a file. With another stamp it is read again, and refused.
        refusal = ["burnt-in text"] if not self.problem and declares_burnt_in_text(self.path) else []
        image = digest([(files := _stamp([self.path])).quick, self.spacing_mm, self.volume, *refusal])
        mask = self.mask and (str(self.mask), patient.stamp.quick)
        annotations = digest([mask, patient.key, self.split, self.label, self.position])
        for frame, (name, volume, position) in enumerate(self._places()):
            about: dict[str, Any] = {"name": name, "source": str(self.path), "frame": frame, "patient": patient.key}
            about |= {"split": self.split, "label": self.label, "volume": volume, "position": position}
            about |= {"files": files, "masks": self.mask and patient.stamp}
            load = partial(_read, self, frame, patient)
            yield OctCase(**about, stamp=image, annotation_stamp=annotations, load=load, problem=self.problem)


def _masks(file: Recording, stack: Stack) -> Sequence[np.ndarray | None]:
    masks = stack.masks
    if file.mask:
        masks = own = read_masks(file.mask, stack)
        if [mask.shape for mask in own] != [frame.shape for frame in stack.frames]:
            sizes = [f"{len(frames)} x {frames[0].shape[1]} x {frames[0].shape[0]}" for frames in (own, stack.frames)]
            raise UserError(f"The mask {file.mask} is {sizes[0]} pixels, and its scan is {sizes[1]}.")
    if file.label == "normal" and _mark_anything(masks):
        raise UserError(
            f"{file.path} is of a normal class, and {file.mask or 'its own mask'} marks lesions on it. "
            f"Correct its class if the mask is right. {WAYS_OUT if file.mask else ''}".strip()
        )
    return masks


def _mark_anything(masks: Sequence[np.ndarray | None]) -> bool:
    return any(mask is not None and mask.any() for mask in masks)


def _read_whole(file: Recording) -> tuple[Stack, Sequence[np.ndarray | None], str | None]:
    """With its masks, or else the reason that they cannot be used."""
    stack = read_scans(file.path)
    if len(stack.frames) != file.frames:
        raise UserError(f"{file.path} holds {len(stack.frames)} B-scan(s), and its header says {file.frames}.")
    levels = np.count_nonzero(np.bincount(stack.frames[file.frames // 2][::2].ravel()))
    if 1 < levels <= MOST_MASK_LEVELS and file.path.name.lower().endswith((*PICTURES, *META_IMAGES, *ARRAYS)):
        raise UserError(f"{file.path} has {levels} grey levels, as a mask does. End its name with _mask, or remove it.")
    try:
        return stack, _masks(file, stack), None
    except UserError as error:
        return stack, (), str(error)


_read_volume = lru_cache(maxsize=MOST_WORKERS)(_read_whole)


def _read(file: Recording, frame: int, patient: Patient, needs_mask: bool) -> BScan:
    with file.lock:
        stack, masks, fault = (_read_volume if file.frames > 1 else _read_whole)(file)
    if fault and needs_mask:
        raise UserError(fault)
    label, mask = file.label, masks[frame] if masks else None
    if mask is not None and mask.any():
        label = "lesions"
    elif mask is not None and label == "unknown" and not (patient.has_lesions or _mark_anything(stack.masks)):
        # In a diseased eye, a B-scan without fluid is not known to be normal.
        label = "normal"
    return BScan(stack.frames[frame], label, mask, file.spacing_mm or stack.spacing_of(frame))
