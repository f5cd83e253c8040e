"""What a scan's place among a source's folders says of its split, its class and its patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import takewhile

from dist_ad.data.case import Label
from dist_ad.data.splits import SPLIT_WORDS
from dist_ad.sources import labels
from dist_ad.sources.patients import MAYBE_VISIT, VISIT, standard_id

#: The folders from the source down to a scan, and what its file's name adds.
Location = tuple[tuple[str, ...], str]

#: Folders that name neither a class nor a patient.
_NEUTRAL = re.compile(
    r"(image|img|scan|b.?scan|(8bit)?tiff|png|jpe?g|dicom|nifti|volume|mask|label)s?|data(set)?|raw(data)?|export"
    r"|od|os|oi|l|r|left|right|(site|cent(er|re)|batch|part|fold|task)[\W_]?\d+|fdg|psma|originals?"
)
_ID = re.compile(r"(p|pt|pat|patient|sub|subj|subject|case|id|train|test)[\W_]?\d+([\W_].*)?")
_CODE = re.compile(r"(?!dataset|task)[a-z]{0,5}[\W_]?(?!(19|20)\d\d$)\d+")
#: A folder of this form is a patient's, even inside another that might be.
_OWN_CODE = re.compile(r"(?!(pet|ct|oct|vol|im|img|se|ser|st|eye|run|acq)[\W_]?\d)([a-z]{1,8}[\W_]?\d{3,}|0\d\d+)")
#: Folders that sort scans by something that may be a class.
_GRADE = re.compile(r"(stage|grade|class|group|type|label)[\W_]?\d{1,2}")
#: Inside one of these, "negative" does not mean healthy.
_MARKER = re.compile(r"hpv|p16|her2|er|pr|egfr|alk|kras|pd.?l1|psma|hiv|ebv")
#: As in "AMD7", a class and a patient at once.
_NUMBERED_CLASS = re.compile(r"(\D+?)[\W_]?(?!(?:19|20)\d\d$)\d+")
#: As in Kermany's "CNV-123-4" and OCTDL's "no_123_4".
_CLASS_PATIENT_NUMBER = re.compile(r"([a-z]+)\d?[-_](\d+)[-_]\d+")
#: Up to the first number that is no year, where more follows it. A volume's id may go on, as "01-002" does.
_LEADING_ID = re.compile(r"(\D*(?:(?:19|20)\d\d[-_](?=0))?\d+)(?=[_. -]+\w|(?<=[-_]\d{3})$)")
_LEADING_DATE = re.compile(r"^(19|20)\d\d[-_]?[01]\d[-_]?[0-3]\d[_. -]+(?=[a-z])")
_SECOND_NUMBER = re.compile(r"[-_]\d{3,6}(?!\d)")


@dataclass(frozen=True)
class Place:
    split: str | None
    #: The folder or the part of the name that gives the label.
    class_name: str | None
    label: Label
    #: None where nothing says which scans are one patient's.
    patient: str | None
    #: What the user must settle before the label can be used.
    question: str | None = None


def shared_depth(paths: set[tuple[str, ...]]) -> int:
    """The folders that all scans lie in tell none from another."""
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _split_of(name: str) -> str | None:
    return SPLIT_WORDS.get(re.sub(r"[\W_]?(set|data|dataset|split|images)$", "", name))


def _class_of(name: str) -> Label | None:
    """Of a folder that holds patients. A number before its name, as in "0_normal", only orders it."""
    return None if _has_digit(name := re.sub(r"^\d{1,2}[\W_]", "", name)) else labels.of_words(name)


def _has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))


def numbered_class(name: str) -> Label | None:
    return labels.of_words(found[1]) if (found := _NUMBERED_CLASS.fullmatch(name)) else None


def _holds_id(name: str, folders: tuple[str, ...]) -> bool:
    return any(map(_CODE.fullmatch, folders[folders.index(name) + 1 :]))


def _is_neutral(name: str) -> bool:
    return bool(_split_of(name) or _NEUTRAL.fullmatch(name) or VISIT.fullmatch(name))


class _Tree:
    """A source's folders in lower case, from the source's own down."""

    def __init__(self, paths: Sequence[Location]) -> None:
        self.children: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for folders in (every := {folders for folders, _ in paths}):
            for depth, name in enumerate(folders):
                self.children[folders[:depth]].add(name)
        self.shared = shared_depth(every)
        names = {name for own in self.children.values() for name in own}
        self.classes = {name: label for name in names if (label := _class_of(name))}
        # A folder that holds one scan alone, and names no patient below it, may be that patient's.
        counts = Counter(name for folders, _ in paths for name in folders)
        lone = {
            n for folders, stem in paths if not stem for n in folders if counts[n] == 1 and not _holds_id(n, folders)
        }
        if "good" in lone:
            del self.classes["good"]
        # A folder beside a class is a class too, and so is its like in another split.
        self.unclear: dict[str, str] = {}
        if any(map(_MARKER.fullmatch, names)):
            self.classes = {n: label for n, label in self.classes.items() if not re.fullmatch(r"(neg|pos)\w*", n)}
        numbered = [own for own in self.children.values() if "0" in own and all(len(name) == 1 for name in own)]
        # Patients are not numbered from 0 in each split.
        if numbered[1:] and any(map(_split_of, names)):
            self.unclear |= {name: "0" for own in numbered for name in own - {"0"}}
        for own in list(self.children.values()):
            if known := sorted(n for n in own if self.classes.get(n, "unknown") != "unknown" and n != "control"):
                for name in (n for n in own - self.classes.keys() if not _is_neutral(n) and not numbered_class(n)):
                    if not name.isdecimal() and (label := labels.of_cell(name)):
                        self.classes[name] = label
                    elif _GRADE.fullmatch(name) or not (_has_digit(name) or name in lone):
                        self.unclear[name] = known[0]
        self.has_inner_classes = any(self._classes_in(folders, self.shared) for folders in every)
        self.below_classes: dict[tuple[str, ...], set[str]] = defaultdict(set)
        for folders, stem in paths:
            if depth := next((n for n, name in enumerate(folders) if n and name in self.classes), 0):
                self.below_classes[folders[:depth]].add((*folders, stem)[depth + 1])
        #: Whether folders of classes lie inside patients' folders, and not inside a few sites'.
        self.patients_come_first = len(self.below_classes) >= max(map(len, self.below_classes.values()), default=0)
        self.of_folders = cache(self._of_folders)

    def _classes_in(self, folders: tuple[str, ...], first: int) -> dict[str, Label]:
        found = {}
        for depth, name in list(enumerate(folders))[first:]:
            # Inside a patient's folder, a control is a later visit.
            is_visit = name == "control" and self.children[folders[:depth]] & self.classes.keys() == {name}
            if is_visit and any(map(_has_digit, folders[1:depth])):
                continue
            if label := self.classes.get(name) or numbered_class(name):
                found[name] = label
        return found

    def _patients(self, folders: tuple[str, ...]) -> tuple[str | None, str | None]:
        """The one that counts before a file's name does, and the one that counts after."""
        marks = [n + 1 for n, name in enumerate(folders) if _split_of(name)]
        classes = [n + 1 for n, name in enumerate(folders) if name in self.classes or name in self.unclear]
        # A source of one patient shares that patient's folder too.
        wrappers = self.shared - (self.shared > 1 and bool(_CODE.fullmatch(folders[self.shared - 1])))

        def first_from(depth: int) -> str | None:
            names = [n for n in folders[depth:] if not (_is_neutral(n) or n in self.classes or n in self.unclear)]
            if any(_has_digit(name) and not MAYBE_VISIT.fullmatch(name) for name in names):
                names = [name for name in names if not MAYBE_VISIT.fullmatch(name)]
            names = names[
                bool(names[1:] and re.fullmatch(r"(19|20)\d\d", names[0]) and _OWN_CODE.fullmatch(names[1])) :
            ]
            own = next(filter(_has_digit, names), "")
            return (
                own
                if _ID.fullmatch(own) or _OWN_CODE.fullmatch(own) or numbered_class(own)
                else next(iter(names), None)
            )

        outer = first_from(marks[0] if marks else wrappers)
        if outer and (self.patients_come_first or _ID.fullmatch(outer)):
            return outer, None
        return first_from(max([*marks[:1], *classes], default=wrappers)), outer

    def _of_folders(self, folders: tuple[str, ...]) -> tuple[Place, str | None]:
        split = next(filter(None, map(_split_of, (*folders[1:], folders[0]))), None)
        # A data set may be named after a disease, and hold normal scans too.
        found = self._classes_in(folders, self.shared if self.has_inner_classes else max(0, self.shared - 2))
        (patient, fallback), question = self._patients(folders), None
        patient = next(filter(None, map(standard_id, folders)), patient)
        name = next(reversed(found), None)
        if word := next((own for own in folders[1:] if own in self.unclear), None):
            name, question = word, f"The folder '{word}' lies beside '{self.unclear[word]}', and names no known class."
        elif {"normal", "lesions"} <= set(found.values()):
            question = f"The folders {' and '.join(map(repr, found))} give the scans inside both of them two classes."
        label = "unknown" if question or not name else found[name]
        return Place(split, name, label, patient, question), fallback


