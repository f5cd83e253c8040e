"""The stages that use the trained networks: calibrate, detect, evaluate, report and embed."""

from functools import partial

from dist_ad.errors import refuse_or_skip
from dist_ad.evaluation.publish import publish_metrics
from dist_ad.files import read_json, write_json
from dist_ad.models.runtime import Device
from dist_ad.oct import calibrate as calibration
from dist_ad.oct import detect as detection
from dist_ad.oct import evaluate as evaluation
from dist_ad.oct.detector import VqganDetector, detector_class
from dist_ad.oct.embedding import embedding
from dist_ad.oct.report import write_report
from dist_ad.oct.results import Results
from dist_ad.oct.stages.preparing import Context, open_split


def calibrate(context: Context) -> None:
    job, entries = context.settings, open_split(context.inputs["shard/val.json"])
    detector, origin = detector_class(job.job).assemble(context), f"the val split of {job.data.origin}"
    thresholds = calibration.calibrate(detector, entries, job.calibration, Device.choose(job.runtime), origin)
    count = len(read_json(context.inputs["shard/train.json"])["cases"])
    detector.save(context.out / "model", {"trained_on": job.trained_on(count)} | thresholds)


def detect(context: Context) -> None:
    model, entries = context.inputs["calibrate/model"], open_split(context.tested)
    on_failures = partial(refuse_or_skip, total=len(entries), may_skip=context.settings.data.skip_bad_cases)
    detection.detect(model, entries, context.out / "detections", context.settings.runtime.as_overrides(), on_failures)


def evaluate(context: Context) -> None:
    results, entries = Results(context.inputs["detect/detections"]), open_split(context.tested)
    publish_metrics(context, evaluation.evaluate(results, entries), evaluation.TITLES)


def report(context: Context) -> None:
    metrics = read_json(context.inputs["evaluate/metrics.json"])
    write_report(context.out / "report.html", Results(context.inputs["detect/detections"]), metrics)


def embed(context: Context) -> None:
    detector, device = VqganDetector.load(context.inputs["calibrate/model"])[0], Device.choose(context.settings.runtime)
    write_json(context.out / "embedding.json", embedding(detector, open_split(context.tested), device))
