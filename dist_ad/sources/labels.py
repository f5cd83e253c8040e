"""The one vocabulary of classes, for folders, file names and manifests. A word outside it is never guessed at."""

import re
from unicodedata import normalize

from dist_ad.data.case import Label

CHOICES = "'normal', 'disease' or 'unknown'"


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NORMAL = _set("normal healthy control good negative neg wnl nad unremarkable unaffected")
_UNKNOWN = _set(
    "unknown unlabelled unlabeled unsorted unclassified ungraded ungradable pending tbd uncertain unclear unsure"
    " indeterminate equivocal inconclusive suspect suspected suspicious possible probable maybe"
)
#: To deny one of these is to say "normal". To deny a named disease is not.
_ANY_DISEASE = _set("disease diseased lesion tumor tumour cancer pathology finding abnormality anomaly malignancy")
_DISEASE = _ANY_DISEASE | _set(
    "abnormal abnormalities anomalous ungood pathological pathologic positive pos sick ill affected malignant mass"
    " metastases metastasis metastatic recurrence relapse nsclc sclc hnscc dlbcl nhl hodgkin hcc rcc pca gist"
    " amd amrd armd namd cnv mnv csr csc cscr dme cme dr npdr pdr drusen erm rao rvo brvo crvo vid vmt mh ped pcv"
    " srf irf"
    " edema oedema hole cyst fluid atrophy degeneration detachment occlusion epiretinal neovascularization"
    " neovascularisation dystrophy traction stargardt mactel myopia diabetic"
)
_DISEASE_ENDING = re.compile(r"(?!diagnosis|prognosis)\w{3,}osis|\w{4,}oma|\w{3,}(itis|opathy|schisis)")
#: These name no class, and may stand beside a word that does.
_BESIDE = _set(
    "eye retina retinal scan study studies case subject patient volunteer group set data image exam class old new"
    " of and with within limit evidence significant age related macular wet dry early late intermediate geographic"
    " choroidal central serous branch vein artery membrane vitreomacular interface lung breast prostate liver head"
    " neck cervical colorectal soft tissue cell small large diffuse b t follicular squamous primary nos mild moderate"
    " severe advanced chronic acute active grade stage type proliferative exudative neovascular"
)
_DENIALS = _set("no non not without free")
#: In a table's cell they answer "is there disease?".
_ANSWERS: dict[str, Label] = dict.fromkeys(("0", "no", "n", "false", "none", "ned"), "normal")
_ANSWERS |= dict.fromkeys(("1", "yes", "y", "true"), "lesions")


def words_of(text: str) -> list[str]:
    """In lower case, with letters apart from digits."""
    return re.findall(r"\d+|[^\W\d_]+", normalize("NFKC", text).casefold())


def _words(text: str) -> list[str]:
    known = _NORMAL | _UNKNOWN | _DISEASE | _BESIDE
    text = re.sub(r"(?i)normal[\W_]*(tension|pressure)|non[\W_]*(small|hodgkin|proliferative|exudative)", "", text)
    words = words_of(text)
    return [w[:-1] if w[-1] == "s" and (w[:-1] in known or _DISEASE_ENDING.fullmatch(w[:-1])) else w for w in words]


def _is_disease(word: str) -> bool:
    return word in _DISEASE or bool(_DISEASE_ENDING.fullmatch(word))


def of_words(text: str) -> Label | None:
    """None where it does not plainly say, as with any word that is not in the vocabulary."""
    words = {word for word in _words(text) if word not in _BESIDE}
    diseases = set(filter(_is_disease, words))
    if words & _UNKNOWN or "?" in text:
        return "unknown"
    # Grade 0 of a disease is its absence.
    if any(not word.isdecimal() or not int(word) for word in words - diseases - _NORMAL - _DENIALS):
        return None
    if words & _DENIALS or (diseases and words & {"negative", "neg"}):
        return "normal" if diseases and diseases <= _ANY_DISEASE else None
    if words & _NORMAL:
        return None if diseases else "normal"
    return "lesions" if diseases else None


def of_cell(text: str) -> Label | None:
    plain = re.sub(r"[.,]0*$", "", text.strip().casefold())
    return _ANSWERS.get(plain) or of_words(text)
