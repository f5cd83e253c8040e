"""What was understood of a source: its scans, each file that is not used and why, and what the user must settle."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from dist_ad import __version__
from dist_ad.data.case import Case, Label
from dist_ad.data.pseudonyms import pseudonym
from dist_ad.data.splits import SPLITS
from dist_ad.errors import UserError, log
from dist_ad.files import digest, read_json, walk_inputs, write_csv, write_json
from dist_ad.keeping import replacing_ours
from dist_ad.sources.labels import CHOICES

#: With more unused files than this, each reason is printed with a few of its files.
MOST_LISTED, MOST_FOR_A_REASON = 40, 3
_IMAGE_LIKE = re.compile(
    r"\.(nii|mh[ad]|nrrd|nhdr|mgz|mnc|hdr|img|v|par|rec|gipl|vtk|np[yz]|h5|hdf5|mat|raw|zraw|dcm|ima|dicom|jpe?g|jfif"
    r"|jp2|j2k|png|tiff?|bmp|gif|webp|heic|avif|p[gp]m|avi|vol|e2e|sdb|fd[as]|b?oct|zip|tar|tgz|7z|rar)(\.(gz|bz2|xz|zst))?$",
    re.IGNORECASE,
)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|7z|rar|bz2|xz|zst|(?<!nii\.)gz)$", re.IGNORECASE)
BROKEN_LINK = "It is a link that leads nowhere."


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One or more scans that lie in the same files. It holds only what JSON can."""

    name: str
    patient: str
    #: The id as it stands in a path or a manifest. One from a header is never repeated.
    patient_name: str | None
    split: str | None
    label: Label
    class_name: str | None
    scans: int = 1
    #: Why it cannot be read, and what the user must settle before its label can be used.
    problem: str | None
    question: str | None = None
    files: list[str]
    #: Its own cells of a manifest, and what else its modality needs to make its cases.
    cells: dict[str, str | None]
    details: dict[str, Any]


def announce(cases: Sequence[Finding | Case[Any]], masks: int) -> None:
    splits, patients, by_label = Counter(case.split for case in cases), {case.patient for case in cases}, []
    log.info(f"Found {len(cases)} case(s) of {len(patients)} patient(s), {masks} with a mask.")
    for label, title in (("normal", "normal"), ("lesions", "diseased"), ("unknown", "without a class")):
        own = Counter(getattr(case, "class_name", None) for case in cases if case.label == label)
        names = ", ".join(f"{name} {count}" for name, count in own.most_common(12) if name)
        by_label += [f"{own.total()} {title}" + (f" ({names})" if names else "")] if own else []
    log.info(f"Classes: {'; '.join(by_label) or 'none'}.")
    by_split = (f"{splits[split]} {split or 'not given'}" for split in (*SPLITS, None) if splits[split])
    log.info(f"Splits: {', '.join(by_split) or 'none'}.")


