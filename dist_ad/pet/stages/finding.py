"""The stages that use the trained networks: sample, calibrate, detect, evaluate and report."""

import logging
from collections.abc import Iterator

import numpy as np

from dist_ad import __version__
from dist_ad.config.pet import PHANTOMS, PetJob
from dist_ad.data.splits import Label
from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed import stop, world
from dist_ad.errors import raise_for_failed_cases
from dist_ad.files import read_json, write_json
from dist_ad.models.description import WEIGHTS
from dist_ad.models.folder import load_weights, save_model
from dist_ad.models.runtime import Device
from dist_ad.pet import calibrate as calibration
from dist_ad.pet import detect as detection
from dist_ad.pet import evaluate as evaluation
from dist_ad.pet.detector import KIND, Detector, Maps
from dist_ad.pet.report import write_report
from dist_ad.pet.results import Results
from dist_ad.pet.scan import Scan, Study
from dist_ad.pet.stages.preparing import Context, open_split
from dist_ad.train.board import Board

log = logging.getLogger(__name__)

MAPS = "anomaly maps"


def _assemble(context: Context) -> Detector:
    detector = Detector(context.settings.detector)
    for name, network in detector.named_children():
        load_weights(network, context.inputs[f"{name}/{WEIGHTS}"])
    return detector


def _studies(context: Context, split: str) -> list[Study]:
    scans, names = open_split(context.inputs[f"shard/{split}.json"])
    return [scans.study(name) for name in names]


def _origin(job: PetJob) -> str:
    return "synthetic phantoms" if job.data.source == PHANTOMS else job.data.source


def sample(context: Context) -> None:
    """Score the validation scans. It is apart from `calibrate`, so that a new rule costs no new sampling."""
    job, ranks = context.settings, world.current()
    if ranks.is_main:
        VolumeStore.open_or_create(context.out / "maps", MAPS)
    ranks.barrier()
    store, device = VolumeStore(context.out / "maps", MAPS), Device.choose(job.runtime)

    def save(study: Study, _: Scan, maps: Maps) -> None:
        arrays = {"score": maps.score, "healed": maps.healed, "assessed": maps.assessed}
        store.write(study.name, arrays, {"marked_share": maps.marked_share})

    detector, studies = device.prepare(_assemble(context)), _studies(context, "val")
    raise_for_failed_cases(
        detection.examine_studies("sample", detector, job.sampling, device, studies, lambda s: s.name in store, save)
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
    count = len(read_json(context.inputs["shard/train.json"])["cases"])
    description = {
        "dist_ad": __version__,
        "trained_on": f"{count} scans from {_origin(job)}, at size={job.size} and method={job.method}",
        "threshold": threshold,
        "calibration": how,
        "settings": job.detector.model_dump(mode="json"),
    }
    save_model(context.out / "model", KIND, _assemble(context), description)


def detect(context: Context) -> None:
    runtime = [f"runtime.{key}={value}" for key, value in context.settings.runtime]
    detection.detect(context.inputs["calibrate/model"], _studies(context, "test"), context.out / "detections", runtime)


def evaluate(context: Context) -> None:
    split = read_json(context.inputs["shard/test.json"])["split"]
    metrics = evaluation.evaluate(Results(context.inputs["detect/detections"]), _studies(context, "test"))
    write_json(context.out / "metrics.json", {"data": f"the {split} split of {_origin(context.settings)}"} | metrics)
    for title, value in evaluation.summary(metrics).items():
        log.info(f"evaluate: {value}  {title}")
    with Board(context.tensorboard, world.current()) as board:
        board.write(0, {f"{split}/{key}": metrics[key] for key in evaluation.TITLES if metrics[key] is not None})


def report(context: Context) -> None:
    metrics = read_json(context.inputs["evaluate/metrics.json"])
    write_report(context.out / "report.html", Results(context.inputs["detect/detections"]), metrics)
