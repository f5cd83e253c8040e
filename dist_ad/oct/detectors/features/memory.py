"""Fills the memory of normal patches."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.distributed import stop
from dist_ad.files import seed_from
from dist_ad.networks.runtime import Device
from dist_ad.networks.weights import save_weights
from dist_ad.oct.anatomy.retina import COLUMNS
from dist_ad.oct.samples import Views
from dist_ad.oct.synthesis.scanners import degrade, reframe
from dist_ad.stage import WEIGHTS, StageContext
from dist_ad.train.feed import load_batch
from dist_ad.train.task import Samples
from . import Memorise
from .networks import DEPTHS, FrozenResNet, PatchMemory, open_backbone, patch_features, patches_inside

BATCH = 8
#: Scans that are kept out of the memory, to measure a typical distance with.
MEASURING_SCANS = 16


def _features(
    backbone: FrozenResNet, samples: Samples, draws: Sequence[Draw], device: Device, vary: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    for first in stop.between(range(0, len(draws), BATCH)):
        batch, seeds = load_batch(samples, own := draws[first : first + BATCH], device.place), [d.seed for d in own]
        frames, inside = batch["image"].float(), batch["inside"]
        if vary:
            frames, inside = reframe(frames, inside, seeds, COLUMNS)
            frames = degrade(frames, inside, seeds)
        with device.autocast():
            yield patch_features(backbone(frames)), patches_inside(inside)


@torch.no_grad()
def memorise(stage: Memorise, context: StageContext) -> None:
    settings, seed, device = stage.memory, stage.seed, Device.choose(context.execution.runtime)
    memory, backbone = device.prepare(PatchMemory(stage.backbone, settings)), open_backbone(stage.backbone, context)
    samples = Views(context.inputs["resample/train"])
    rng = np.random.default_rng(seed_from(seed, "memory"))
    draws = [Draw(int(index), seed_from(seed, "memory", int(index))) for index in rng.permutation(len(samples))]
    held = max(1, min(MEASURING_SCANS, len(draws) // 8))
    measuring, kept = draws[:held], draws[held : held + settings.scans] or draws

    # Patches are thinned as they come, so that memory does not grow with the training set.
    pools: list[list[Tensor]] = [[] for _ in range(DEPTHS)]
    quota = -(-settings.patches * BATCH // (2 * len(kept)))
    for vary in (False, True):
        for features, inside in _features(backbone, samples, kept, device, vary):
            for depth, pool in enumerate(pools):
                own = features[:, depth][inside[:, depth]]
                pool.append(own[rng.permutation(len(own))[:quota].tolist()])
    by_depth = [torch.cat(pool).float() for pool in pools]

    every = torch.cat(by_depth)
    memory.mean.copy_(every.mean(0))
    memory.basis.copy_(torch.linalg.eigh(torch.cov(every.T).double())[1][:, -settings.dimension :])
    for depth in range(DEPTHS):
        # Few normal retinas reach the frame's top, so those depths borrow from further away.
        groups = (torch.cat(by_depth[max(0, depth - reach) : depth + reach + 1]) for reach in range(1, DEPTHS))
        near = next((group for group in groups if len(group) >= settings.patches), every)
        memory.patches[depth] = memory.project(near[np.resize(rng.permutation(len(near)), settings.patches).tolist()])

    found = [memory(x.float(), inside)[inside] for x, inside in _features(backbone, samples, measuring, device, False)]
    typical = torch.cat(found).median().clamp(min=1e-6)
    memory.basis /= typical
    memory.patches /= typical
    save_weights(context.out / WEIGHTS, memory.state_dict())
