"""Which of a source's B-scans a job trains, validates and tests on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dist_ad.data.splits import Cohort, Reasons
from dist_ad.errors import UserError, log

if TYPE_CHECKING:
    from dist_ad.oct.scan import OctCase


class OctCohort(Cohort["OctCase"]):
    training_sees_patients = True

    def divide(self, cases: Sequence["OctCase"], dropped: Reasons | None = None) -> dict[str, list["OctCase"]]:
        """Training keeps the normal scans alone."""
        splits = super().divide(cases, dropped)
        if len({case.patient for case in cases}) == len(cases) and not any(case.split for case in cases):
            log.warning("Each scan is taken to be of another patient. If not so, give the patients in a manifest.")
        labels = {case.label for case in splits["train"]}
        if labels == {"unknown"}:
            log.warning("No training scan has a class or a mask, so all are taken to be normal.")
            return splits
        normal = [case for case in splits["train"] if case.label == "normal"]
        if not normal:
            raise UserError("No training scan is known to be normal. Put such scans in a folder named 'normal'.")
        if others := len(splits["train"]) - len(normal):
            log.info(f"shard: {others} scan(s) are left out of training, as they are not known to be normal")
        held_out = {case.label for case in splits["val"]}
        if "lesions" in held_out and "normal" not in held_out:
            raise UserError("Calibration needs normal validation scans. Add some, or raise data.val_share.")
        return splits | {"train": normal}
