"""Brings what earlier releases wrote up to today's formats, as it is read. No other module knows an earlier format."""

import csv
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ad.config.data import Data
from dist_ad.data.listings import LINK, Earlier
from dist_ad.data.pseudonyms import mark_of, pseudonym
from dist_ad.data.splits import SPLITS
from dist_ad.data.store import Store
from dist_ad.errors import UserError
from dist_ad.files import TEXT, check_format, digest, read_json
from dist_ad.pipeline.detector import JobSettings
from dist_ad.stage import WEIGHTS, Contents, key_of

Json = dict[str, Any]
OpenStore = Callable[[Path], Store[Any]]

PLAN, PLAN_FORMAT = "plan.json", 5
DETECTORS_OF_FORMAT_4 = "pet_performer", "pet_baseline", "oct_vqgan", "oct_features", "oct_baseline"
#: For each format of the Performer, the settings that switch off what it added.
PERFORMER_ADDITIONS: dict[int, Json] = {
    2: {"field_of_view": {"registration": "none"}},
    3: {"score": {"atlas_weight": 0, "outline_mm": 0}},
    4: {"score": {"surprise_weight": 0}},
    5: {"score": {"unet": False}},
}


def _settings(settings: Json, kind: str, version: int) -> Json:
    """Of a job or of its model."""
    for added_in, sections in PERFORMER_ADDITIONS.items():
        if kind == "pet_performer" and version < added_in:
            settings |= {name: settings[name] | absent for name, absent in sections.items()}
    if kind.startswith("pet_") and version < 4:
        settings["growing"]["peak"] = "voxel"
    if kind.startswith("pet_") and version < 5:
        settings["growing"]["whole_from_mm"] = None
    return settings


def description(found: Json) -> Json:
    """A model.json."""
    settings = _settings(found["settings"], found["kind"], found["format_version"])
    if found["kind"] == "pet_performer":
        settings.setdefault("unet", None)
    if "on" not in (how := found["calibration"]):
        how["on"] = f"{how['scans']} validation scans"
    added = {"package": "dist_ad", "modality": found["kind"].partition("_")[0], "detector_version": 1, "competence": {}}
    return added | ({"scan_threshold": None} if added["modality"] == "pet" else {}) | found


def record(found: Json) -> Json:
    """A case's result.json. Those from before the checks count as ok until `detect` has inspected their scans."""
    return found if "status" in found else found | {"status": "ok", "reason": "", "files": {}, "unchecked": True}


def recipe(found: Json, version: int) -> Json:
    """A detection.json. Version 1 repeated a PET model's growing, and gave a baseline the Performer's sampling."""
    model = description(found["model"])
    unused = () if version > 1 else ("growing",) if model["kind"] == "pet_performer" else ("growing", "sampling")
    added = {"scan_threshold": None} if model["modality"] == "pet" else {}
    return added | {key: value for key, value in found.items() if key not in unused} | {"model": model}


def metrics(found: Json) -> Json:
    return {"modality": "pet" if "auprc" in found else "oct"} | found


def volume_of_b_scan(record: Json) -> Json:
    """What is to change in a stored B-scan: a manifest's volume was named with a digest of the patient's id."""
    if mark_of(record["patient"]) or record["name"].startswith(f"{record['volume']}-"):
        return {}
    if not (found := re.fullmatch(r"(.*)_([0-9a-f]{6})", record["volume"] or "")):
        return {}
    return {"volume": f"{found[1]}_{pseudonym(found[2])[-8:]}", "stamp": pseudonym(record["stamp"])[-16:]}


def content_of_b_scan(record: Json) -> str:
    """The pseudonym of the digest by which format 4's runs know it, for a record with the patient's plain digest."""
    return pseudonym(digest([record[key] for key in ("digests", "label", "patient", "spacing_mm")]))


def b_scan(record: Json) -> Json:
    """A stored B-scan's record, with a pseudonym for each plain digest that depends on the patient's id."""
    if mark_of(record["patient"]):
        return record
    keys = {key: pseudonym(record[key]) for key in ("patient", "annotation_stamp")}
    return record | volume_of_b_scan(record) | keys | {"earlier_content": content_of_b_scan(record)}


def earlier_content(record: Json, replaced: Json) -> str:
    """A B-scan that is stored again stays known as it was, if only its patient's key is another."""
    is_same = all(digest(record[key]) == digest(replaced.get(key)) for key in ("digests", "label", "spacing_mm"))
    return b_scan(replaced)["earlier_content"] if is_same else content_of_b_scan(record)


def _listed(stage: Path, open_store: OpenStore) -> Earlier:
    with (stage / "dropped.csv").open(newline="", **TEXT) as file:
        found = Earlier({row["case"]: "train" for row in csv.DictReader(file)}, {}, {})
    for listing in (read_json(stage / f"{split}.json") for split in SPLITS):
        for name, case in listing["cases"].items():
            found.splits[name], found.contents[name] = listing["split"], case["content"]
    with suppress(UserError):
        store = open_store(stage / LINK)
        for name, content in found.contents.items():
            if store.has_content(name, content):
                found.digests[content] = store.content_digest(name)
    return found


def earlier_listings(stages: Path, data: Data, names: Collection[str], open_store: OpenStore) -> Earlier:
    """What format 4 listed in this run, for the source that is most like one with these cases.

    It drew the splits by the patients' plain digests. A run that it began goes on with those splits.
    """
    found, contents, digests = [], dict[str, str](), dict[str, str]()
    for done in sorted(stages.glob("shard-*/done.json"), key=lambda file: -file.stat().st_mtime):
        settings = read_json(done).get("settings", {})
        if all(settings.get(key) == getattr(data, key) for key in ("val_share", "test_share")):
            with suppress(FileNotFoundError):
                found.append(_listed(done.parent, open_store))
    nearest = min(found, key=lambda own: len(own.splits.keys() ^ set(names)), default=Earlier({}, {}, {}))
    # Another variant of a study may have trained on more of them.
    for own in reversed(found):
        if own.splits == nearest.splits:
            contents |= own.contents
            digests |= own.digests
    return Earlier(nearest.splits, contents, digests)


def read_plan(root: Path) -> Json:
    """A run's plan.json, still in the format that it was written in."""
    if not (root / PLAN).is_file():
        raise UserError(f"{root} is not a run folder: it has no {PLAN}.")
    if not isinstance(frozen := read_json(root / PLAN), dict):
        raise UserError(f"{root / PLAN} is damaged. Delete it and relaunch.")
    check_format(str(root / PLAN), frozen.setdefault("format_version", 1), PLAN_FORMAT)
    return frozen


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
    So is the listing of a user's scans, whose key has changed; but scans that are as before cause no training.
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
        source = own["source"]
        suitable = of("skip_bad_cases") | (of("tracer", needs_ct=own["cohort"]["needs_ct"]) if is_pet else {})
        if name == "external":
            return suitable | {"source": source or every["phantoms"]}
        suitable |= of("val_share", "test_share") | (of("normal_only") if is_pet else {"modality": "oct"})
        return suitable | ({"source": source} if source else {})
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
