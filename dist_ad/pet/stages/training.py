"""The stages that make weights: the atlas, both VQ-GANs and the Performer, or a baseline."""

import logging

from dist_ad.config.pet import BaselineJob, PetJob
from dist_ad.distributed import stop, world
from dist_ad.files import digest
from dist_ad.models.description import WEIGHTS
from dist_ad.models.folder import save_weights
from dist_ad.pet import baseline_task
from dist_ad.pet.atlas import MOST_SCANS, Atlas
from dist_ad.pet.baseline import Moments
from dist_ad.pet.intensity import to_suv
from dist_ad.pet.performer_task import PerformerTask
from dist_ad.pet.samples import Sequences, Volumes
from dist_ad.pet.stages.preparing import open_views, with_spacing
from dist_ad.pet.vqgan_task import VqganTask
from dist_ad.stage import StageContext
from dist_ad.train.fit import fit

log = logging.getLogger(__name__)

SPLITS = ("train", "val")


def atlas(context: StageContext[PetJob]) -> None:
    job, views = context.settings, open_views(context, "train")
    chosen, learned = sorted(views.cases(), key=digest)[:MOST_SCANS], Atlas(job.field_of_view.shape)
    learned.learn([views.read(name, "pet").clip(max=job.intensity.suv_ceiling) for name in stop.between(chosen)])
    save_weights(context.out / WEIGHTS, learned.state_dict())


def vqgan(context: StageContext[PetJob]) -> None:
    job, modality = with_spacing(context), context.name.removesuffix("_vqgan")
    if not job.vqgans[modality].loss.lpips:
        log.info(f"{context.name}: LPIPS is switched off, so no pretrained weights are needed")
    samples, validation = (Volumes(open_views(context, split), [modality], job.intensity) for split in SPLITS)
    fit(context, lambda: VqganTask(job, modality), job.vqgans[modality].training, samples, validation)


def performer(context: StageContext[PetJob]) -> None:
    job, inputs = context.settings, context.inputs
    samples, validation = (
        Sequences(*(inputs[need] for need in (f"tokenise/{split}", f"suspects/{split}") if need in inputs))
        for split in SPLITS
    )
    fit(context, lambda: PerformerTask(job), job.performer.training, samples, validation)


def baseline(context: StageContext[BaselineJob]) -> None:
    job, training = with_spacing(context), context.settings.baseline.training
    samples, validation = (Volumes(open_views(context, split), job.modalities, job.intensity) for split in SPLITS)
    if job.method != "z_score":
        fit(context, lambda: baseline_task.Task(job, training.total_steps(len(samples))), training, samples, validation)
    elif world.current().is_main:
        moments = Moments(job.field_of_view.shape)
        moments.learn(to_suv(samples[index]["pet"], job.intensity) for index in stop.between(range(len(samples))))
        save_weights(context.out / WEIGHTS, moments.state_dict())
