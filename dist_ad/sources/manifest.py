"""A table that lists scans, as CSV or xlsx in the forms that people save. See docs/manifests.md."""

import csv
import io
import math
import os
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from dist_ad.data.splits import SPLIT_WORDS
from dist_ad.errors import UserError, log, reading
from dist_ad.sources import labels
from dist_ad.sources.places import Place

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
MAX_BYTES = 256 << 20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 200
MAX_ROW_CHARACTERS = 1 << 17
MAX_ROWS_ABOVE_HEADER = 50

#: Each column with its other names. Case, spaces and punctuation do not count.
COLUMNS = {
    "image": ("path", "file", "filename", "filepath", "imagepath", "imagefile", "scan"),
    "mask": ("maskpath", "maskfile", "seg", "segmentation"),
    "case": ("caseid", "casename"),
    "patient": ("patientid", "subject", "subjectid"),
    "split": ("set", "subset"),
    "label": ("class", "diagnosis"),
    "unresolved": (),
}
_MASK_FILE = re.compile(r"\.(nii|nii\.gz|dcm|png|tiff?|mh[ad]|nrrd)\s*$", re.IGNORECASE)
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|mean|average|median|count)\b[^/\\._]*", re.IGNORECASE)
_BLANKS = ("", "-", "na", "n/a", "#n/a", "nan", "null")


def _plain(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.lower())


@dataclass(frozen=True)
class Columns:
    """A modality's own columns with their other names, and which of them name files."""

    own: Mapping[str, Sequence[str]]
    paths: Sequence[str] = ()

    @cached_property
    def by_title(self) -> dict[str, str]:
        pairs = [*COLUMNS.items(), *self.own.items()]
        return {_plain(title): column for column, others in pairs for title in (column, *others)}


@dataclass(frozen=True)
class Row:
    manifest: Path
    line: int
    #: The cells that are not blank.
    cells: Mapping[str, str]
    columns: Columns

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.manifest}, row {self.line}: {problem}")

    def path(self, column: str) -> Path | None:
        """Relative paths start at the manifest's folder."""
        if column not in self.cells or (column != "image" and self.says_none(column)):
            return None
        text = os.path.expanduser(self.cells[column].replace("\\", "/"))  # noqa: PTH111
        # macOS and other systems spell accents differently.
        spellings = [self.manifest.parent / s for s in (text, normalize("NFC", text), normalize("NFD", text))]
        return Path(os.path.normpath(next(filter(os.path.exists, spellings), spellings[0])))

    def relative(self, column: str) -> Path:
        """The path as it is written, without its root."""
        parts = Path(normalize("NFC", self.cells[column]).replace("\\", "/")).parts
        return Path(*(part for part in parts if part not in ("/", "..", "~")))

    def moment(self, column: str) -> str | None:
        """As DICOM writes it: HHMMSS, after YYYYMMDD if a date is given."""
        from dateutil.parser import parse

        if (text := self.cells.get(column)) is None:
            return None
        if re.fullmatch(r"(\d{8})?([01]\d|2[0-3])[0-5]\d[0-5]\d(\.\d*)?", text):
            return text.partition(".")[0]
        try:
            # Two defaults show whether the text has a date, and two orders whether that is plain.
            days = datetime(1901, 1, 1), datetime(1902, 1, 1)
            orders = (False,) if re.match(r"\d{4}\D", text) else (False, True)
            found = {parse(text, default=day, ignoretz=True, dayfirst=order) for day in days for order in orders}
        except (ValueError, OverflowError):
            found = set()
        if not found or ":" not in text:
            raise self.error(f"the {column} '{text}' is not a time such as 09:30 or 2024-03-25 09:30:00.")
        if min(found).year > 1902 and len(found) > 1:
            raise self.error(f"in the {column} '{text}', the day or the month may come first. Write YYYY-MM-DD.")
        return f"{min(found):%Y%m%d%H%M%S}" if min(found).year > 1902 else f"{min(found):%H%M%S}"

    def paths(self) -> list[Path]:
        return [path for column in ("image", *self.columns.paths, "mask") if (path := self.path(column))]

    def number(self, column: str) -> float | None:
        """A positive number, with a decimal point or comma, and perhaps the column's unit."""
        if (text := self.cells.get(column)) is None:
            return None
        unit = column.rpartition("_")[2]
        digits = re.sub(r"[\s']", "", normalize("NFKC", text).lower()).removesuffix(unit)
        if unit in ("mbq", "s") and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
            raise self.error(f"the {column} '{text}' may have decimals or thousands. Write it like 1200 or 350.5.")
        # Of two different marks, the first is for thousands.
        digits = re.sub(r",(?=\d{3}\.)|\.(?=\d{3},)", "", digits)
        try:
            value = float(digits.replace(",", "."))
        except ValueError:
            value = math.nan
        if not 0 < value < math.inf:
            raise self.error(f"the {column} '{text}' is not a positive number.")
        return value

    def says_none(self, column: str) -> bool:
        return self.cells.get(column, "").lower() == "none"

    @property
    def split(self) -> str | None:
        if (text := self.cells.get("split")) and text.lower() not in SPLIT_WORDS:
            raise self.error(f"the split '{text}' is not train, val or test.")
        return SPLIT_WORDS[text.lower()] if text else None

    def place(self, found: Place, filled: Collection[str]) -> Place:
        """What it says outranks what was `found` in its path. `filled` are the columns that any row has a value in."""
        found = replace(found, patient=self.cells.get("patient", found.patient))
        found = replace(found, split=self.split) if "split" in filled else found
        if "label" not in filled:
            return found
        label = labels.of_cell(text) if (text := self.cells.get("label")) else "unknown"
        question = None if label else f"{self.manifest}: the label '{text}' names no known class."
        return replace(found, class_name=text, label=label or "unknown", question=question)

    @property
    def unresolved(self) -> str | None:
        text = self.cells.get("unresolved")
        return text and str(self.error(f"it is marked as unresolved. Correct it, and empty that cell: {text}"))


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.is_file()


