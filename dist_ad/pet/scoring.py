"""From healed token sequences to a map: decode each several times, and score the scan against the results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dist_ad.config.pet import Intensity, Score
from dist_ad.files import seed_from
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan3d import Vqgan3d
from dist_ad.ops.kde import KERNEL_PEAKS, kde_score, tail_score, voxel_blocks
from dist_ad.pet.intensity import to_suv


def reconstruct(vqgan: Vqgan3d, tokens: Tensor, seeds: Sequence[int], decodes: int) -> Tensor:
    """From (sequences, *grid) to (sequences, decodes, voxels) on the networks' scale, in half precision."""
    masks = torch.stack([vqgan.dropout_masks(decodes, seed_from(seed, "dropout")) for seed in seeds]).to(tokens.device)
    voxels = tokens[0].numel() * vqgan.settings.stride**3
    samples = torch.empty(len(tokens), decodes, voxels, dtype=torch.float16, device=tokens.device)
    for sample, sequence, own_masks in zip(samples, tokens, masks, strict=True):
        sample.copy_(vqgan.decode(sequence[None], own_masks).view(decodes, voxels))
    return samples


def _score_block(samples: Tensor, suv: Tensor, score: Score, intensity: Intensity) -> tuple[Tensor, Tensor]:
    ceiling = intensity.suv_ceiling
    normal = to_suv(samples, intensity)
    healed = normal.mean(1).median(0).values
    clipped, normal = suv.clamp(max=ceiling), normal.flatten(0, 1)
    if score.kind == "tail":
        # Reconstructions stop at the ceiling. Uptake beyond it counts only a little, or every bladder would stand out.
        observed = clipped + (suv - clipped).log1p()
        values = tail_score(normal, observed, score.tail_base_suv, score.tail_slope)
    elif score.kind == "kde":
        values = kde_score(normal / ceiling, clipped / ceiling, score.kernel, score.epsilon)
        # Counted from the least that a score can be, so that 0 means nothing unusual.
        values = values + math.log(KERNEL_PEAKS[score.kernel] / score.epsilon)
    else:
        values = clipped - healed
    return torch.where(clipped > healed, values.clamp(min=0), 0), healed


def score_samples(
    samples: Tensor, suv: Tensor, score: Score, intensity: Intensity, device: Device
) -> tuple[Tensor, Tensor]:
    """The score of raised uptake and the healed median in SUV, each in the shape of `suv`."""
    scores, healed = torch.empty(2, suv.numel(), device=suv.device)
    observed, score_block = suv.flatten(), device.fast(_score_block)
    for block in voxel_blocks(samples.flatten(0, 1)):
        scores[block], healed[block] = score_block(samples[..., block], observed[block], score, intensity)
    return scores.view(suv.shape), healed.view(suv.shape)
