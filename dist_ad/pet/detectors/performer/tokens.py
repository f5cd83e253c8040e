"""The work of the stages `tokenise` and `suspects`, which turn scans into the Performer's sequences."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from dist_ad.data.tar_shards import unwritten, write_shard
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import ahead
from dist_ad.files import seed_from
from dist_ad.networks.runtime import Device
from dist_ad.networks.weights import load_weights
from dist_ad.pet.space.atlas import Atlas
from dist_ad.pet.space.augment import augment, warp
from dist_ad.pet.space.intensity import to_suv
from dist_ad.pet.space.volumes import Volumes, with_spacing
from dist_ad.pet.stages import ATLAS_WEIGHTS
from dist_ad.progress import Progress
from dist_ad.stage import WEIGHTS, StageContext
from dist_ad.train.task import Batch
from . import FindSuspects, OverCopies, Tokenise
from .vqgan import Vqgan3d

#: A tar is the unit of resuming, and of dividing the work among ranks.
CASES_PER_TAR = 8

Grids = dict[str, np.ndarray]
#: From a scan and the seed of each of its copies, which is None for the scan as it is.
Encode = Callable[[Batch, Sequence[int | None]], Iterator[Grids]]


def _write(
    stage: OverCopies, context: StageContext, splits: Sequence[str], channels: Sequence[str], encode: Encode
) -> None:
    ranks = world.current()

    def sequences(volumes: Volumes, first: int, augmentations: int) -> Iterator[tuple[str, Grids]]:
        indices = range(len(volumes))[first : first + CASES_PER_TAR]
        for index, reading in zip(indices, ahead(volumes.__getitem__, indices), strict=True):
            name = volumes.names[index]
            seeds = [seed_from(stage.seed, name, copy) if copy else None for copy in range(1 + augmentations)]
            yield from ((f"{name}/{copy}", grids) for copy, grids in enumerate(encode(reading.result(), seeds)))

    shards = []
    for split in splits:
        volumes = Volumes(context, split, channels, stage.images.intensity, cache=False)
        for first in range(0, len(volumes), CASES_PER_TAR):
            tar = context.out / split / f"tokens-{first // CASES_PER_TAR:06d}.tar"
            shards.append((tar, sequences(volumes, first, stage.augmentations if split == "train" else 0)))
    mine = unwritten(ranks.part_of(shards))
    with Progress(context.name, len(mine), visible=ranks.is_main) as progress, torch.no_grad():
        for tar, content in stop.between(mine):
            write_shard(tar, content)
            progress.advance()


def tokenise(stage: Tokenise, context: StageContext) -> None:
    images, device = with_spacing(stage.images, context), Device.choose(context.execution.runtime)
    vqgans: dict[str, Vqgan3d] = {channel: Vqgan3d(settings) for channel, settings in stage.networks.items()}
    for channel, network in vqgans.items():
        load_weights(network, context.inputs[f"{channel}_vqgan/{WEIGHTS}"])
        device.prepare(network).eval()

    def tokens(channel: str, volume: torch.Tensor, seed: int | None) -> np.ndarray:
        if seed is not None:
            volume = augment(volume, channel, seed, images)
        with device.autocast():
            return vqgans[channel].tokenise(volume.float()[None, None])[0].short().cpu().numpy()

    def encode(scan: Batch, seeds: Sequence[int | None]) -> Iterator[Grids]:
        scan = {channel: volume.to(device.place) for channel, volume in scan.items()}
        return ({channel: tokens(channel, volume, seed) for channel, volume in scan.items()} for seed in seeds)

    _write(stage, context, ("train", "val"), list(vqgans), encode)


def find_suspects(stage: FindSuspects, context: StageContext) -> None:
    """Which tokens of each training sequence hold uptake far above the atlas's."""
    images, device = with_spacing(stage.images, context), Device.choose(context.execution.runtime)
    load_weights(atlas := Atlas((field := images.field_of_view).shape), context.inputs[ATLAS_WEIGHTS])
    device.prepare(atlas)

    def encode(scan: Batch, seeds: Sequence[int | None]) -> Iterator[Grids]:
        excess = atlas(to_suv(scan["pet"].to(device.place), images.intensity))
        for seed in seeds:
            moved = excess if seed is None else warp(excess, seed, images.augmentation, field.known_spacing_mm, None)
            peaks = F.max_pool3d(moved[None], stage.stride)[0]
            yield {"suspect": (peaks > stage.above).cpu().numpy()}

    _write(stage, context, ("train",), ["pet"], encode)
