"""Finds the B-scans in a folder or a manifest."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_ad.errors import NotRead, UserError
from dist_ad.files import digest, safe_name
from dist_ad.oct.modality import COLUMNS
from dist_ad.oct.scan import OctCase
from dist_ad.oct.sources.files import Header, Spacing, files_of, read_header, stem_of
from dist_ad.oct.sources.layout import pair_masks, volume_of
from dist_ad.oct.sources.recording import Patient, Recording
from dist_ad.sources.manifest import Row, is_manifest, read_manifest
from dist_ad.sources.patients import patient_key
from dist_ad.sources.places import Place, places
from dist_ad.sources.survey import Finding, Survey

SPACING_COLUMNS = ("axial_mm", "lateral_mm", "between_mm")


def _header(path: Path) -> tuple[Header, str | None] | None:
    """With the reason that it cannot be read, if there is one. None for a file that holds no B-scans."""
    try:
        return (header, None) if (header := read_header(path)) else None
    except NotRead:
        raise
    except UserError as error:
        return Header(), str(error)


def _places(top: str, files: Sequence[Path]) -> list[Place]:
    return places(top, [(file.parent.parts, stem_of(file)) for file in files])


def _finding(
    path: Path, name: str, header: Header, place: Place, mask: Path | None, problem: str | None, **more: Any
) -> Finding:
    """`more` is its volume, its position there, and any spacing."""
    cells = {
        "image": path,
        "mask": mask,
        "volume": more["volume"],
        "position": more["volume"] and str(more["position"]),
    }
    cells |= zip(SPACING_COLUMNS, more.get("spacing_mm") or (), strict=False)
    return Finding(
        name=name,
        patient=patient_key(header.patient or place.patient or name),
        patient_name=None if header.patient else place.patient or name,
        split=place.split,
        label=place.label,
        class_name=place.class_name,
        scans=header.frames,
        problem=problem,
        question=place.question,
        files=[str(own) for file in filter(None, (path, mask)) for own in files_of(file)],
        cells={column: str(cell) if cell else None for column, cell in cells.items()},
        details=more | {"parts": header.parts},
    )


def _in_folder(source: Path, survey: Survey) -> Iterator[Finding]:
    root, files = (source, survey.files_in(source)) if source.is_dir() else (source.parent, [source])
    headers: dict[Path, tuple[Header, str | None]] = {}
    for path in files:
        try:
            if found := _header(path):
                headers[path] = found
        except NotRead as error:
            survey.pass_over([path], str(error))
    # A Heidelberg export's pictures are read through its XML file.
    parts = {part for path in headers if path.suffix.lower() == ".xml" for part in files_of(path)[1:]}
    scans, lone = pair_masks([path.relative_to(root) for path in headers if path not in parts])
    for file, reason in lone.items():
        survey.pass_over(files_of(root / file), reason)
    series = Counter(headers[root / file][0].series for file in scans)
    first_of_series: dict[str, Path] = {}
    for (file, masks), place in zip(scans.items(), _places(root.name, list(scans)), strict=True):
        header, problem = headers[root / file]
        if masks[1:]:
            problem = f"Both {root / masks[0]} and {root / masks[1]} could be its mask. Keep one, or use a manifest."
        volume, position = (safe_name(own), int(file.stem)) if (own := volume_of(root.name, file)) else (None, 0)
        if header.series and series[header.series] > 1:
            first = first_of_series.setdefault(header.series, file)
            volume, position = safe_name([*first.parent.parts, digest(header.series)[:8]]), header.position
        name = safe_name([*file.parent.parts, stem_of(file) if file.suffix[1:2].isalpha() else file.name])
        mask = root / masks[0] if masks else None
        yield _finding(root / file, name, header, place, mask, problem, volume=volume, position=position)
    survey.account_for(files, "B-scan")


def _listed_spacing(row: Row) -> Spacing | None:
    axial, lateral, between = (row.number(f"{axis}_mm") for axis in ("axial", "lateral", "between"))
    if (axial is None) != (lateral is None):
        raise row.error("give both axial_mm and lateral_mm, or neither.")
    if axial is None or lateral is None:
        return None
    if max(axial, lateral) > 0.5:
        raise row.error(f"a pixel of {max(axial, lateral):g} mm is too large. Is it in micrometres?")
    return axial, lateral, between


def _listed_header(row: Row, path: Path) -> tuple[Header, str | None]:
    if missing := next((listed for listed in row.paths() if not listed.is_file()), None):
        return Header(), str(row.error(f"there is no file {missing}."))
    try:
        return _header(path) or (Header(), str(row.error(f"{path} holds no B-scans.")))
    except NotRead as error:
        return Header(), str(row.error(f"{path} is not read. {error}"))


def _in_manifest(manifest: Path, _: Survey) -> Iterator[Finding]:
    """Where it has no column for the split or the label, the paths give them."""
    rows = read_manifest(manifest, COLUMNS, report=True)
    files, filled = [row.relative("image") for row in rows], {column for row in rows for column in row.cells}
    lines: dict[Path, int] = {}
    first_files: dict[object, Path] = {}
    positions: Counter[str | None] = Counter()
    for row, file, place in zip(rows, files, _places("", files), strict=True):
        path = row.path("image") or manifest
        if lines.setdefault(path, row.line) != row.line:
            raise row.error(f"{path} is listed in row {lines[path]} too. Keep one.")
        header, problem = _listed_header(row, path)
        header = replace(header, patient=None) if (patient := row.cells.get("patient")) else header
        name = safe_name([row.cells["case"]] if "case" in row.cells else [*file.parent.parts, stem_of(file)])
        # Two patients may both have a volume called "left". A digest of their ids could be guessed.
        first = first_files.setdefault((patient and patient_key(patient), row.cells.get("volume")), file)
        volume = safe_name([row.cells["volume"], digest(first.as_posix())[:8]]) if "volume" in row.cells else None
        positions[volume] += bool(volume)
        if not (position := row.cells.get("position", str(positions[volume]))).isdecimal():
            raise row.error(f"the position '{position}' is not a whole number.")
        more = {"volume": volume, "position": int(position), "spacing_mm": _listed_spacing(row)}
        yield _finding(
            path, name, header, row.place(place, filled), row.path("mask"), row.unresolved or problem, **more
        )


def _recording(finding: Finding) -> Recording:
    own, mask = finding.details, finding.cells["mask"]
    about = {key: getattr(finding, key) for key in ("name", "patient", "split", "label", "problem")}
    about |= {"volume": own["volume"], "position": own["position"], "parts": tuple(own["parts"])}
    about |= {"mask": mask and Path(mask), "spacing_mm": tuple(own["spacing_mm"]) if own.get("spacing_mm") else None}
    return Recording(path=Path(finding.files[0]), frames=finding.scans, **about)


def survey_of(source: Path) -> Survey:
    survey = Survey()
    for finding in (_in_manifest if is_manifest(source) else _in_folder)(source, survey):
        survey.findings.append(finding)
    if not survey.findings:
        unused = f"\n{survey.unused_text()}" if survey.unused else ""
        raise UserError(f"{source} holds no B-scans: no picture, volume, OCT DICOM or scanner's file.{unused}")
    names = [{name.lower() for name in (own.name, *_recording(own).case_names())} for own in survey.findings]
    uses = Counter(name for own in names for name in own)
    told_apart = (
        replace(finding, name=f"{finding.name}-{digest(finding.files[0])[:8]}")
        if any(uses[n] > 1 for n in own)
        else finding
        for finding, own in zip(survey.findings, names, strict=True)
    )
    survey.findings = sorted(told_apart, key=lambda finding: finding.name)
    return survey


def cases_of(findings: Sequence[Finding]) -> list[OctCase]:
    files = list(map(_recording, findings))
    masks: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        masks[file.patient] += [file.mask] if file.mask and not file.problem else []
    patients = {key: Patient(key, own) for key, own in masks.items()}
    return [case for file in files for case in file.cases(patients[file.patient])]
