"""Training a 3D VQ-GAN on one channel."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dist_ad.data.order import Draw
from dist_ad.distributed.world import World
from dist_ad.files import seed_from
from dist_ad.networks.discriminator import PatchDiscriminator
from dist_ad.pet.settings import TrainingImages
from dist_ad.pet.space.augment import augment
from dist_ad.pet.space.volumes import coronal
from dist_ad.train.losses import mean_square, spectral_loss
from dist_ad.train.perceptual import Perceptual
from dist_ad.train.pretrained import lpips_weights
from dist_ad.train.task import LOSS, PICTURE, Batch, Task
from .settings import SliceLpips, Vqgan
from .vqgan import Vqgan3d


class VqganTask(Task):
    network: Vqgan3d

    def __init__(self, settings: Vqgan, channel: str, images: TrainingImages, lpips: SliceLpips | None) -> None:
        super().__init__()
        self.settings, self.channel, self.images = settings, channel, images
        self.network = Vqgan3d(self.settings.network)
        self.discriminator = PatchDiscriminator(self.settings.discriminator) if self.settings.loss.adversarial else None
        # In a plain list, so that the frozen network stays out of the optimiser and the checkpoints.
        self._perceptual = [Perceptual(lpips.network, lpips_weights(lpips))] if lpips else []
        self._slice_fraction = lpips.slice_share if lpips else 0

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        groups = [(list(self.network.parameters()), 1.0)]
        if self.discriminator:
            groups.append((list(self.discriminator.parameters()), self.settings.discriminator_rate_ratio))
        return groups

    def _lpips(self, images: Tensor, targets: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Summed over the three planes, on a random fraction of each plane's slices."""
        generators = [np.random.default_rng(seed_from(draw.seed, "slices")) for draw in draws]
        samples = torch.arange(len(draws), device=images.device)[:, None]
        # Planes of one shape go through the network together.
        by_shape = defaultdict(list)
        for axis in (2, 3, 4):
            count = max(1, round(self._slice_fraction * images.shape[axis]))
            chosen = np.stack([rng.permutation(images.shape[axis])[:count] for rng in generators])
            slices = torch.from_numpy(chosen).to(images.device, non_blocking=True)
            pair = [x.movedim(axis, 1)[samples, slices] for x in (images, targets)]
            by_shape[pair[0].shape].append(pair)
        distances = []
        for shape, pairs in by_shape.items():
            ours, theirs = (torch.stack(side).flatten(0, 2) for side in zip(*pairs, strict=True))
            distances.append(self._perceptual[0](ours, theirs).view(-1, *shape[:2]).mean(2))
        return torch.cat(distances).sum(0)

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        volumes, weights = batch[self.channel], self.settings.loss
        if self.training:
            options = self.images, self.settings.crop
            pairs = zip(volumes, draws, strict=True)
            volumes = torch.stack([augment(volume, self.channel, draw.seed, *options) for volume, draw in pairs])
        targets = volumes.float()[:, None]
        masks = torch.cat([self.network.dropout_masks(1, seed_from(draw.seed, "dropout")) for draw in draws])
        masks = masks if self.training else torch.ones_like(masks)
        images, latents, tokens = self.network(targets, masks.to(targets.device, non_blocking=True))
        if self.training:
            self.network.quantiser.observe(latents, tokens, draws, self.settings.training.batch_size)

        losses = {
            "pixel": mean_square(images - targets),
            "commitment": mean_square(latents - self.network.quantiser.lookup(tokens)),
        }
        if weights.spectral:
            losses["spectral"] = spectral_loss(images, targets)
        if weights.lpips:
            losses["lpips"] = self._lpips(images, targets, draws)
        if self.discriminator:
            losses["adversarial"] = mean_square(self.discriminator(images, True) - 1)
        total = torch.stack([getattr(weights, name) * loss for name, loss in losses.items()]).sum(0)
        measures = {f"loss/{name}": loss for name, loss in losses.items()}
        if self.discriminator:
            fake, real = self.discriminator(torch.cat([images.detach(), targets])).chunk(2)
            measures["loss/discriminator"] = own = (mean_square(fake) + mean_square(real - 1)) / 2
            # It adds its gradient and not its value, so that the total follows the generator's progress.
            total = total + (own - own.detach())
        if not self.training:
            measures[f"{PICTURE}reconstruction"] = torch.cat([coronal(targets[0, 0]), coronal(images[0, 0])], 1)
        return measures | {LOSS: total}

    def finish_step(self, step: int, total_steps: int, world: World) -> dict[str, Tensor]:
        return self.network.quantiser.update(step, total_steps, world)
