"""The stage graphs of the OCT jobs. Building them imports no torch."""

from functools import partial

from dist_ad.config.oct import BaselineJob, FeaturesJob, OctJob, VqganJob
from dist_ad.models.description import WEIGHTS
from dist_ad.stage import Stage
from dist_ad.train.planning import Planning
from dist_ad.train.pretrained import backbone_weights, lpips_weights

PREPARING, TRAINING, FINDING = (f"dist_ad.oct.stages.{name}" for name in ("preparing", "training", "finding"))
VIEWS = ("resample/train", "resample/val")


def _check_source(job: OctJob) -> None:
    from dist_ad.oct.cohort import check_source

    check_source(job.data)


def _vqgan(job: VqganJob, planning: Planning) -> list[Stage]:
    uses_lpips = job.vqgan.loss.lpips > 0
    settings = planning.settings("seed", "init_from", "vqgan", *["lpips"] * uses_lpips)
    check = partial(lpips_weights, job.lpips.network, job.lpips.weights) if uses_lpips else None
    batch_size = job.vqgan.training.batch_size
    return [Stage("vqgan", f"{TRAINING}:vqgan", settings, VIEWS, parallel=True, batch_size=batch_size, check=check)]


def _features(job: FeaturesJob, planning: Planning) -> list[Stage]:
    check, backbone = partial(backbone_weights, job.backbone.network, job.backbone.weights), f"backbone/{WEIGHTS}"
    return [
        Stage("backbone", f"{TRAINING}:backbone", planning.settings("backbone"), check=check),
        Stage(
            "memory",
            f"{TRAINING}:memory",
            planning.settings("seed", "memory"),
            ("resample/train", backbone),
            uses_device=True,
        ),
        Stage(
            "outline",
            f"{TRAINING}:outline",
            planning.settings("seed", "init_from", "outline"),
            (*VIEWS, backbone),
            parallel=True,
            batch_size=job.outline.training.batch_size,
        ),
    ]


def _baseline(job: BaselineJob, planning: Planning) -> list[Stage]:
    settings, batch_size = (
        planning.settings("seed", "init_from", "method", "baseline"),
        job.baseline.training.batch_size,
    )
    return [Stage("baseline", f"{TRAINING}:baseline", settings, VIEWS, parallel=True, batch_size=batch_size)]


def stages(job: VqganJob | FeaturesJob | BaselineJob) -> list[Stage]:
    """In an order that can be run."""
    planning = Planning(job)
    view = {} if isinstance(job, FeaturesJob) else {"side": job.side}
    if isinstance(job, BaselineJob):
        networks = _baseline(job, planning)
    else:
        networks = _vqgan(job, planning) if isinstance(job, VqganJob) else _features(job, planning)
    ending = planning.reporting(PREPARING, FINDING)
    if isinstance(job, VqganJob) and job.embed:
        needs = next(stage.needs for stage in ending if stage.name == "detect")
        ending.append(Stage("embed", f"{FINDING}:embed", {}, needs, ("embedding.json",), uses_device=True))
    calibrating = planning.settings("calibration", detector=job.detector.model_dump(mode="json"), about=planning.about)
    listings, weights = ("shard/train.json", "shard/val.json"), [f"{stage.name}/{WEIGHTS}" for stage in networks]
    return [
        *planning.sharding(PREPARING, {"modality": "oct"}, partial(_check_source, job)),
        Stage("resample", f"{PREPARING}:resample", view, listings, parallel=True),
        *networks,
        Stage("calibrate", f"{FINDING}:calibrate", calibrating, (*listings, *weights), ("model",), uses_device=True),
        *ending,
    ]
