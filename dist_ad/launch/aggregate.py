"""`dist-ad aggregate`: a model folder from a run's checkpoints, whichever engine wrote them."""

import shutil
from pathlib import Path

from torch import nn

from dist_ad.distributed.world import joined
from dist_ad.errors import UserError, log
from dist_ad.files import digest_path, replacing
from dist_ad.launch.plan import Plan
from dist_ad.launch.run_folder import RunFolder
from dist_ad.launch.worker import run_unit
from dist_ad.networks.weights import save_weights
from dist_ad.pipeline import registry
from dist_ad.pipeline.description import check_is_free
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.upgrade import PLAN
from dist_ad.stage import WEIGHTS
from dist_ad.train.checkpoints import average_checkpoints, weights_digest
from dist_ad.train.engine import State


def _open(folder: Path) -> Plan:
    in_sweep = not (folder / PLAN).is_file() and folder.parent.name == "sweep"
    runs = Plan.thaw(folder.parents[1] if in_sweep else folder).runs
    if (label := folder.name if in_sweep else "") not in runs:
        raise UserError(f"Name one variant of this sweep, such as {next(iter(runs.values())).root}.")
    # The stages are those of today's code, on the files as they were at the launch.
    run = runs[label]
    return Plan.of(run.shared, {"": run.job}, run.contents)


def _from_checkpoints(run: RunFolder, predictor: nn.Module, count: int) -> dict[str, nn.Module]:
    """The trained networks, by stage. Only the last is averaged: it has learned the exact outputs of the others."""
    networks = {name: predictor.get_submodule(name) for name, stage in run.stages.items() if stage.batch_size}
    if not networks:
        raise UserError("This job trains no network, so it has no checkpoints. Its run folder holds its model.")
    for name, network in networks.items():
        if run.folder(run.stages[name]) is None:
            raise UserError(f"{name} has not started, so there is no model yet. See 'dist-ad status'.")
        checkpoints = run.context(run.stages[name]).checkpoints
        steps = average_checkpoints(network, checkpoints, count if name == list(networks)[-1] else 1)
        log.info(f"{name}: from step {', '.join(map(str, steps))}")
    return networks


def _with_weights(plan: Plan, averaged: str, weights: State, write: bool) -> Plan:
    """The run's stages up to calibration, with `weights` as the finished output of the averaged stage.

    Stages are known by the content of their inputs, so calibration is repeated only if these weights are new.
    """
    [variant], stages = plan.frozen["variants"].values(), []
    for stage in variant["stages"]:
        own = {"key": {"aggregated": weights_digest(weights)}, "earlier_key": None} if stage["name"] == averaged else {}
        stages.append(stage | own | {"publishes": ()})
        if stage["name"] == "calibrate":
            break
    plan = Plan(plan.root, plan.frozen | {"variants": {"": variant | {"stages": stages}}})
    derived = plan.runs[""]
    if write and not derived.is_done(stage := derived.stages[averaged]):
        save_weights(derived.context(stage).out / WEIGHTS, weights)
        derived.finish(stage, seconds=0)
    return plan


def _digest(network: nn.Module) -> str:
    return weights_digest(network.state_dict())


def aggregate(folder: Path, model: Path, average: int) -> None:
    run = (plan := _open(folder.absolute())).runs[""]
    check_is_free(model)
    networks = _from_checkpoints(run, registry.detector(run.job.job).build(run.job.model), average)
    with joined(run.shared, run.execution.runtime.device) as world:
        averaged = list(networks)[-1]
        plan = _with_weights(plan, averaged, networks[averaged].state_dict(), write=world.is_main)
        world.barrier()
        for unit in plan.units.values():
            if not unit.stage.batch_size and not world.gather(unit.is_done)[0]:
                run_unit(unit, unit.stage.name, world)
        if world.is_main:
            derived = plan.runs[""]
            with replacing(model) as draft:
                shutil.copytree(derived.context(derived.stages["calibrate"]).out / "model", draft)
                reloaded = Model(draft).predictor
                if any(_digest(getattr(reloaded, name)) != _digest(own) for name, own in networks.items()):
                    raise UserError(f"The final weights of {folder} differ from its newest intact checkpoints.")
                # Calibration takes long enough for a file to have been put there.
                check_is_free(model)
            log.info(f"A strict reload gives the same weights. Digest {digest_path(model / WEIGHTS)}.")