_of_word, _of_class_word = lru_cache(labels.of_cell), lru_cache(_class_of)


def _by_name(place: Place, stem: str, is_settled: bool) -> Place:
    """With what a file's name says of its class. It `is_settled` where its own folder has said."""
    if (named := _CLASS_PATIENT_NUMBER.fullmatch(stem)) and len(named[1]) > 1 and (label := _of_word(named[1])):
        # A scan that was moved to another class's folder keeps its old name.
        return (
            replace(place, patient=named[2])
            if is_settled
            else Place(place.split, named[1], label, named[2], place.question)
        )
    word = re.sub(r"^[\d\W_]+|[\d\W_]+$", "", stem)
    if word == stem or (label := _of_class_word(word)) not in ("normal", "lesions") or place.question:
        return place
    if not place.class_name:
        return replace(place, class_name=word, label=label)
    question = f"Files that are named '{word}' lie in the folder '{place.class_name}', which gives another class."
    return replace(place, label="unknown", question=question) if place.label not in (label, "unknown") else place


def places(top: str, paths: Sequence[Location], are_volumes: bool = False) -> list[Place]:
    """`paths` lie below a folder called `top`. Unless they `are_volumes`, a second number in a name counts slices."""
    lower = [(tuple(name.casefold() for name in (top, *folders)), stem.casefold()) for folders, stem in paths]
    tree, found = _Tree(lower), []
    for folders, stem in lower:
        place, fallback = tree.of_folders(folders)
        stem, is_dated = _LEADING_DATE.subn("", stem)
        in_name = stem if is_dated else None
        if leading := _LEADING_ID.match(stem):
            second = are_volumes and _SECOND_NUMBER.match(stem, leading.end())
            in_name = leading[1] + (second[0] if second else "")
        # As in "siteA/p1_PET".
        if place.patient and not _has_digit(place.patient) and (own := _ID.fullmatch(stem)):
            place = replace(place, patient=in_name or own[0])
        place = replace(place, patient=standard_id(stem) or place.patient or in_name or fallback)
        name = place.class_name
        found.append(_by_name(place, stem, bool(name and (name not in folders[: tree.shared] or folders[-1] == name))))
    return found
