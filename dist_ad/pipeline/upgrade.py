"""Brings what earlier releases wrote up to today's formats, as it is read. No other module knows an earlier format."""

from collections.abc import Callable
from typing import Any

from dist_ad.pipeline.detector import JobSettings
from dist_ad.stage import WEIGHTS, Contents, key_of

Json = dict[str, Any]

DETECTORS_OF_FORMAT_4 = "pet_performer", "pet_baseline", "oct_vqgan", "oct_features", "oct_baseline"
#: For each format of the Performer, the settings that switch off what it added.
PERFORMER_ADDITIONS: dict[int, Json] = {
    2: {"field_of_view": {"registration": "none"}},
    3: {"score": {"atlas_weight": 0, "outline_mm": 0}},
    4: {"score": {"surprise_weight": 0}},
}


def _settings(settings: Json, kind: str, version: int) -> Json:
    """Of a job or of its model."""
    for added_in, sections in PERFORMER_ADDITIONS.items():
        if kind == "pet_performer" and version < added_in:
            settings |= {name: settings[name] | absent for name, absent in sections.items()}
    if kind.startswith("pet_") and version < 4:
        settings["growing"]["peak"] = "voxel"
    return settings


def description(found: Json) -> Json:
    """A model.json."""
    _settings(found["settings"], found["kind"], found["format_version"])
    if "on" not in (how := found["calibration"]):
        how["on"] = f"{how['scans']} validation scans"
    added = {"package": "dist_ad", "modality": found["kind"].partition("_")[0], "detector_version": 1, "competence": {}}
    return added | found


def record(found: Json) -> Json:
    """A case's result.json. Those from before the checks count as ok until `detect` has inspected their scans."""
    return found if "status" in found else found | {"status": "ok", "reason": "", "files": {}, "unchecked": True}


def recipe(found: Json, version: int) -> Json:
    """A detection.json. Version 1 repeated a PET model's growing, and gave a baseline the Performer's sampling."""
    model = description(found["model"])
    unused = () if version > 1 else ("growing",) if model["kind"] == "pet_performer" else ("growing", "sampling")
    return {key: value for key, value in found.items() if key not in unused} | {"model": model}


def metrics(found: Json) -> Json:
    return {"modality": "pet" if "auprc" in found else "oct"} | found


def plan(found: Json) -> Json:
    """A plan.json. Its stages keep the keys that they were launched with, so their work is still found."""
    if (version := found["format_version"]) >= 5:
        return found
    contents, published = {}, set()
    for variant in found["variants"].values():
        job = _settings(variant["settings"], variant["settings"]["job"], version)
        for stage in variant["stages"]:
            stage["key"] = key = stage.pop("settings")
            del stage["function"], stage["check"]
            published |= set(stage["publishes"])
            if isinstance(key.get("source"), str):
                contents[job["data"]["source" if stage["name"] == "shard" else "external"]] = key["source"]
            if key.get("init_from"):
                contents[f"{job['init_from']}/{WEIGHTS}"] = key["init_from"]
            contents |= {job[name]["weights"]: key[name]["weights"] for name in ("lpips", "backbone") if name in key}
    contents.pop(None, None)
    return found | {"first_format": version, "published": sorted(published), "contents": contents}


def earlier_key(job: JobSettings, name: str, key: Json, contents: Contents) -> Json | None:
    """The key under which format 4 kept the work of a stage that now has `key`, if that work still serves.

    Everything up to the weights does, until the stage's version is raised. Scoring is done again.
    """
    if key["versions"] != [1] or job.job not in DETECTORS_OF_FORMAT_4:
        return None
    every, own = job.model_dump(mode="json"), key["settings"]
    every |= {section: own[section] for section in ("lpips", "backbone") if section in own}
    every |= every["data"] | key_of(job.start, contents)
    for section in (section for section in every.values() if isinstance(section, dict)):
        section.get("training", {}).pop("micro_batch_size", None)
    every.get("field_of_view", {}).pop("registration", None)

    def of(*names: str, **more: Any) -> Json:
        return {name: every[name] for name in names} | more

    is_pet, images = job.job.startswith("pet_"), ("seed", "field_of_view", "intensity", "augmentation")
    if name in ("shard", "external"):
        suitable = of("skip_bad_cases") | (of("tracer", needs_ct=own["cohort"]["needs_ct"]) if is_pet else {})
        if name == "external":
            return suitable | {"source": own["source"] or every["phantoms"]}
        suitable |= of("val_share", "test_share") | (of("normal_only") if is_pet else {"modality": "oct"})
        return suitable | ({"source": own["source"]} if own["source"] else {})
    lpips = of("lpips") if own.get("lpips") else {}
    keys: dict[str, Callable[[], Json]] = {
        "phantoms": lambda: every["phantoms"],
        "template": lambda: of("field_of_view", "init_from", use_ct=own["use_ct"]),
        "resample": lambda: of("field_of_view") if is_pet else own,
        "atlas": lambda: {"ceiling": every["intensity"]["suv_ceiling"]},
        **dict.fromkeys(("pet_vqgan", "ct_vqgan"), lambda: of(*images, "init_from", name) | lpips),
        "tokenise": lambda: of(*images, augmentations=own["augmentations"]),
        "suspects": lambda: of(*images, "suspects", augmentations=own["augmentations"], stride=own["stride"]),
        "performer": lambda: of("seed", "init_from", name, shape=every["field_of_view"]["shape"], codes=own["codes"]),
        "baseline": lambda: of("method", "init_from", name, *(images if is_pet else ["seed"])),
        "vqgan": lambda: of("seed", "init_from", name) | lpips,
        "backbone": lambda: of(name),
        "memory": lambda: of("seed", name),
        "outline": lambda: of("seed", "init_from", name),
    }
    if (name, every["method"]) == ("baseline", "z_score"):
        return of("method", "intensity")
    return keys[name]() if name in keys else None