@dataclass
class Survey:
    findings: list[Finding] = field(default_factory=list)
    #: The reason for each, by path.
    unused: dict[str, str] = field(default_factory=dict)

    def pass_over(self, files: Iterable[Path], reason: str) -> None:
        for file in files:
            self.unused.setdefault(str(file), reason)

    def files_in(self, root: Path) -> list[Path]:
        """A broken link that is named like an image is among them, since a scan may need it."""
        files = [file for _, own in walk_inputs(root, with_broken_links=True) for file in own]
        self.pass_over(broken := {file for file in files if not os.path.exists(file)}, BROKEN_LINK)  # noqa: PTH110
        return [file for file in files if file not in broken or _IMAGE_LIKE.search(file.name)]

    def account_for(self, files: Iterable[Path], kind: str) -> None:
        """At the end: a file that a finding uses needs no reason, and any other that looks like an image gets one."""
        for file in files:
            if _ARCHIVE.search(file.name):
                self.pass_over([file], "It is an archive. Unpack it.")
            elif found := _IMAGE_LIKE.search(file.name):
                self.pass_over([file], f"No {kind} is read from a {found[0].lower()} file such as this.")
        used = {file for finding in self.findings for file in finding.files}
        self.unused = {file: reason for file, reason in sorted(self.unused.items()) if file not in used}

    def unused_text(self) -> str:
        by_reason = defaultdict(list)
        for file, reason in self.unused.items():
            by_reason[reason].append(file)
        most, lines = MOST_LISTED if len(self.unused) <= MOST_LISTED else MOST_FOR_A_REASON, []
        for reason, files in sorted(by_reason.items(), key=lambda item: -len(item[1]))[:MOST_LISTED]:
            lines += [f"  {reason}", *(f"    {file}" for file in files[:most])]
            lines += [f"    and {len(files) - most} more"] if files[most:] else []
        advice = "" if most == MOST_LISTED else " 'dist-ad manifest' lists them all."
        return "\n".join([f"{len(self.unused)} file(s) are not used.{advice}", *lines])

    def announce(self) -> None:
        cases = [finding for finding in self.findings for _ in range(finding.scans)]
        announce(cases, masks=sum(bool(case.cells.get("mask")) for case in cases))
        if self.unused:
            log.warning(self.unused_text())

    def check_is_settled(self) -> None:
        if questions := list(dict.fromkeys(filter(None, (finding.question for finding in self.findings)))):
            advice = f"A class is {CHOICES}, or a disease's name. Rename, or correct what 'dist-ad manifest' writes."
            raise UserError("\n".join([*questions[:MOST_LISTED], advice]))

    def write_manifest(self, path: Path, path_columns: Sequence[str]) -> Path | None:
        """Returns the table of unused files beside it, if there are any."""
        rows, folder = [], path.absolute().parent
        for own in self.findings:
            row = {"case": own.name, "patient": own.patient_name or pseudonym(own.patient), "split": own.split}
            row |= {"label": {"lesions": "disease"}.get(own.label, own.label), **own.cells}
            for column in path_columns:
                # With "./", so that no spreadsheet takes a name for a number or a formula.
                if (cell := row.get(column)) and Path(cell).is_relative_to(folder):
                    row[column] = f"./{Path(cell).relative_to(folder)}"
            unresolved = own.problem or own.question or own.cells.get("unresolved")
            rows.append(row | {"mask": row.get("mask") or "none", "unresolved": unresolved})
        filled = {column for row in rows for column, cell in row.items() if cell} | {"split", "unresolved"}
        columns = [column for column in dict.fromkeys(key for row in rows for key in row) if column in filled]
        with replacing_ours(path) as draft:
            write_csv(draft, sorted(columns, key="unresolved".__eq__), (dict.fromkeys(columns) | row for row in rows))
        if not self.unused:
            return None
        with replacing_ours(beside := path.with_stem(f"{path.stem}-unused")) as draft:
            write_csv(draft, ("unused", "reason"), ({"unused": f, "reason": why} for f, why in self.unused.items()))
        return beside


def shared_by_tasks(survey: Callable[[], Survey], name: object, state: str) -> Survey:
    """The first task of an array makes it, and the others wait. It is kept from the store, as it has patients' keys."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dist_ad", "surveys").expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (lock := FileLock(folder / f"{digest(name)}.lock")).acquire()
    except OSError as error:
        log.warning(f"{folder} cannot be used ({error}), so each task searches the source for itself.")
        return survey()
    try:
        file = folder / f"{digest(name)}.json"
        if file.is_file() and (kept := read_json(file))["state"] == [state, __version__]:
            return Survey([Finding(**own) for own in kept["findings"]], kept["unused"])
        found = survey()
        content = {"findings": list(map(vars, found.findings)), "unused": found.unused}
        write_json(file, content | {"state": [state, __version__]})
        return found
    finally:
        lock.release()
