"""Training the anatomy-aware VQ-GAN on triplets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.data.order import Draw
from dist_ad.distributed.world import World
from dist_ad.files import seed_from
from dist_ad.networks.discriminator import PatchDiscriminator
from dist_ad.networks.quantiser import codebook_measures
from dist_ad.oct.samples import Views
from dist_ad.oct.synthesis.perturb import perturb
from dist_ad.oct.synthesis.randomness import Randomness
from dist_ad.train.balance import GradientBalance
from dist_ad.train.losses import mean_square
from dist_ad.train.perceptual import Perceptual
from dist_ad.train.pretrained import lpips_weights
from dist_ad.train.task import LOSS, PICTURE, Batch, Task
from .network import Vqgan2d
from .settings import Vqgan, WindowLpips

#: The Gabor ROI reaches this fraction of the image into the vitreous, and further into the choroid.
VITREOUS_MARGIN = 0.025
EPITHELIUM_DEPTH = 0.72


def _mean(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


class Pairs(Views):
    def __init__(self, folder: Path, positive: str) -> None:
        super().__init__(folder)
        self._same_patient = positive == "same_patient"
        self._patients = np.unique([record["patient"] for record in self._shards.records], return_inverse=True)[1]

    def fraction_without_positive(self) -> float:
        scans_of_patient = np.bincount(self._patients)[self._patients]
        return float(np.mean(scans_of_patient == (1 if self._same_patient else len(self))))

    def positive(self, draw: Draw) -> int:
        """The anchor itself, where no other scan will do."""
        suitable = (self._patients == self._patients[draw.index]) == self._same_patient
        suitable[draw.index] = False
        choices = np.flatnonzero(suitable)
        return int(choices[seed_from(draw.seed, "positive") % len(choices)]) if len(choices) else draw.index

    def draw(self, draw: Draw) -> Batch:
        positive = self._read(self.positive(draw))
        return self._read(draw.index) | {"positive": positive["image"], "positive_roi": positive["roi"]}


class VqganTask(Task):
    network: Vqgan2d

    def __init__(self, settings: Vqgan, lpips: WindowLpips | None, total_steps: int) -> None:
        super().__init__()
        self.settings, self.window = settings, lpips.window if lpips else None
        self.network = Vqgan2d(settings.network)
        self.discriminator = PatchDiscriminator(settings.discriminator, axes=2) if settings.loss.adversarial else None
        self.balance = GradientBalance()
        self._first_gan_step, self._gan_is_on = round(settings.gan_warmup_share * total_steps), False
        self._code_counts: Tensor | int = 0
        # In a plain list, so that the frozen network stays out of the optimiser and the checkpoints.
        self._perceptual = [Perceptual(lpips.network, lpips_weights(lpips))] if lpips else []

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        codes = self.network.codes
        return [([p for p in self.parameters() if p is not codes], 1.0), ([codes], self.settings.codebook_rate_ratio)]

    def start_step(self, step: int) -> None:
        self._gan_is_on = step >= self._first_gan_step

    def _triplets(self, batch: Batch, seeds: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, targets and ROIs: the anchors, then the positives, then the negatives."""
        anchor, roi, triplets = batch["image"] / 255, batch["roi"].float(), self.settings.triplets
        if not triplets.enabled:
            return anchor, anchor, roi
        margin = round(VITREOUS_MARGIN * self.settings.side)
        negative = perturb(anchor, roi * roi.roll(margin, 2), seeds, EPITHELIUM_DEPTH, deposits=False)
        positive, rois = batch["positive"] / 255, [roi, roi]
        if triplets.roi == "own":
            rois = [batch["positive_roi"].float(), torch.maximum(roi, negative.retina.roll(-margin, 2))]
        inputs = torch.cat([anchor, positive, negative.image.clamp(0, 1)])
        return inputs, torch.cat([anchor, positive, anchor]), torch.cat([roi, *rois])

    def _lpips(self, images: Tensor, targets: Tensor, rois: Tensor, seeds: Sequence[int]) -> Tensor:
        if side := self.window:
            random, count, most = Randomness(seeds, "window", images), len(images), images.shape[2] - side
            span, each = torch.arange(side, device=images.device), torch.arange(count, device=images.device)
            columns = random.uniform(0, most + 1).flatten().repeat(count // len(seeds)).long()[:, None] + span
            profile = rois[each[:, None], 0, :, columns].sum(1) + 1e-3
            middle = (profile * random.rows.flatten()).sum(1) / profile.sum(1)
            rows = (middle - side / 2).clamp(0, most).long()[:, None] + span
            window = each[:, None, None], 0, rows[..., None], columns[:, None]
            images, targets = images[window][:, None], targets[window][:, None]
        return self._perceptual[0](images, targets)

    def _gan(self, discriminator: nn.Module, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The generator's loss and the discriminator's."""
        if not self._gan_is_on:
            # Engines need a gradient for every weight at every step. A corner gives zeros at little cost.
            side = 3 * 2**self.settings.discriminator.layers
            images, targets = images[..., :side, :side], targets[..., :side, :side]
        judged = discriminator(images, True)
        fake, real = discriminator(torch.cat([images.detach(), targets])).chunk(2)
        if self.settings.gan_loss == "log":
            losses = F.softplus(-judged), (F.softplus(fake) + F.softplus(-real)) / 2
        else:
            losses = -judged, (F.relu(1 + fake) + F.relu(1 - real)) / 2
        return _mean(losses[0]) * self._gan_is_on, _mean(losses[1]) * self._gan_is_on

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        weights, triplets = self.settings.loss, self.settings.triplets
        seeds, count = [draw.seed for draw in draws], len(draws)
        inputs, targets, rois = self._triplets(batch, seeds)
        latents, losses = self.network.encode(inputs), {}
        if triplets.enabled:
            anchor, positive, negative = F.normalize(latents.mean((2, 3))).chunk(3)
            near, far = ((anchor - other).square().sum(1) for other in (positive, negative))
            losses["triplet"] = F.relu(near - far + triplets.margin)
        if triplets.reconstruct == "anchor":
            inputs, latents, targets, rois = inputs[:count], latents[:count], targets[:count], rois[:count]

        codes, tokens = self.network.quantise(latents)
        codebook, commitment = mean_square(latents.detach() - codes), mean_square(latents - codes.detach())
        losses["vq"] = codebook + weights.commitment * commitment
        features = self.network.trunk(latents + (codes - latents).detach())
        images = judged = self.network.to_image(features)
        if self.training:
            self._count_codes(tokens, draws)
            if self.discriminator and self._gan_is_on:
                images, judged = self.balance.branches(features, images)
        losses["pixel"] = _mean((1 + weights.roi * rois) * (images - targets).square())
        losses["l1"] = _mean((images - targets).abs())
        if weights.lpips:
            losses["lpips"] = self._lpips(images, targets, rois, seeds)
        if self.discriminator:
            losses["adversarial"], losses["discriminator"] = self._gan(self.discriminator, judged, targets)

        losses = {name: loss.view(-1, count).mean(0) for name, loss in losses.items()}
        total = torch.zeros_like(losses["pixel"])
        for name, loss in losses.items():
            term = getattr(weights, name, 1) * loss
            # The two players add their gradients and not their values, so that the total shows the progress.
            total = total + (term - term.detach() if name in ("adversarial", "discriminator") else term)
        measures = {f"loss/{name}": loss for name, loss in losses.items()}
        if not self.training:
            rows = [torch.cat(list(shown[::count, 0]), 1) for shown in (inputs, images, rois * (0.3 + 0.7 * inputs))]
            measures[f"{PICTURE}inputs_reconstructions_rois"] = torch.cat(rows)
        return measures | {LOSS: total}

    def _count_codes(self, tokens: Tensor, draws: Sequence[Draw]) -> None:
        counted = torch.tensor([float(draw.weight > 0) for draw in draws]).to(tokens.device, non_blocking=True)
        ones = counted.repeat(len(tokens) // len(draws)).repeat_interleave(tokens[0].numel())
        self._code_counts += counted.new_zeros(self.settings.network.codes).index_add_(0, tokens.flatten(), ones)

    def finish_step(self, step: int, total_steps: int, world: World) -> dict[str, Tensor]:
        counts, self._code_counts = world.sum(torch.as_tensor(self._code_counts)), 0
        if self.discriminator and self._gan_is_on:
            self.balance.update(self.settings.loss.adversarial, world)
        return codebook_measures(counts) | {"gan/gradient_ratio": self.balance.ratio.clone()}
