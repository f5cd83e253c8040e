"""The one rule for patients' ids, whether they come from a header, a folder, a file's name or a manifest."""

import re
from unicodedata import normalize

from dist_ad.data.pseudonyms import is_pseudonym
from dist_ad.files import digest

_SURE_VISIT = (
    r"(ses|session|visit|timepoint|tp|fu|year|month|week|day|cycle)[\W_]?\d+|ses-\w+|baseline|follow[\W_]?up[\W_]?\d*"
    r"|(pre|post)([\W_]?(op|treatment|therapy|tx|rt))?|interim|eot|(re)?staging|before|after"
    r"|(19|20)\d\d-[01]\d-[0-3]\d"
)
#: A folder of this name holds a visit, and not a patient.
VISIT = re.compile(_SURE_VISIT, re.IGNORECASE)
#: So does one of these, if something else names the patient.
MAYBE_VISIT = re.compile(r"(study|scan|series|exam|t|v)[\W_]?\d+|(19|20)\d\d[01]\d[0-3]\d", re.IGNORECASE)
#: What follows a patient's own id: a visit, after which only an id with a number may have more, or an eye.
_ENDING = re.compile(
    rf"(?<=\w)[\W_]+({_SURE_VISIT})$|(?<=\d)[\W_]+({_SURE_VISIT}|{MAYBE_VISIT.pattern})([\W_].*)?$"
    r"|(?<=\w)[\W_]+(od|os|left|right)$|(?<=\d)([\W_]*(od|os|oi)|[\W_]+(l|r|le|re))$",
    re.IGNORECASE,
)
#: BIDS's subjects, and autoPET's patients under the names of its second and third challenges.
_STANDARD = re.compile(r"(?:^|_)(sub-[a-z0-9]+)|^((?:petct|fdg|psma)_[0-9a-f]{10,16})(?:_|$)", re.IGNORECASE)


def standard_id(name: str) -> str | None:
    return (found[1] or found[2]) if (found := _STANDARD.search(name)) else None


def patient_key(text: str) -> str:
    """Letter case, punctuation, leading zeros and an ending that names a visit or an eye do not count."""
    if is_pseudonym(text := normalize("NFC", text).strip()):
        return text
    plain = re.sub(r"^fdg_(?=[0-9a-f]{10}$)", "petct_", (standard_id(text) or _ENDING.sub("", text)).casefold())
    # A spreadsheet may turn 007 into 7 or 7.0 in some rows only.
    parts = re.findall(r"\d+|[^\W\d_]+", re.sub(r"^(\d+)[.,]0+$", r"\1", plain))
    return digest("-".join(part.lstrip("0") or "0" for part in parts) or plain)
