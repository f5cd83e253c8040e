"""The stages that train: both VQ-GANs, tokenise and the Performer."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from dist_ad.config.pet import PetJob
from dist_ad.data.tar_shards import index_path, write_shard
from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import ahead
from dist_ad.files import remove_drafts, seed_from
from dist_ad.models.description import WEIGHTS
from dist_ad.models.folder import load_weights
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan3d import Vqgan3d
from dist_ad.pet.augment import augment
from dist_ad.pet.performer_task import PerformerTask
from dist_ad.pet.samples import Sequences, Volumes
from dist_ad.pet.stages.preparing import VIEWS, Context, open_template
from dist_ad.pet.vqgan_task import VqganTask
from dist_ad.progress import Progress
from dist_ad.train.fit import fit

log = logging.getLogger(__name__)

#: A tar is the unit of resuming, and of dividing the work among ranks.
CASES_PER_TAR = 8


def _views(context: Context, split: str) -> VolumeStore:
    return VolumeStore(context.inputs[f"resample/{split}"], VIEWS)


def _with_spacing(context: Context) -> PetJob:
    """Augmentations are in millimetres, and the template may have chosen the voxel size."""
    job, template = context.settings, open_template(context)
    field = job.field_of_view.model_copy(update={"spacing_mm": template.spacing_mm} if template else {})
    return job.model_copy(update={"field_of_view": field})


def vqgan(context: Context) -> None:
    job, modality = _with_spacing(context), context.name.removesuffix("_vqgan")
    if not job.vqgans[modality].loss.lpips:
        log.info(f"{context.name}: LPIPS is switched off, so no pretrained weights are needed")
    samples, validation = (Volumes(_views(context, split), [modality], job.intensity) for split in ("train", "val"))
    fit(context, lambda: VqganTask(job, modality), job.vqgans[modality].training, samples, validation)


def tokenise(context: Context) -> None:
    job, ranks = _with_spacing(context), world.current()
    device = Device.choose(job.runtime)
    vqgans = {modality: Vqgan3d(settings.network) for modality, settings in job.vqgans.items()}
    for modality, network in vqgans.items():
        load_weights(network, context.inputs[f"{modality}_vqgan/{WEIGHTS}"])
        device.prepare(network).eval()

    @torch.no_grad()
    def encode(modality: str, volume: torch.Tensor, seed: int | None) -> np.ndarray:
        if seed is not None:
            volume = augment(volume, modality, seed, job.augmentation, job.field_of_view.known_spacing_mm)
        with device.autocast():
            return vqgans[modality].tokenise(volume.float()[None, None])[0].short().cpu().numpy()

    def sequences(volumes: Volumes, first: int, augmentations: int) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        indices = range(len(volumes))[first : first + CASES_PER_TAR]
        for index, reading in zip(indices, ahead(volumes.__getitem__, indices), strict=True):
            name = volumes.names[index]
            sample = {modality: volume.to(device.place) for modality, volume in reading.result().items()}
            for copy in range(1 + augmentations):
                seed = seed_from(job.seed, name, copy) if copy else None
                yield f"{name}/{copy}", {modality: encode(modality, x, seed) for modality, x in sample.items()}

    shards = []
    for split, augmentations in (("train", job.performer.augmentations), ("val", 0)):
        volumes = Volumes(_views(context, split), list(vqgans), job.intensity, cache=False)
        for first in range(0, len(volumes), CASES_PER_TAR):
            tar = context.out / split / f"tokens-{first // CASES_PER_TAR:06d}.tar"
            shards.append((tar, sequences(volumes, first, augmentations)))
    mine = [(tar, content) for tar, content in ranks.share(shards) if not index_path(tar).exists()]
    for tar, _ in mine:
        remove_drafts(tar.parent, tar.name, index_path(tar).name)
    with Progress("tokenise", len(mine), visible=ranks.is_main) as progress:
        for tar, content in stop.between(mine):
            write_shard(tar, content)
            progress.advance()


def performer(context: Context) -> None:
    samples, validation = (Sequences(context.inputs[f"tokenise/{split}"]) for split in ("train", "val"))
    fit(context, lambda: PerformerTask(context.settings), context.settings.performer.training, samples, validation)
