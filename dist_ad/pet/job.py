"""The stage graph of the PET/CT job. Building it imports no torch."""

from functools import partial

from dist_ad.config.pet import PetJob
from dist_ad.stage import Stage
from dist_ad.train.planning import Planning, reporting
from dist_ad.train.pretrained import lpips_weights

PREPARING, TRAINING, FINDING = (f"dist_ad.pet.stages.{name}" for name in ("preparing", "training", "finding"))


def _check_source(job: PetJob) -> None:
    from dist_ad.pet.cohort import check_source

    check_source(job)


def stages(job: PetJob) -> list[Stage]:
    """In an order that can be run."""
    planning = Planning(job)
    every, settings = planning.every, planning.settings
    splitting = {
        "normal_only": job.data.normal_only,
        "needs_ct": job.performer.network.use_ct,
        "tracer": job.data.tracer,
    }
    graph = planning.sharding(PREPARING, splitting, partial(_check_source, job))
    listings, space = ("shard/train.json", "shard/val.json"), []
    if every["field_of_view"].pop("registration") == "affine":
        learning = settings("field_of_view", "init_from", use_ct=job.performer.network.use_ct)
        graph.append(Stage("template", f"{PREPARING}:template", learning, listings[:1]))
        space = ["template/weights.safetensors"]
    graph.append(Stage("resample", f"{PREPARING}:resample", settings("field_of_view"), (*listings, *space)))

    volumes = ("resample/train", "resample/val", *space)
    vqgans = tuple(f"{modality}_vqgan/weights.safetensors" for modality in job.vqgans)
    common = ("seed", "field_of_view", "intensity", "augmentation")
    for modality, vqgan in job.vqgans.items():
        name, uses_lpips = f"{modality}_vqgan", vqgan.loss.lpips > 0
        own = settings(*common, "init_from", name, *["lpips"] * uses_lpips)
        check = partial(lpips_weights, job.lpips.network, job.lpips.weights) if uses_lpips else None
        graph.append(
            Stage(
                name,
                f"{TRAINING}:vqgan",
                own,
                volumes,
                parallel=True,
                batch_size=vqgan.training.batch_size,
                check=check,
            )
        )

    networks = (*space, *vqgans, "performer/weights.safetensors")
    tokenising = settings(*common, augmentations=job.performer.augmentations)
    scoring = settings("field_of_view", "intensity", "sampling", "score", network=every["performer"]["network"])
    return [
        *graph,
        Stage("tokenise", f"{TRAINING}:tokenise", tokenising, (*volumes, *vqgans), parallel=True),
        Stage(
            "performer",
            f"{TRAINING}:performer",
            settings(
                "seed",
                "init_from",
                "performer",
                shape=job.field_of_view.shape,
                codes=[v.network.codebook.codes for v in job.vqgans.values()],
            ),
            ("tokenise/train", "tokenise/val"),
            parallel=True,
            batch_size=job.performer.training.batch_size,
        ),
        Stage("sample", f"{FINDING}:sample", scoring, ("shard/val.json", *networks), parallel=True),
        Stage(
            "calibrate",
            f"{FINDING}:calibrate",
            scoring | settings("growing", "calibration", tracer=job.data.tracer, about=planning.about),
            ("shard/train.json", "shard/val.json", "sample/maps", *networks),
            publishes=("model",),
        ),
        *reporting(FINDING),
    ]
