"""The stages that turn scans into the Performer's sequences: tokenise, and suspects."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from dist_ad.config.pet import PetJob
from dist_ad.data.tar_shards import index_path, write_shard
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import ahead
from dist_ad.files import remove_drafts, seed_from
from dist_ad.models.description import WEIGHTS
from dist_ad.models.folder import load_weights
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan3d import Vqgan3d
from dist_ad.pet.atlas import Atlas
from dist_ad.pet.augment import augment, warp
from dist_ad.pet.intensity import to_suv
from dist_ad.pet.samples import Volumes
from dist_ad.pet.stages.preparing import open_views, with_spacing
from dist_ad.progress import Progress
from dist_ad.stage import StageContext
from dist_ad.train.task import Batch

#: A tar is the unit of resuming, and of dividing the work among ranks.
CASES_PER_TAR = 8

Grids = dict[str, np.ndarray]
#: From a scan and the seed of each of its copies, which is None for the scan as it is.
Encode = Callable[[Batch, Sequence[int | None]], Iterator[Grids]]


def _write(context: StageContext[PetJob], splits: Sequence[str], modalities: Sequence[str], encode: Encode) -> None:
    job, ranks = context.settings, world.current()

    def sequences(volumes: Volumes, first: int, augmentations: int) -> Iterator[tuple[str, Grids]]:
        indices = range(len(volumes))[first : first + CASES_PER_TAR]
        for index, reading in zip(indices, ahead(volumes.__getitem__, indices), strict=True):
            name = volumes.names[index]
            seeds = [seed_from(job.seed, name, copy) if copy else None for copy in range(1 + augmentations)]
            yield from ((f"{name}/{copy}", grids) for copy, grids in enumerate(encode(reading.result(), seeds)))

    shards = []
    for split in splits:
        volumes = Volumes(open_views(context, split), modalities, job.intensity, cache=False)
        for first in range(0, len(volumes), CASES_PER_TAR):
            tar = context.out / split / f"tokens-{first // CASES_PER_TAR:06d}.tar"
            shards.append((tar, sequences(volumes, first, job.performer.augmentations if split == "train" else 0)))
    mine = [(tar, content) for tar, content in ranks.share(shards) if not index_path(tar).exists()]
    for tar, _ in mine:
        remove_drafts(tar.parent, tar.name, index_path(tar).name)
    with Progress(context.name, len(mine), visible=ranks.is_main) as progress, torch.no_grad():
        for tar, content in stop.between(mine):
            write_shard(tar, content)
            progress.advance()


def tokenise(context: StageContext[PetJob]) -> None:
    job, device = with_spacing(context), Device.choose(context.settings.runtime)
    vqgans = {modality: Vqgan3d(settings.network) for modality, settings in job.vqgans.items()}
    for modality, network in vqgans.items():
        load_weights(network, context.inputs[f"{modality}_vqgan/{WEIGHTS}"])
        device.prepare(network).eval()

    def tokens(modality: str, volume: torch.Tensor, seed: int | None) -> np.ndarray:
        if seed is not None:
            volume = augment(volume, modality, seed, job.augmentation, job.field_of_view.known_spacing_mm)
        with device.autocast():
            return vqgans[modality].tokenise(volume.float()[None, None])[0].short().cpu().numpy()

    def encode(scan: Batch, seeds: Sequence[int | None]) -> Iterator[Grids]:
        scan = {modality: volume.to(device.place) for modality, volume in scan.items()}
        return ({modality: tokens(modality, volume, seed) for modality, volume in scan.items()} for seed in seeds)

    _write(context, ("train", "val"), list(vqgans), encode)


def suspects(context: StageContext[PetJob]) -> None:
    """Which tokens of each training sequence hold uptake far above the atlas's."""
    job, device = with_spacing(context), Device.choose(context.settings.runtime)
    load_weights(atlas := Atlas(job.field_of_view.shape), context.inputs[f"atlas/{WEIGHTS}"])
    device.prepare(atlas)

    def encode(scan: Batch, seeds: Sequence[int | None]) -> Iterator[Grids]:
        excess, spacing_mm = (
            atlas(to_suv(scan["pet"].to(device.place), job.intensity)),
            job.field_of_view.known_spacing_mm,
        )
        for seed in seeds:
            moved = excess if seed is None else warp(excess, seed, job.augmentation, spacing_mm, None)
            peaks = F.max_pool3d(moved[None], job.pet_vqgan.network.stride)[0]
            yield {"suspect": (peaks > job.suspects.above).cpu().numpy()}

    _write(context, ("train",), ["pet"], encode)
