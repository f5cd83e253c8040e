"""A codebook learned by moving averages, which replaces the codes that fall out of use."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.config.networks import Codebook
from dist_ad.data.order import Draw
from dist_ad.distributed.world import World
from dist_ad.files import seed_from


def nearest_code(latents: Tensor, codes: Tensor) -> Tensor:
    """From (batch, dimension, *grid) to tokens (batch, *grid)."""
    with torch.autocast(latents.device.type, enabled=False):
        return F.linear(latents.detach().float().movedim(1, -1), -2 * codes, codes.square().sum(1)).argmin(-1)


def codebook_measures(counts: Tensor) -> dict[str, Tensor]:
    perplexity = torch.special.entr(counts / counts.sum()).sum().exp()
    return {"codebook/used_fraction": (counts > 0).float().mean(), "codebook/perplexity": perplexity}


class Quantiser(nn.Module):
    """`observe` gathers a step's statistics sample by sample and `update` applies their sum over all ranks, so the
    codebook does not depend on how a batch was divided. Everything here is fp32."""

    codes: Tensor
    mean_counts: Tensor
    idle_steps: Tensor
    age_steps: Tensor

    def __init__(self, settings: Codebook) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("codes", 0.01 * torch.randn(settings.codes, settings.dimension))
        self.register_buffer("mean_counts", torch.zeros(settings.codes))
        self.register_buffer("idle_steps", torch.zeros(settings.codes, dtype=torch.int64))
        self.register_buffer("age_steps", torch.tensor(0))
        # For each code: its count, the sum of its vectors, and a vector that could replace it.
        self._observed: Tensor | None = None

    def nearest(self, latents: Tensor) -> Tensor:
        return nearest_code(latents, self.codes)

    def lookup(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.codes).movedim(-1, 1)

    @torch.no_grad()
    def observe(self, latents: Tensor, tokens: Tensor, draws: Sequence[Draw], batch_size: int) -> None:
        count, dimension = self.codes.shape
        if self._observed is None:
            self._observed = self.codes.new_zeros(count, 1 + 2 * dimension)
        totals, candidates = self._observed.split([1 + dimension, dimension], dim=1)
        for latent, chosen, draw in zip(latents.float().flatten(2).mT, tokens.flatten(1), draws, strict=True):
            if not draw.weight:
                continue
            totals.index_add_(0, chosen, F.pad(latent, (1, 0), value=1.0))
            # Vectors are offered in proportion to their error, or empty air would get most of the new codes.
            errors = (latent - self.codes[chosen]).square().sum(1).double().cumsum(0)
            offered = candidates[draw.slot :: batch_size]
            generator = torch.Generator().manual_seed(seed_from(draw.seed, "revival"))
            fractions = torch.rand(len(offered), generator=generator).to(errors.device, non_blocking=True)
            offered += latent[torch.searchsorted(errors, fractions * errors[-1]).clamp(max=len(latent) - 1)]

    @torch.no_grad()
    def update(self, step: int, total_steps: int, world: World) -> dict[str, Tensor]:
        assert self._observed is not None, "update follows observe"
        settings, dimension = self.settings, self.codes.shape[1]
        counts, sums, candidates = world.sum(self._observed).split([1, dimension, dimension], dim=1)
        counts, self._observed = counts[:, 0], None

        ramp = min(1.0, 5 * step / total_steps)
        decay = settings.first_decay + ramp * (settings.last_decay - settings.first_decay)
        kept = decay * self.mean_counts
        mean_counts = kept + (1 - decay) * counts
        used = counts > 0
        moved = (kept[:, None] * self.codes + (1 - decay) * sums) / mean_counts.clamp(min=1e-20)[:, None]

        # A new encoder moves fast, so patience grows with age.
        idle = torch.where(used, 0, self.idle_steps + 1)
        dead = idle >= (1 + self.age_steps // 8).clamp(max=settings.revive_after_steps)
        self.age_steps += 1
        self.codes.copy_(torch.where(dead[:, None], candidates, moved.where(used[:, None], self.codes)))
        self.mean_counts.copy_(mean_counts.masked_fill(dead, 0))
        self.idle_steps.copy_(idle.masked_fill(dead, 0))
        return codebook_measures(counts) | {"codebook/revived": dead.float().sum()}
