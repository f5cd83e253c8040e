"""The stages that make weights: the VQ-GAN, a baseline, or the backbone, the memory and the outline network."""

import logging

from dist_ad.config.oct import BaselineJob, FeaturesJob, VqganJob
from dist_ad.models.description import WEIGHTS
from dist_ad.models.folder import load_weights, save_weights
from dist_ad.models.runtime import Device
from dist_ad.oct import baseline_task
from dist_ad.oct.memorise import memorise
from dist_ad.oct.networks import Backbone, PatchMemory
from dist_ad.oct.outline_task import OutlineTask
from dist_ad.oct.samples import Pairs, Views
from dist_ad.oct.vqgan_task import VqganTask
from dist_ad.stage import StageContext
from dist_ad.train.fit import fit
from dist_ad.train.pretrained import backbone_weights

log = logging.getLogger(__name__)

SPLITS = ("resample/train", "resample/val")


def vqgan(context: StageContext[VqganJob]) -> None:
    job = context.settings
    samples, validation = (Pairs(context.inputs[split], job.vqgan.triplets.positive) for split in SPLITS)
    training = job.vqgan.training
    if job.vqgan.loss.triplet and (share := samples.share_without_positive()):
        log.warning(
            f"vqgan: {share:.0%} of the training scans have no other scan that suits vqgan.triplets.positive="
            f"{job.vqgan.triplets.positive}, so each is its own positive."
        )
    fit(context, lambda: VqganTask(job, training.total_steps(len(samples))), training, samples, validation)


def baseline(context: StageContext[BaselineJob]) -> None:
    job, training = context.settings, context.settings.baseline.training
    samples, validation = (Views(context.inputs[split]) for split in SPLITS)
    fit(context, lambda: baseline_task.Task(job, training.total_steps(len(samples))), training, samples, validation)


def backbone(context: StageContext[FeaturesJob]) -> None:
    settings = context.settings.backbone
    network = Backbone(settings.network, backbone_weights(settings.network, settings.weights))
    save_weights(context.out / WEIGHTS, network.state_dict())


def _backbone(context: StageContext[FeaturesJob], device: Device) -> Backbone:
    load_weights(network := Backbone(context.settings.backbone.network), context.inputs[f"backbone/{WEIGHTS}"])
    return device.prepare(network)


def memory(context: StageContext[FeaturesJob]) -> None:
    job, device = context.settings, Device.choose(context.settings.runtime)
    network = device.prepare(PatchMemory(job.backbone.network, job.memory))
    memorise(network, _backbone(context, device), Views(context.inputs[SPLITS[0]]), job.memory, job.seed, device)
    save_weights(context.out / WEIGHTS, network.state_dict())


def outline(context: StageContext[FeaturesJob]) -> None:
    job, frozen = context.settings, _backbone(context, Device.choose(context.settings.runtime))
    samples, validation = (Views(context.inputs[split]) for split in SPLITS)
    fit(context, lambda: OutlineTask(job, frozen), job.outline.training, samples, validation)
