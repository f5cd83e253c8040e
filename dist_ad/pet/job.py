"""The stage graphs of the two PET/CT jobs. Building them imports no torch."""

from functools import partial
from typing import Any

from dist_ad.config.pet import BaselineJob, PetJob, PetJobSettings
from dist_ad.models.description import WEIGHTS
from dist_ad.stage import Stage
from dist_ad.train.planning import Planning
from dist_ad.train.pretrained import lpips_weights

PREPARING, TOKENISING, TRAINING, FINDING = (
    f"dist_ad.pet.stages.{name}" for name in ("preparing", "tokenising", "training", "finding")
)
LISTINGS = ("shard/train.json", "shard/val.json")
ATLAS = f"atlas/{WEIGHTS}"
#: What the training images depend on.
IMAGES = ("seed", "field_of_view", "intensity", "augmentation")
#: The stages that make a model's networks, their weights' files, and the settings that its maps depend on.
Networks = tuple[list[Stage], list[str], dict[str, Any]]


def _check_source(job: PetJobSettings) -> None:
    from dist_ad.pet.cohort import check_source

    check_source(job)


def _performer(job: PetJob, planning: Planning, volumes: tuple[str, ...]) -> Networks:
    settings, graph = planning.settings, []
    for modality, vqgan in job.vqgans.items():
        name, uses_lpips = f"{modality}_vqgan", vqgan.loss.lpips > 0
        own = settings(*IMAGES, "init_from", name, *["lpips"] * uses_lpips)
        check = partial(lpips_weights, job.lpips.network, job.lpips.weights) if uses_lpips else None
        batch_size = vqgan.training.batch_size
        graph.append(Stage(name, f"{TRAINING}:vqgan", own, volumes, parallel=True, batch_size=batch_size, check=check))
    vqgans = [f"{stage.name}/{WEIGHTS}" for stage in graph]
    tokenising = settings(*IMAGES, augmentations=job.performer.augmentations)
    codes = [vqgan.network.codebook.codes for vqgan in job.vqgans.values()]
    learning = settings("seed", "init_from", "performer", shape=job.field_of_view.shape, codes=codes)
    tokens, batch_size = ["tokenise/train", "tokenise/val"], job.performer.training.batch_size
    graph.append(Stage("tokenise", f"{TOKENISING}:tokenise", tokenising, (*volumes, *vqgans), parallel=True))
    if job.suspects.enabled or job.score.atlas_weight:
        graph.insert(0, Stage("atlas", f"{TRAINING}:atlas", {"ceiling": job.intensity.suv_ceiling}, volumes[:1]))
    if job.suspects.enabled:
        own = tokenising | settings("suspects", stride=job.pet_vqgan.network.stride)
        graph.append(Stage("suspects", f"{TOKENISING}:suspects", own, (*volumes, ATLAS), parallel=True))
        tokens.append("suspects/train")
    graph.append(
        Stage("performer", f"{TRAINING}:performer", learning, (*tokens,), parallel=True, batch_size=batch_size)
    )
    scoring = settings("sampling", "score", network=planning.every["performer"]["network"])
    scoring |= {"share_of_peak": job.growing.share_of_peak, "peak": job.growing.peak} if job.score.outline_mm else {}
    return graph, [*[ATLAS] * bool(job.score.atlas_weight), *vqgans, f"performer/{WEIGHTS}"], scoring


def _baseline(job: BaselineJob, planning: Planning, volumes: tuple[str, ...]) -> Networks:
    if job.method == "z_score":
        own, batch_size = planning.settings("method", "intensity"), None
    else:
        own = planning.settings("method", *IMAGES, "init_from", "baseline")
        batch_size = job.baseline.training.batch_size
    stage = Stage("baseline", f"{TRAINING}:baseline", own, volumes, parallel=True, batch_size=batch_size)
    return [stage], [f"baseline/{WEIGHTS}"], planning.settings("method")


def stages(job: PetJob | BaselineJob) -> list[Stage]:
    """In an order that can be run."""
    planning = Planning(job)
    settings, space = planning.settings, []
    splitting = {"normal_only": job.data.normal_only, "needs_ct": job.use_ct, "tracer": job.data.tracer}
    graph = planning.sharding(PREPARING, splitting, partial(_check_source, job))
    if planning.every["field_of_view"].pop("registration") == "affine":
        learning = settings("field_of_view", "init_from", use_ct=job.use_ct)
        graph.append(Stage("template", f"{PREPARING}:template", learning, LISTINGS[:1]))
        space = [f"template/{WEIGHTS}"]
    graph.append(Stage("resample", f"{PREPARING}:resample", settings("field_of_view"), (*LISTINGS, *space)))

    volumes = ("resample/train", "resample/val", *space)
    making, weights, own = (
        _performer(job, planning, volumes) if isinstance(job, PetJob) else _baseline(job, planning, volumes)
    )
    networks, scoring = (*space, *weights), settings("field_of_view", "intensity") | own
    calibrating = scoring | settings("growing", "calibration", tracer=job.data.tracer, about=planning.about)
    return [
        *graph,
        *making,
        Stage("sample", f"{FINDING}:sample", scoring, ("shard/val.json", *networks), parallel=True),
        Stage("calibrate", f"{FINDING}:calibrate", calibrating, (*LISTINGS, "sample/maps", *networks), ("model",)),
        *planning.reporting(PREPARING, FINDING, needs_ct=job.use_ct, tracer=job.data.tracer),
    ]
