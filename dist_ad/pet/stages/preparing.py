"""The stages that bring scans into the run: phantoms, shard, external, template and resample."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dist_ad.config.common import PHANTOMS
from dist_ad.config.pet import PetJobSettings
from dist_ad.data.splits import Case, assign_splits, read_listing, write_external_listing, write_listings
from dist_ad.data.volume_store import VolumeStore, is_store
from dist_ad.distributed import stop
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, raise_for_failed_cases
from dist_ad.files import digest, remove_drafts
from dist_ad.models.description import WEIGHTS, read_description
from dist_ad.models.folder import load_weights, save_weights
from dist_ad.pet import store
from dist_ad.pet.calibrate import choose_rule
from dist_ad.pet.cohort import model_tracer, other_tracer, usable
from dist_ad.pet.detector import detector_class
from dist_ad.pet.model import build_template
from dist_ad.pet.phantoms import write_phantoms
from dist_ad.pet.registration import sketch
from dist_ad.pet.scan import Study
from dist_ad.pet.space import view
from dist_ad.pet.store import ScanStore
from dist_ad.pet.template import Template
from dist_ad.report.quality import PAGE
from dist_ad.stage import StageContext

log = logging.getLogger(__name__)

TEMPLATE_SCANS = 48
REGISTRATION = "field_of_view.registration"
VIEWS = "scans in a model's field of view"
Context = StageContext[PetJobSettings]
J = TypeVar("J", bound=PetJobSettings)


def open_split(listing: Path) -> tuple[ScanStore, list[str]]:
    """The store and the cases that one of the shard stage's lists names."""
    scans = ScanStore(listing.parent / "store")
    return scans, read_listing(listing, scans)


def phantoms(context: Context) -> None:
    write_phantoms(context.out / "scans", context.settings.data.phantoms)


def _training_cases(cases: list[Case], job: PetJobSettings) -> list[Case]:
    kept = [case for case in cases if case.label == "normal" or not job.data.normal_only]
    if not kept:
        raise UserError(
            "data.normal_only is set, and no training scan is known to be normal. "
            "Give such scans an empty SEG.nii.gz, or put them in a folder named 'normal'."
        )
    return kept


def _into_store(context: Context, source: Path) -> tuple[list[Study], ScanStore, dict[str, str]]:
    studies, root, failures = store.find_cases(source), source, {}
    if not is_store(source):
        root = context.shared / f"store-{digest(str(source))[:8]}"
        failures = store.shard(source, studies, root)
        log.info(f"{context.name}: each scan is shown in {root / PAGE}")
    return studies, ScanStore(root), failures


def _other_tracers(scans: ScanStore, names: list[str], tracer: str) -> dict[str, str]:
    return {name: cause for name in names if (cause := other_tracer(scans.tracer(name), tracer, "data.tracer"))}


def external(context: Context) -> None:
    job = context.settings
    source = Path(str(job.data.external))
    if job.data.external == PHANTOMS:
        write_phantoms(source := context.out / "scans", job.data.phantoms, external=True)
    studies, scans, failures = _into_store(context, source)
    own, trained = open_split(context.inputs["shard/train.json"])
    seen = [own.case(name) for name in (*trained, *open_split(context.inputs["shard/val.json"])[1])]
    tracer = model_tracer(job.data.tracer, map(own.tracer, trained))
    failures |= _other_tracers(scans, [study.name for study in studies if study.name not in failures], tracer)
    write_external_listing(context.out, [scans.case(s.name) for s in usable(job, studies, failures)], scans, seen)


def shard(context: Context) -> None:
    job = context.settings
    studies, scans, failures = _into_store(context, context.inputs.get("phantoms/scans") or Path(job.data.source))
    readable = [study for study in studies if study.name not in failures]
    tracer = model_tracer(job.data.tracer, (scans.tracer(s.name) for s in readable if s.split in (None, "train")))
    failures |= _other_tracers(scans, [study.name for study in readable], tracer)
    cases = [scans.case(study.name) for study in usable(job, studies, failures)]
    splits = assign_splits(cases, job.data.val_share, job.data.test_share)
    splits["train"] = _training_cases(splits["train"], job)
    choose_rule(job.calibration, [case.label for case in splits["val"]])
    write_listings(context.out, cases, splits, scans)


def template(context: Context) -> None:
    job, learned = context.settings, Template(context.settings.use_ct)
    initial = job.init_from and detector_class(job.job).settings_of(read_description(Path(job.init_from), job.job))
    if job.init_from and initial and initial[REGISTRATION] == "affine":
        # The networks have learned where things lie in their own space.
        load_weights(learned, Path(job.init_from, WEIGHTS), prefix="template.")
    else:
        scans, names = open_split(context.inputs["shard/train.json"])
        chosen = sorted(names, key=scans.content_digest)[:TEMPLATE_SCANS]
        sketches, spacings = [], []
        for scan in map(scans.scan, stop.between(chosen)):
            sketches.append(sketch(scan, learned.use_ct))
            spacings.append(scan.suv.as_ras().grid.spacing_mm)
        learned.learn(sketches, np.median(spacings, axis=0), job.field_of_view)
    log.info(f"template: the model's voxels are {' x '.join(f'{side:g}' for side in learned.spacing_mm)} mm")
    save_weights(context.out / WEIGHTS, learned.state_dict())


def open_template(context: StageContext[Any]) -> Template | None:
    if learned := build_template(context.settings.detector):
        load_weights(learned, context.inputs[f"template/{WEIGHTS}"])
    return learned


def with_spacing(context: StageContext[J]) -> J:
    """Augmentations are in millimetres, and the template may have chosen the voxel size."""
    job, learned = context.settings, open_template(context)
    field = job.field_of_view.model_copy(update={"spacing_mm": learned.spacing_mm} if learned else {})
    return job.model_copy(update={"field_of_view": field})


def open_views(context: StageContext[Any], split: str) -> VolumeStore:
    return VolumeStore(context.inputs[f"resample/{split}"], VIEWS)


def resample(context: Context) -> None:
    space = open_template(context)

    def add(scans: ScanStore, views: VolumeStore, name: str) -> list[str]:
        seen = view(scans.scan(name), context.settings.field_of_view, space)
        arrays = {"pet": seen.suv.clamp(max=65504).half().numpy()}
        arrays |= {} if seen.ct is None else {"ct": seen.ct.round().short().numpy()}
        views.write(name, arrays, {"affine": seen.grid.affine.tolist()})
        return seen.warnings

    work: dict[str, partial[list[str]]] = {}
    for split in ("train", "val"):
        scans, names = open_split(context.inputs[f"shard/{split}.json"])
        views = VolumeStore.open_or_create(context.out / split, VIEWS)
        remove_drafts(views.root)
        work |= {name: partial(add, scans, views, name) for name in names if name not in views}
    raise_for_failed_cases(for_each("resample", work))
