"""The stage graph of the PET/CT job. Building it imports no torch."""

from functools import partial
from pathlib import Path
from typing import Any

from dist_ad.config.load import flatten
from dist_ad.config.pet import PHANTOMS, PetJob
from dist_ad.errors import UserError
from dist_ad.files import digest_path, stamp, walk
from dist_ad.models.description import read_description
from dist_ad.stage import Stage
from dist_ad.train.pretrained import lpips_weights

PREPARING, TRAINING, FINDING = (f"dist_ad.pet.stages.{name}" for name in ("preparing", "training", "finding"))

#: The endings of the settings that decide the shapes of the weights.
SHAPING = (
    *(".shape", ".widths", ".residual_blocks", ".codes", ".dimension", ".layers", ".heads", ".width", ".head_size"),
    *(".feed_forward_ratio", ".features", ".use_ct", ".local_ct"),
)


def _source_stamp(job: PetJob) -> str:
    source = Path(job.data.source)
    if not source.is_dir():
        raise UserError(
            f"data.source: there is no folder {source}. Set data.source= to a folder of scans or a store, "
            f"or to '{PHANTOMS}' for synthetic ones."
        )
    if Path(job.run_dir).resolve().is_relative_to(source.resolve()):
        raise UserError(f"run_dir lies inside data.source ({source}). Choose a folder outside it.")
    files = [file for _, own in walk(source) for file in own]
    if not files:
        raise UserError(f"data.source: {source} holds no files.")
    return stamp(files)


def _initial_weights(job: PetJob) -> str | None:
    if job.init_from is None:
        return None
    model = Path(job.init_from)
    if model.resolve() == Path(job.run_dir, "model").resolve():
        raise UserError("init_from is this run's own model, which the run would replace. Give another run_dir.")
    description = read_description(model, job.job)
    theirs = flatten(description["settings"])
    for key, value in flatten(job.detector.model_dump(mode="json")).items():
        if key.endswith(SHAPING) and theirs.get(key) != value:
            raise UserError(f"init_from: the model's {key} is {theirs.get(key)}, and this job's is {value}.")
    return str(description["weights_digest"])


def _check_source(job: PetJob) -> None:
    from dist_ad.pet.cohort import check_source

    check_source(job)


def stages(job: PetJob) -> list[Stage]:
    """In an order that can be run."""
    every = job.model_dump(mode="json")
    for section in ("pet_vqgan", "ct_vqgan", "performer"):
        # It changes memory and not the result, so work carries over when it is lowered.
        del every[section]["training"]["micro_batch_size"]
    if job.lpips.weights:
        every["lpips"]["weights"] = digest_path(lpips_weights(job.lpips.network, job.lpips.weights))
    every["init_from"] = _initial_weights(job)

    def settings(*keys: str, **more: Any) -> dict[str, Any]:
        return {key: every[key] for key in keys} | more

    splitting = {key: every["data"][key] for key in ("normal_only", "val_share", "test_share", "skip_bad_cases")}
    splitting["needs_ct"] = job.performer.network.use_ct
    if job.data.source == PHANTOMS:
        graph = [
            Stage("phantoms", f"{PREPARING}:phantoms", every["data"]["phantoms"]),
            Stage("shard", f"{PREPARING}:shard", splitting, ("phantoms/scans",)),
        ]
    else:
        splitting["source"] = _source_stamp(job)
        graph = [Stage("shard", f"{PREPARING}:shard", splitting, check=partial(_check_source, job))]
    graph.append(
        Stage("resample", f"{PREPARING}:resample", settings("field_of_view"), ("shard/train.json", "shard/val.json"))
    )

    volumes = ("resample/train", "resample/val")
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

    networks = (*vqgans, "performer/weights.safetensors")
    tokenising = settings(*common, augmentations=job.performer.augmentations)
    scoring = settings("field_of_view", "intensity", "sampling", "score", network=every["performer"]["network"])
    about = {"data": job.data.source, "size": job.size, "method": job.method}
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
            scoring | settings("growing", "calibration", about=about),
            ("shard/train.json", "shard/val.json", "sample/maps", *networks),
            publishes=("model",),
        ),
        Stage(
            "detect", f"{FINDING}:detect", {}, ("shard/test.json", "calibrate/model"), ("detections",), parallel=True
        ),
        Stage("evaluate", f"{FINDING}:evaluate", {}, ("shard/test.json", "detect/detections"), ("metrics.json",)),
        Stage("report", f"{FINDING}:report", {}, ("detect/detections", "evaluate/metrics.json"), ("report.html",)),
    ]
