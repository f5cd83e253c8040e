"""Which of a source's scans a job can use, and in which split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dist_ad.data.case import Label
from dist_ad.data.splits import Cohort, Reasons
from dist_ad.errors import UserError
from dist_ad.pet.sources.tracers import tracer_name

if TYPE_CHECKING:
    from dist_ad.pet.scan import PetCase
    from dist_ad.pet.settings import PetData


def other_tracer(stated: str | None, expected: str | None, key: str) -> str | None:
    if stated and expected and stated != tracer_name(expected):
        return f"Its tracer is {stated}, and the model's is {expected}. If one is wrong, set {key}=, or use a manifest."
    return None


def as_outlined(label: Label, has_mask: bool) -> Label:
    """To training and calibration, a class of disease without a mask says no more than no class."""
    return "unknown" if label == "lesions" and not has_mask else label


def choose_rule(rule: str, labels: Iterable[Label]) -> str:
    """The `labels` are `as_outlined`."""
    known = set(labels)
    allowed = {"masks": "lesions" in known, "normal": "normal" in known, "unlabelled": True}
    if rule == "auto":
        return next(name for name, possible in allowed.items() if possible)
    if not allowed[rule]:
        needed = "with a lesion in its mask" if rule == "masks" else "that is known to be normal"
        raise UserError(f"calibration.rule={rule} needs a validation scan {needed}, and there is none.")
    return rule


@dataclass(frozen=True)
class PetCohort(Cohort["PetCase"]):
    data: "PetData"
    needs_ct: bool
    #: These only serve early messages: whether CT is used, the setting that does without, and calibration's rule.
    uses_ct: bool = field(compare=False)
    ct_switch: str | None = field(compare=False)
    rule: str = field(compare=False)

    @property
    def _without_ct(self) -> str:
        return f", or set {self.ct_switch}=false" if self.ct_switch else ""

    def _tracer(self, training: Sequence["PetCase"]) -> str:
        stated = Counter(case.tracer for case in training if case.tracer).most_common(1)
        return tracer_name(self.data.tracer) if self.data.tracer else stated[0][0] if stated else "FDG"

    def unsuitable(self, cases: Sequence["PetCase"], training: Sequence["PetCase"]) -> dict[str, str]:
        tracer, advice = self._tracer(training), self._without_ct
        causes = {case.name: f"It has no CT. Add it{advice}." for case in cases if self.needs_ct and not case.has_ct}
        return causes | {case.name: why for case in cases if (why := other_tracer(case.tracer, tracer, "data.tracer"))}

    def divide(self, cases: Sequence["PetCase"], dropped: Reasons | None = None) -> dict[str, list["PetCase"]]:
        splits = super().divide(cases, dropped)
        if not (kept := [case for case in splits["train"] if case.label == "normal" or not self.data.normal_only]):
            raise UserError(
                "data.normal_only is set, and no training scan is known to be normal. "
                "Give such scans an empty SEG.nii.gz, or put them in a folder named 'normal'."
            )
        choose_rule(self.rule, [as_outlined(case.label, case.has_mask) for case in splits["val"]])
        if self.uses_ct and 2 * (count := sum(case.has_ct for case in kept)) < len(kept):
            raise UserError(f"Only {count} of the {len(kept)} training scans have a CT. Add more{self._without_ct}.")
        return splits | {"train": kept}

    def describe(self, training: Sequence["PetCase"]) -> dict[str, Any]:
        return {"tracer": self._tracer(training)}
