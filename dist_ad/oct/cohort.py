"""Which of a source's B-scans a job trains, validates and tests on."""

import logging
from collections.abc import Sequence
from pathlib import Path

from dist_ad.config.common import Data
from dist_ad.data.splits import Case, assign_splits
from dist_ad.errors import UserError
from dist_ad.oct.store import find_cases

log = logging.getLogger(__name__)


def divide(cases: Sequence[Case], data: Data) -> dict[str, list[Case]]:
    """Training keeps the normal scans alone."""
    splits = assign_splits(cases, data.val_share, data.test_share)
    if len({case.patient for case in cases}) == len(cases) and not any(case.split for case in cases):
        log.warning("Each scan is taken to be of another patient. If that is not so, give the patients in a manifest.")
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
        raise UserError("No validation scan is normal, and calibration needs some. Add some, or raise data.val_share.")
    return splits | {"train": normal}


def check_source(data: Data) -> None:
    """All that can be told from names and headers, before a job is queued."""
    cases = [Case(e.name, e.patient, e.split, e.label, e.name) for e in find_cases(Path(data.source))]
    assign_splits(cases, data.val_share, data.test_share)
