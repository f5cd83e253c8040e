"""Finds the B-scans in a folder or a manifest."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from dist_ad.data.manifest import Row, read_manifest
from dist_ad.data.splits import Label
from dist_ad.distributed.threads import MOST_WORKERS
from dist_ad.errors import UserError
from dist_ad.files import digest, safe_name, stamp, walk
from dist_ad.imaging.oct_files import Header, Spacing, Stack, files_of, read_header, read_masks, read_scans
from dist_ad.oct import layout
from dist_ad.oct.scan import BScan, Entry

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, slots=True)
class _File:
    """A file of one or many B-scans, with all that is known about it."""

    path: Path
    name: str
    header: Header
    patient: str
    split: str | None
    label: Label
    volume: str | None
    position: int
    mask: Path | None = None
    spacing_mm: Spacing | None = None
    #: Why it cannot be read, where that is already plain.
    problem: str | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


def _read_whole(file: _File) -> tuple[Stack, list[np.ndarray] | None]:
    if file.problem:
        raise UserError(file.problem)
    stack, masks = read_scans(file.path), read_masks(file.mask) if file.mask else None
    if len(stack.frames) != file.header.frames:
        raise UserError(f"{file.path} holds {len(stack.frames)} B-scan(s), and its header says {file.header.frames}.")
    if masks is not None and [mask.shape for mask in masks] != [frame.shape for frame in stack.frames]:
        sizes = [f"{len(frames)} x {frames[0].shape[1]} x {frames[0].shape[0]}" for frames in (masks, stack.frames)]
        raise UserError(f"The mask {file.mask} is {sizes[0]} pixels, and its scan is {sizes[1]}.")
    return stack, masks


@lru_cache(maxsize=MOST_WORKERS)
def _read_volume(file: _File) -> tuple[Stack, list[np.ndarray] | None, bool]:
    stack, masks = _read_whole(file)
    return stack, masks, any(mask.any() for mask in masks or ())


def _read(file: _File, frame: int) -> BScan:
    with file.lock:
        stack, masks, diseased = _read_volume(file) if file.header.frames > 1 else (*_read_whole(file), False)
    label, mask = file.label, masks[frame] if masks else None
    if mask is not None and mask.any():
        label = "lesions"
    elif mask is not None and label == "unknown" and not diseased:
        # In a diseased eye, a B-scan without fluid is not known to be normal.
        label = "normal"
    return BScan(stack.frames[frame], label, mask, file.spacing_mm or stack.spacing_mm)


def _header(path: Path) -> tuple[Header | None, str | None]:
    try:
        return read_header(path), None
    except UserError as error:
        return Header(), str(error)


def _in_folder(root: Path) -> Iterator[_File]:
    scans, masks = {}, defaultdict(list)
    for _, files in walk(root) if root.is_dir() else [(root.parent, [root])]:
        headers = {path: found for path in files if (found := _header(path))[0]}
        # A Heidelberg export's pictures are read through its XML file.
        parts = {part for path in headers if path.suffix.lower() == ".xml" for part in files_of(path)[1:]}
        for path in headers.keys() - parts:
            relative = path.relative_to(root) if root.is_dir() else Path(path.name)
            if layout.is_mask(relative):
                masks[layout.pairing_key(relative)].append(path)
            else:
                scans[relative] = path, *headers[path]
    relatives = sorted(scans)
    keys = [layout.pairing_key(relative) for relative in relatives]
    if lone := sorted(path for key in masks.keys() - set(keys) for path in masks[key]):
        log.warning(
            f"{len(lone)} file(s) are named like masks and match no scan, such as {lone[0]}. They are left out."
        )
    series = Counter(header.series for _, header, _ in scans.values() if header)
    first_of_series: dict[str, Path] = {}
    for relative, key, place in zip(relatives, keys, layout.places(root, relatives), strict=True):
        (path, header, problem), own = scans[relative], sorted(masks.get(key, ()))
        assert header
        if own[1:]:
            problem = f"Both {own[0]} and {own[1]} could be its mask. Keep one, or name one in a manifest."
        volume, position = place.volume and safe_name(place.volume), int(relative.stem) if place.volume else 0
        if header.series and series[header.series] > 1 and header.frames == 1:
            first = first_of_series.setdefault(header.series, relative)
            volume, position = safe_name([*first.parent.parts, digest(header.series)[:8]]), header.position
        name = safe_name([*relative.parent.parts, relative.stem if path.suffix[1:2].isalpha() else relative.name])
        patient = header.patient or place.patient
        yield _File(
            path,
            name,
            header,
            patient,
            place.split,
            place.label,
            volume or None,
            position,
            next(iter(own), None),
            None,
            problem,
        )


def _listed_spacing(row: Row) -> Spacing | None:
    axial, lateral, between = (row.number(f"{axis}_mm") for axis in ("axial", "lateral", "between"))
    if (axial is None) != (lateral is None):
        raise row.error("give both axial_mm and lateral_mm, or neither.")
    if axial is None or lateral is None:
        return None
    if max(axial, lateral) > 0.5:
        raise row.error(f"a pixel of {max(axial, lateral):g} mm is too large. Is it in micrometres?")
    return axial, lateral, between


def _in_manifest(manifest: Path) -> Iterator[_File]:
    rows = read_manifest(manifest, report=True)
    lines: dict[Path, int] = {}
    paths = [row.path("image") or manifest for row in rows]
    relatives = [
        Path(*(part for part in Path(row.cells["image"].replace("\\", "/")).parts if part not in "/..")) for row in rows
    ]
    for row, path, relative, place in zip(
        rows, paths, relatives, layout.places(Path("manifest"), relatives), strict=True
    ):
        if lines.setdefault(path, row.line) != row.line:
            raise row.error(f"{path} is listed in row {lines[path]} too. Keep one.")
        header, problem = _header(path) if path.is_file() else (None, None)
        if missing := next((listed for listed in row.paths() if not listed.is_file()), None):
            problem = str(row.error(f"there is no file {missing}."))
        elif not header:
            problem = str(row.error(f"{path} holds no B-scans."))
        header = header or Header()
        name = safe_name([row.cells["case"]] if "case" in row.cells else [*relative.parent.parts, relative.stem])
        patient = row.patient or header.patient or place.patient
        volume = safe_name([_volume_prefix(row), row.cells["volume"]]) if "volume" in row.cells else None
        yield _File(
            path,
            name,
            header,
            patient,
            row.split,
            row.label,
            volume,
            row.line,
            row.path("mask"),
            _listed_spacing(row),
            problem,
        )


def _volume_prefix(row: Row) -> str:
    """Two patients may both have a volume called "left"."""
    return digest(row.patient)[:6] if row.patient else ""


def _entries(file: _File) -> Iterator[Entry]:
    frames, patient = file.header.frames, digest(file.patient.strip())
    image_stamp = digest([stamp(filter(Path.is_file, files_of(file.path))), file.spacing_mm, file.volume])
    mask_stamp = stamp(filter(Path.is_file, files_of(file.mask))) if file.mask else None
    annotations = digest([mask_stamp, patient, file.split, file.label, file.position])
    for frame in range(frames):
        name, volume, position = file.name, file.volume, file.position
        if frames > 1:
            name, volume, position = f"{name}-{frame:03d}", name, frame
        read = partial(_read, file, frame)
        yield Entry(
            name,
            str(file.path),
            frame,
            image_stamp,
            annotations,
            patient,
            file.split,
            file.label,
            volume,
            position,
            read,
        )


def _with_distinct_names(files: Sequence[_File]) -> list[_File]:
    uses = Counter(entry.lower() for file in files for entry in _names(file))
    clashing = [any(uses[entry.lower()] > 1 for entry in _names(file)) for file in files]
    return [
        replace(f, name=f"{f.name}-{digest(str(f.path))[:8]}") if c else f for f, c in zip(files, clashing, strict=True)
    ]


def _names(file: _File) -> list[str]:
    return [file.name, *(f"{file.name}-{frame:03d}" for frame in range(file.header.frames) if file.header.frames > 1)]


def discover(source: Path, is_manifest: bool) -> list[Entry]:
    files = _with_distinct_names(list((_in_manifest if is_manifest else _in_folder)(source)))
    if not files:
        raise UserError(f"{source} holds no B-scans: no JPEG, PNG, TIFF, MetaImage, OCT DICOM or Heidelberg file.")
    return [entry for file in sorted(files, key=lambda file: file.name) for entry in _entries(file)]
