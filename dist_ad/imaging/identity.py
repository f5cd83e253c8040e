"""Whether two DICOM headers are of one patient. No message quotes them, since messages reach stores and reports."""

import re
from collections.abc import Mapping

from pydicom.dataset import Dataset

TAGS = ["PatientID", "PatientName", "PatientBirthDate", "PatientSex", "PatientAge"]
#: What anonymisers give every patient, once all but letters and digits are taken out.
_NOBODY = re.compile(
    r"(anon[a-z]*+|deid[a-z]*+|unknown|removed|redacted|none|no|null|name|na|patient|id|test|dummy|x)*0*"
)
#: An earlier date is an anonymiser's.
EARLIEST_SCAN = "19700102"


def _identifying(header: Dataset | Mapping[str, object], keyword: str) -> str:
    text = re.sub(r"[\W_]+", "", str(header.get(keyword) or "")).casefold()[:64]
    return "" if _NOBODY.fullmatch(text) else text.lstrip("0")


def patient_id(header: Dataset | Mapping[str, object]) -> str | None:
    """None where it is an anonymiser's, which all patients share."""
    return str(header.get("PatientID")) if _identifying(header, "PatientID") else None


def _date(header: Dataset) -> str:
    date = str(header.get("SeriesDate") or header.get("StudyDate") or "")
    return date if date >= EARLIEST_SCAN else ""


def _share(keyword: str, first: Dataset, second: Dataset) -> bool:
    return bool(first.get(keyword)) and first.get(keyword) == second.get(keyword)


def share_a_session(first: Dataset, second: Dataset) -> bool:
    return _share("FrameOfReferenceUID", first, second) or _share("StudyInstanceUID", first, second)


def names_a_patient(header: Dataset) -> bool:
    """Beside an anonymiser's date, an id without a number is taken for an anonymiser's too."""
    patient = _identifying(header, "PatientID")
    return bool(patient and (_date(header) or re.search(r"\d", patient)))


def contradiction(first: Dataset, second: Dataset) -> str | None:
    """What shows that they are of two patients."""

    def facts(header: Dataset) -> dict[str, str]:
        born, sex = str(header.get("PatientBirthDate") or ""), str(header.get("PatientSex") or "")
        found = {"ids": _identifying(header, "PatientID"), "sexes": sex if sex in ("M", "F") else ""}
        # Anonymisers put a birth on the first of January, or in 1900 or before.
        found["birth dates"] = born if born > "1901" and not born.endswith("0101") else ""
        if not names_a_patient(header) and not share_a_session(first, second):
            age = str(header.get("PatientAge") or "").lstrip("0")
            found |= {"names": _identifying(header, "PatientName"), "dates": _date(header), "ages": age}
        return found

    ours, theirs = facts(first), facts(second)
    differing = [what for what, value in ours.items() if value and theirs.get(what) and value != theirs[what]]
    return f"their headers give different {' and '.join(differing)}" if differing else None
