"""Scores studies with a trained model. Ranks divide the cases, and a rerun does only the missing ones."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from dist_ad.config.layers import build, flatten, parse_overrides
from dist_ad.config.pet import DetectOptions, Growing, Sampling
from dist_ad.data.results import conclude, unfinished
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import ahead, helpers
from dist_ad.errors import UserError, raise_for_failed_cases
from dist_ad.files import array_digest
from dist_ad.imaging.volume import Volume
from dist_ad.models.description import read_kind
from dist_ad.models.runtime import Device
from dist_ad.pet.cohort import check_tracer
from dist_ad.pet.detector import detector_class
from dist_ad.pet.findings import find
from dist_ad.pet.lesion_slices import lesion_slices
from dist_ad.pet.model import Maps, PetModel
from dist_ad.pet.overview import overview_png
from dist_ad.pet.results import OVERVIEW, SLICES, Results
from dist_ad.pet.scan import Scan, Study
from dist_ad.progress import Progress

log = logging.getLogger(__name__)

T = TypeVar("T")


def examine_studies(
    title: str,
    detector: PetModel,
    sampling: Sampling,
    device: Device,
    studies: Sequence[Study],
    is_done: Callable[[Study], bool],
    save: Callable[[Study, Scan, Maps], None],
    tracer: str | None = None,
) -> dict[str, str]:
    """Examine and save each study that is not done. Every rank gets the cause of each failure, by case."""
    ranks = world.current()
    missing, failures = unfinished(studies, is_done, ranks)
    # With too few scans to go round, the ranks work on each together.
    team, mine = (ranks, missing) if len(missing) < ranks.size else (world.ALONE, ranks.share(missing))
    if missing and team.size > 1:
        log.info(f"{title}: {team.size} ranks share each scan")

    def attempt(study: Study, step: Callable[[], T]) -> T | None:
        try:
            return step()
        except UserError as error:
            failures[study.name] = str(error)
            return None

    def read(study: Study) -> Scan:
        return check_tracer(study.read(needs_mask=False), tracer)

    def finish(study: Study, scan: Scan | None, maps: Maps | None) -> None:
        if scan and maps and team.is_main:
            attempt(study, partial(save, study, scan, maps))
        progress.advance()

    # While the networks work on one scan, the next is read and the last is written.
    with Progress(title, len(mine), visible=ranks.is_main) as progress, helpers(1) as writer:
        writing = writer.submit(lambda: None)
        for study, reading in zip(mine, ahead(read, mine), strict=False):
            if any(team.gather(stop.requested.is_set())):
                break
            scan = attempt(study, reading.result)
            maps = attempt(study, partial(detector.examine, scan, sampling, device, team)) if scan else None
            writing.result()
            writing = writer.submit(finish, study, scan, maps)
        writing.result()
    return conclude(failures, progress.done < len(mine), ranks)


def _save(results: Results, threshold: float, growing: Growing, study: Study, scan: Scan, maps: Maps) -> None:
    found = find(scan, maps, threshold, growing)
    table = found.lesions
    for warning in found.warnings:
        log.warning(f"{study.name}: {warning}")
    result = {
        "case": study.name,
        "source": study.source,
        "stamp": study.stamp,
        "image": array_digest(scan.suv.voxels),
        "score": found.score,
        "flagged": int(bool(table)),
        "lesions": len(table),
        "tumour_volume_ml": round(sum(row["volume_ml"] for row in table), 4),
        "tlg": round(sum(row["tlg"] for row in table), 4),
        "assessed_share": round(found.assessed_share, 4),
        "marked_share": maps.marked_share,
        "lesion_table": table,
        "notes": {**scan.notes, "warnings": found.warnings},
    }
    arrays = {"anomaly": maps.score, "mask": found.mask, "healed": maps.healed, "assessed": maps.assessed}
    volumes = {name: Volume(voxels, scan.suv.affine) for name, voxels in arrays.items()}
    pictures = {OVERVIEW: overview_png(scan, volumes, threshold)}
    pictures |= {SLICES: lesion_slices(volumes | {"suv": scan.suv}, table, threshold)} if table else {}
    results.write(result, volumes, pictures)


def load(model: Path, overrides: Sequence[str]) -> tuple[PetModel, dict[str, Any], DetectOptions]:
    """The model, its description, and its own options as the user has changed them."""
    detector, description = detector_class(read_kind(model)).load(model)
    own = flatten({"sampling": description["settings"].get("sampling", {}), "threshold": description["threshold"]})
    own["tracer"] = description.get("tracer")
    return detector, description, build(DetectOptions, own | parse_overrides(DetectOptions, overrides))


def detect(
    model: Path, studies: Sequence[Study], out: Path, overrides: Sequence[str] = (), run: Path | None = None
) -> Results:
    (detector, description, options), ranks = load(model, overrides), world.current()
    device, growing = Device.choose(options.runtime), detector.settings.growing
    if ranks.is_main:
        recipe = options.model_dump(mode="json", exclude={"runtime", "tracer"})
        Results.prepare(out, recipe | {"growing": description["settings"]["growing"], "model": description}, studies)
    ranks.barrier()
    results, sampling = Results(out), options.sampling
    each = f", {sampling.sequences}x{sampling.decodes} reconstructions each" * ("sampling" in description["settings"])
    log.info(f"detect: {len(studies)} case(s){each} ({device})")
    try:
        failures = examine_studies(
            "detect",
            detector.ready(device, run),
            sampling,
            device,
            studies,
            results.is_done,
            lambda study, scan, maps: _save(results, options.threshold, growing, study, scan, maps),
            options.tracer,
        )
    finally:
        if ranks.is_main:
            results.write_scores(studies)
    raise_for_failed_cases(failures)
    return results
