"""Scores B-scans with a trained model. Ranks divide the scans, and a rerun does only the missing ones."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dist_ad.config.layers import build, parse_overrides
from dist_ad.config.oct import DetectOptions
from dist_ad.data.results import conclude, unfinished
from dist_ad.distributed import world
from dist_ad.errors import raise_for_failed_cases
from dist_ad.models.description import read_kind
from dist_ad.models.runtime import Device
from dist_ad.oct.detector import Detector, detector_class
from dist_ad.oct.examine import BATCH, examine
from dist_ad.oct.results import Results
from dist_ad.oct.scan import Entry
from dist_ad.progress import Progress

log = logging.getLogger(__name__)


def load(model: Path, overrides: Sequence[str]) -> tuple[Detector, dict[str, Any], DetectOptions]:
    """The model, its description, and its own options as the user has changed them."""
    detector, description = detector_class(read_kind(model)).load(model)
    own = {key: description[key] for key in ("threshold", "pixel_threshold")}
    return detector, description, build(DetectOptions, own | parse_overrides(DetectOptions, overrides))


def detect(
    model: Path,
    entries: Sequence[Entry],
    out: Path,
    overrides: Sequence[str] = (),
    on_failures: Callable[[dict[str, str]], None] = raise_for_failed_cases,
) -> Results:
    (detector, description, options), ranks = load(model, overrides), world.current()
    if ranks.is_main:
        Results.prepare(out, options.model_dump(mode="json", exclude={"runtime"}) | {"model": description}, entries)
    ranks.barrier()
    results, device = Results(out), Device.choose(options.runtime)
    log.info(f"detect: {len(entries)} B-scan(s) ({device})")
    missing, failures = unfinished(entries, results.is_done, ranks)
    # Whole batches in a row: a volume is then read by few ranks, and rounding does not depend on their number.
    span = ranks.spans(-(-len(missing) // BATCH))[ranks.rank]
    mine = missing[span.start * BATCH : span.stop * BATCH]
    try:
        with Progress("detect", len(mine), visible=ranks.is_main) as progress:
            failures |= examine(
                device.prepare(detector),
                mine,
                device,
                lambda entry, scan, finding: results.write(entry, scan, finding.score, finding.map),
                progress,
            )
        failures = conclude(failures, progress.done < len(mine), ranks)
    finally:
        if ranks.is_main:
            results.write_scores(entries)
    on_failures(failures)
    return results