def _check_length(path: Path, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise UserError(f"{path} has a row of over {MAX_ROW_CHARACTERS:,} characters, too long for a manifest.")


def _texts(path: Path, cells: Sequence[object]) -> list[str]:
    if cells.count(None) == len(cells):
        return []
    texts = ["" if cell is None else str(cell) for cell in cells]
    _check_length(path, sum(map(len, texts)))
    return texts[: max((place + 1 for place, text in enumerate(texts) if text), default=0)]


def _lines(path: Path, content: bytes) -> Iterator[str]:
    stream = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=None)
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        _check_length(path, len(line))
        yield line


def _readings(path: Path) -> Iterator[Iterator[list[str]]]:
    """Each way to read the file as a table: by sheet, or by separator."""
    if path.suffix.lower() == ".xlsx":
        from openpyxl import load_workbook

        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UserError(f"{path} unpacks to over {MAX_BYTES >> 20} MiB, too large for a manifest.")
        warnings.filterwarnings("ignore", module="openpyxl")
        for sheet in load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            rows = sheet.iter_rows(max_col=MAX_COLUMNS, values_only=True)
            yield (_texts(path, row) for row in rows)
    else:
        from charset_normalizer import from_bytes

        text = str(from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
        content = text.encode()
        for separator in ",;\t|":
            yield csv.reader(_lines(path, content), delimiter=separator, skipinitialspace=True)


def _table(path: Path, wanted: Columns) -> tuple[int, list[str], list[list[str]]]:
    """The header's row number, the header, and the rows below it."""
    candidates = []
    for rows in _readings(path):
        top = list(islice(rows, MAX_ROWS_ABOVE_HEADER))
        for line, cells in enumerate(top, 1):
            if "image" in (known := {wanted.by_title.get(_plain(cell)) for cell in cells} - {None}):
                candidates.append((len(known), line, top, rows))
    if not candidates:
        others = ", ".join(list({**COLUMNS, **wanted.own})[1:])
        raise UserError(f"{path} has no header with a column named 'image'. The others: {others}.")
    _, line, top, rows = max(candidates, key=lambda candidate: candidate[0])
    return line, top[line - 1], [*top[line:], *islice(rows, MAX_ROWS + 1)]


def read_manifest(path: Path, wanted: Columns, *, report: bool = False) -> list[Row]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a manifest.")
    with reading(path, "table"):
        header_line, header, body = _table(path, wanted)
    if len(body) > MAX_ROWS:
        raise UserError(f"{path} has over {MAX_ROWS:,} rows. Divide it.")
    columns = [wanted.by_title.get(_plain(title)) for title in header]
    for column in filter(None, columns):
        if len(titles := [title for title, other in zip(header, columns, strict=True) if other == column]) > 1:
            raise UserError(f"{path}: the columns {' and '.join(titles)} both mean '{column}'. Rename or remove one.")
    unused = [title for title, column in zip(header, columns, strict=True) if title.strip() and not column]
    if report and unused:
        log.info(f"{path.name}: these columns are not used: {', '.join(unused)}")
    rows = []
    for line, texts in enumerate(body, header_line + 1):
        cells = {column: text.strip() for column, text in zip(columns, texts, strict=False) if column}
        # As `write_csv` guards what a spreadsheet would take for a formula.
        cells = {column: re.sub(r"^'(?=[=+@-])", "", text) for column, text in cells.items()}
        if "mask" not in columns and _MASK_FILE.search(cells.get("label", "")):
            # As in MONAI's lists.
            cells["mask"] = cells.pop("label")
        row = Row(path, line, {column: text for column, text in cells.items() if text.lower() not in _BLANKS}, wanted)
        if not row.cells or texts == header or texts[0].lstrip().startswith("# "):
            continue
        if path.suffix.lower() != ".xlsx" and any(text.strip() for text in texts[len(header) :]):
            raise row.error("it has more cells than the header. Put quotes round a cell that holds the separator.")
        if any(map(_SUMMARY.fullmatch, filter(None, texts[:3]))) and not (row.path("image") or path / "-").exists():
            if report:
                log.info(f"{path.name}: row {line} sums up the others, and is no scan.")
            continue
        if "image" not in row.cells:
            raise row.error("it names no image.")
        rows.append(row)
    if not rows:
        raise UserError(f"{path} lists no scans below its header.")
    return rows
