"""The stages that use the trained networks: sample, calibrate, detect, evaluate and report."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dist_ad.config.pet import Sampling
from dist_ad.data.splits import Label
from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed import stop, world
from dist_ad.errors import raise_for_failed_cases
from dist_ad.evaluation.publish import publish_metrics
from dist_ad.files import read_json, remove_drafts
from dist_ad.models.runtime import Device
from dist_ad.pet import calibrate as calibration
from dist_ad.pet import detect as detection
from dist_ad.pet import evaluate as evaluation
from dist_ad.pet.cohort import model_tracer
from dist_ad.pet.detector import detector_class
from dist_ad.pet.model import Maps
from dist_ad.pet.report import write_report
from dist_ad.pet.results import Results
from dist_ad.pet.scan import Scan, Study
from dist_ad.pet.stages.preparing import Context, open_split
from dist_ad.train.board import Board

log = logging.getLogger(__name__)

MAPS = "anomaly maps"


def _studies(listing: Path) -> list[Study]:
    scans, names = open_split(listing)
    return [scans.study(name) for name in names]


def sample(context: Context) -> None:
    """Score the validation scans. It is apart from `calibrate`, so that a new rule costs no new sampling."""
    job, ranks = context.settings, world.current()
    if ranks.is_main:
        remove_drafts(VolumeStore.open_or_create(context.out / "maps", MAPS).root)
    ranks.barrier()
    store, device = VolumeStore(context.out / "maps", MAPS), Device.choose(job.runtime)

    def save(study: Study, _: Scan, maps: Maps) -> None:
        arrays = {"score": maps.score, "healed": maps.healed, "assessed": maps.assessed}
        store.write(study.name, arrays, {"marked_share": maps.marked_share})

    detector, studies = (
        detector_class(job.job).assemble(context).ready(device, context.shared),
        _studies(context.inputs["shard/val.json"]),
    )
    sampling = getattr(job, "sampling", Sampling())
    raise_for_failed_cases(
        detection.examine_studies("sample", detector, sampling, device, studies, lambda s: s.name in store, save)
    )
    with Board(context.tensorboard, ranks) as board:
        for number, name in enumerate(store.cases()):
            board.write(number, {"tokens/marked_share_by_case": store.record(name)["marked_share"]})


def calibrate(context: Context) -> None:
    job = context.settings
    scans, names = open_split(context.inputs["shard/val.json"])
    store = VolumeStore(context.inputs["sample/maps"], MAPS)

    def cases() -> Iterator[tuple[Label, Scan, Maps]]:
        for name in stop.between(names):
            arrays: list[np.ndarray] = [store.read(name, array) for array in ("score", "healed", "assessed")]
            score, healed, assessed = arrays
            yield (
                scans.case(name).label,
                scans.scan(name),
                Maps(score, healed, assessed, store.record(name)["marked_share"]),
            )

    rule = calibration.choose_rule(job.calibration, [scans.case(name).label for name in names])
    threshold, how = calibration.calibrate(rule, cases(), job.calibration, job.growing)
    log.info(f"calibrate: threshold {threshold:.2f}, by the rule '{rule}' on {how['scans']} validation scans")
    trained = open_split(context.inputs["shard/train.json"])[1]
    tracer = model_tracer(job.data.tracer, map(scans.tracer, trained))
    description = {
        "trained_on": job.trained_on(len(trained)),
        "tracer": tracer,
        "threshold": threshold,
        "calibration": how,
    }
    detector_class(job.job).assemble(context).save(context.out / "model", description)


def detect(context: Context) -> None:
    model, out = context.inputs["calibrate/model"], context.out / "detections"
    detection.detect(model, _studies(context.tested), out, context.settings.runtime.as_overrides(), context.shared)


def evaluate(context: Context) -> None:
    metrics = evaluation.evaluate(Results(context.inputs["detect/detections"]), _studies(context.tested))
    publish_metrics(context, metrics, evaluation.TITLES)


def report(context: Context) -> None:
    metrics = read_json(context.inputs["evaluate/metrics.json"])
    write_report(context.out / "report.html", Results(context.inputs["detect/detections"]), metrics)
