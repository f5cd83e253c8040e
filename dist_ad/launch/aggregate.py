"""`dist-ad aggregate`: a model folder from a run's checkpoints, whichever engine wrote them."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from dist_ad.distributed.world import joined
from dist_ad.errors import UserError
from dist_ad.files import digest_path, replacing
from dist_ad.launch.plan import PLAN, Plan
from dist_ad.launch.run_folder import RunFolder
from dist_ad.launch.worker import run_unit
from dist_ad.models.description import DESCRIPTION, WEIGHTS
from dist_ad.models.folder import save_weights
from dist_ad.pet.detector import Detector
from dist_ad.train.averaging import average_checkpoints, weights_digest
from dist_ad.train.engine import State

log = logging.getLogger(__name__)

#: The VQ-GANs are never averaged: their encoders and codebooks define the tokens that the Performer learned.
AVERAGED = "performer"


def _open(folder: Path) -> RunFolder:
    in_sweep = not (folder / PLAN).is_file() and folder.parent.name == "sweep"
    runs = Plan.thaw(folder.parents[1] if in_sweep else folder).runs
    if (label := folder.name if in_sweep else "") not in runs:
        raise UserError(f"Name one variant of this sweep, such as {next(iter(runs.values())).root}.")
    return runs[label]


def _from_checkpoints(run: RunFolder, count: int) -> Detector:
    detector = Detector(run.settings.detector)
    for name, network in detector.named_children():
        if run.folder(run.stages[name]) is None:
            raise UserError(f"{name} has not started, so there is no model yet. See 'dist-ad status'.")
        steps = average_checkpoints(
            network, run.context(run.stages[name]).checkpoints, count if name == AVERAGED else 1
        )
        log.info(f"{name}: from step {', '.join(map(str, steps))}")
    return detector


def _with_weights(run: RunFolder, weights: State, write: bool) -> Plan:
    """The run's stages up to calibration, with `weights` as the finished output of the averaged stage.

    Stages are known by the content of their inputs, so calibration is repeated only if these weights are new.
    """
    stages = []
    for stage in run.stages.values():
        if stage.name == AVERAGED:
            stage = replace(stage, settings={"aggregated": weights_digest(weights)})
        stages.append(replace(stage, publishes=()))
        if stage.name == "calibrate":
            break
    plan = Plan(run.shared, {"": (run.settings, stages)})
    derived = plan.runs[""]
    if write and not derived.is_done(stage := derived.stages[AVERAGED]):
        save_weights(derived.context(stage).out / WEIGHTS, weights)
        derived.finish(stage, seconds=0)
    return plan


def aggregate(folder: Path, model: Path, average: int) -> None:
    run = _open(folder.absolute())
    if model.exists() and (not model.is_dir() or any(model.iterdir())):
        what = "already holds a model" if (model / DESCRIPTION).exists() else "is not empty"
        raise UserError(f"{model} {what}. Give a new folder.")
    detector = _from_checkpoints(run, average)
    with joined(run.shared, run.settings.runtime.device) as world:
        plan = _with_weights(run, detector.performer.state_dict(), write=world.is_main)
        world.barrier()
        for unit in plan.units.values():
            if unit.stage.name in ("sample", "calibrate"):
                run_unit(unit, unit.stage.name, world)
        if world.is_main:
            derived = plan.runs[""]
            with replacing(model) as draft:
                shutil.copytree(derived.context(derived.stages["calibrate"]).out / "model", draft)
                if not Detector.load(draft)[0].acts_like(detector):
                    raise UserError(
                        f"The weights that {folder} finished with differ from its newest intact checkpoints."
                    )
            log.info(f"A strict reload gives the same outputs. Digest {digest_path(model / WEIGHTS)}.")
