"""Finds the B-scans in a folder or a manifest."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dist_ad.data.manifest import Row, is_manifest, plain_id, read_manifest
from dist_ad.errors import UserError, log
from dist_ad.files import digest, safe_name, walk_inputs
from dist_ad.oct.modality import COLUMNS
from dist_ad.oct.scan import OctCase
from dist_ad.oct.sources.files import Header, Spacing, files_of, read_header
from dist_ad.oct.sources.layout import Place, pair_masks, places
from dist_ad.oct.sources.recording import Patient, Recording


def _header(path: Path) -> tuple[Header, str | None] | None:
    """With the reason that it cannot be read, if there is one. None for a file that holds no B-scans."""
    try:
        return (header, None) if (header := read_header(path)) else None
    except UserError as error:
        return Header(), str(error)


def _report_classes(found: Sequence[Place]) -> None:
    if counts := Counter((place.class_name, place.label) for place in found if place.class_name):
        log.info(f"Classes: {', '.join(f'{name} ({label}, {n})' for (name, label), n in counts.most_common(12))}")


def _in_folder(source: Path) -> Iterator[Recording]:
    root = source if source.is_dir() else source.parent
    headers: dict[Path, tuple[Header, str | None]] = {}
    for _, files in walk_inputs(root) if source.is_dir() else [(root, [source])]:
        own = {path: found for path in files if (found := _header(path))}
        # A Heidelberg export's pictures are read through its XML file.
        parts = {part for path in own if path.suffix.lower() == ".xml" for part in files_of(path)[1:]}
        headers |= {path.relative_to(root): found for path, found in own.items() if path not in parts}
    scans, lone = pair_masks(list(headers))
    if lone:
        log.warning(f"{len(lone)} file(s) are named like masks and match no one scan, such as {root / lone[0]}.")
    series = Counter(headers[file][0].series for file in scans)
    first_of_series: dict[str, Path] = {}
    _report_classes(placed := places(root.name, list(scans)))
    for (file, masks), place in zip(scans.items(), placed, strict=True):
        header, problem = headers[file]
        if masks[1:]:
            problem = f"Both {root / masks[0]} and {root / masks[1]} could be its mask. Keep one, or use a manifest."
        volume, position = (safe_name(place.volume), int(file.stem)) if place.volume else (None, 0)
        if header.series and series[header.series] > 1:
            first = first_of_series.setdefault(header.series, file)
            volume, position = safe_name([*first.parent.parts, digest(header.series)[:8]]), header.position
        name = safe_name([*file.parent.parts, file.stem if file.suffix[1:2].isalpha() else file.name])
        patient, mask = header.patient or place.patient or file.as_posix(), root / masks[0] if masks else None
        annotations = patient, place.split, place.label, volume, position, mask
        yield Recording(root / file, name, header.frames, *annotations, None, problem)


def _listed_spacing(row: Row) -> Spacing | None:
    axial, lateral, between = (row.number(f"{axis}_mm") for axis in ("axial", "lateral", "between"))
    if (axial is None) != (lateral is None):
        raise row.error("give both axial_mm and lateral_mm, or neither.")
    if axial is None or lateral is None:
        return None
    if max(axial, lateral) > 0.5:
        raise row.error(f"a pixel of {max(axial, lateral):g} mm is too large. Is it in micrometres?")
    return axial, lateral, between


def _in_manifest(manifest: Path) -> Iterator[Recording]:
    """Where it has no column for the split or the label, the paths give them."""
    rows = read_manifest(manifest, COLUMNS, report=True)
    files, filled = [row.relative("image") for row in rows], {column for row in rows for column in row.cells}
    lines: dict[Path, int] = {}
    first_files: dict[object, Path] = {}
    positions: Counter[str | None] = Counter()
    for row, file, place in zip(rows, files, places("", files), strict=True):
        path = row.path("image") or manifest
        if lines.setdefault(path, row.line) != row.line:
            raise row.error(f"{path} is listed in row {lines[path]} too. Keep one.")
        problem: str | None
        if missing := next((listed for listed in row.paths() if not listed.is_file()), None):
            header, problem = Header(), str(row.error(f"there is no file {missing}."))
        else:
            header, problem = _header(path) or (Header(), str(row.error(f"{path} holds no B-scans.")))
        name = safe_name([row.cells["case"]] if "case" in row.cells else [*file.parent.parts, file.stem])
        patient = row.patient or plain_id(header.patient or place.patient or "") or str(path)
        # Two patients may both have a volume called "left". A digest of their ids could be guessed.
        mark = digest(first_files.setdefault((row.patient, row.cells.get("volume")), file).as_posix())[:8]
        volume = safe_name([row.cells["volume"], mark]) if "volume" in row.cells else None
        positions[volume] += bool(volume)
        split, label = row.split if "split" in filled else place.split, row.label if "label" in filled else place.label
        mask, spacing = row.path("mask"), _listed_spacing(row)
        annotations = patient, split, label, volume, positions[volume], mask
        yield Recording(path, name, header.frames, *annotations, spacing, problem)


def discover(source: Path) -> list[OctCase]:
    files = list((_in_manifest if is_manifest(source) else _in_folder)(source))
    if not files:
        raise UserError(f"{source} holds no B-scans: no JPEG, PNG, TIFF, MetaImage, OCT DICOM or Heidelberg file.")
    uses = Counter(name.lower() for file in files for name in {file.name, *file.case_names()})
    masks: dict[str, list[Path]] = defaultdict(list)
    for number, file in enumerate(files):
        masks[file.patient] += [file.mask] if file.mask and not file.problem else []
        if any(uses[name.lower()] > 1 for name in (file.name, *file.case_names())):
            files[number] = replace(file, name=f"{file.name}-{digest(str(file.path))[:8]}")
    patients = {name: Patient(name, own) for name, own in masks.items()}
    return [case for file in sorted(files, key=lambda file: file.name) for case in file.cases(patients[file.patient])]
