"""Training any of the baselines. A subclass may say how a batch becomes images, and how to show them."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from dist_ad.config.training import Baseline
from dist_ad.data.order import Draw
from dist_ad.files import seed_from
from dist_ad.networks.baselines import Critic, FAnoGan, Vae, build_baseline
from dist_ad.train.losses import mean_square, structural_dissimilarity
from dist_ad.train.task import LOSS, PICTURE, Batch, Task

GRADIENT_PENALTY = 10
#: Both players step together, so the critic keeps ahead by its learning rate.
CRITIC_RATE_RATIO = 3


def _frozen(network: nn.Module, inputs: Tensor) -> Any:
    """Gradients reach the inputs alone."""
    return functional_call(network, {name: p.detach() for name, p in network.named_parameters()}, inputs)


class BaselineTask(Task):
    def __init__(self, method: str, settings: Baseline, shape: Sequence[int], channels: int, total_steps: int) -> None:
        super().__init__()
        self.method, self.settings = method, settings
        self.network = build_baseline(method, settings.network, shape, channels)
        self.critic = Critic(settings.network, shape, channels) if method == "f_anogan" else None
        self._gan_steps, self._gan_is_on = round(settings.gan_share * total_steps), False

    def images(self, batch: Batch, draws: Sequence[Draw]) -> Tensor:
        return batch["image"] / 255

    def picture(self, image: Tensor) -> Tensor:
        return image

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        own = [(list(self.network.parameters()), 1.0)]
        return own + ([(list(self.critic.parameters()), CRITIC_RATE_RATIO)] if self.critic else [])

    def start_step(self, step: int) -> None:
        self._gan_is_on = step < self._gan_steps

    def _noise(self, draws: Sequence[Draw], place: torch.device) -> Tensor:
        generators = (torch.Generator().manual_seed(seed_from(draw.seed, "latent")) for draw in draws)
        noise = [torch.randn(self.settings.network.latent_size, generator=generator) for generator in generators]
        return torch.stack(noise).to(place, non_blocking=True)

    def _vae(self, vae: Vae, images: Tensor, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        mean, log_variance = vae.posterior(images)
        made = vae.decoder(mean + self.training * noise * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        # The evidence bound for each voxel under a Laplace likelihood, times its scale.
        weight = self.settings.vae_scale / images[0].numel()
        return made, {"l1": (made - images).abs().flatten(1).mean(1), "kl": weight * divergence}

    def _gan(self, critic: Critic, images: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, dict[str, Tensor]]:
        """Wasserstein's, with a gradient penalty."""
        made = cast(FAnoGan, self.network).generator(self._noise(draws, images.device))
        fractions = torch.tensor([seed_from(draw.seed, "mix") / 2**63 for draw in draws])
        fractions = fractions.to(images.device, non_blocking=True).view(-1, *[1] * (images.ndim - 1))
        mixed = torch.lerp(images, made.detach(), fractions).requires_grad_()
        [slopes] = torch.autograd.grad(critic(mixed)[0].sum(), mixed, create_graph=True)
        fake, real = critic(torch.cat([made.detach(), images]))[0].chunk(2)
        penalty = GRADIENT_PENALTY * (slopes.flatten(1).norm(dim=1) - 1).square()
        return made, {"generator": -_frozen(critic, made)[0], "critic": fake - real, "gradient_penalty": penalty}

    def _inversion(self, critic: Critic, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The encoder learns to undo the finished generator, in pixels and in the critic's features."""
        network = cast(FAnoGan, self.network)
        made = _frozen(network.generator, network.encoder(images))
        theirs, ours = _frozen(critic, images)[1].float(), _frozen(critic, made)[1]
        # A Wasserstein critic's features have no set scale.
        relative = mean_square(ours - theirs) * mean_square(images) / (mean_square(theirs) + 1e-12)
        return made, {"pixel": mean_square(made - images), "features": relative}

    def _f_anogan(self, critic: Critic, images: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, dict[str, Tensor]]:
        plays = self._gan_is_on and self.training
        made, losses = self._gan(critic, images, draws) if plays else self._inversion(critic, images)
        # Engines need a gradient for every weight at every step, and the board the same measures.
        nothing = (0 * torch.stack([p.flatten()[0] for p in self.parameters()]).sum()).expand(len(images))
        return made, dict.fromkeys(("generator", "critic", "gradient_penalty", "pixel", "features"), nothing) | losses

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        images = self.images(batch, draws)
        if self.critic:
            made, losses = self._f_anogan(self.critic, images, draws)
        elif isinstance(self.network, Vae):
            made, losses = self._vae(self.network, images, self._noise(draws, images.device))
        elif self.method == "ssim_ae":
            losses = {"ssim": structural_dissimilarity(made := self.network(images), images)}
        else:
            losses = {"l1": ((made := self.network(images)) - images).abs().flatten(1).mean(1)}
        measures = {f"loss/{name}": loss for name, loss in losses.items()}
        if not self.training:
            measures[f"{PICTURE}reconstruction"] = torch.cat([self.picture(x[0, 0]) for x in (images, made)], 1)
        return measures | {LOSS: torch.stack(list(losses.values())).sum(0)}
