"""From healed token sequences to a map: decode each several times, and score the scan against the results."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.distributed.world import ALONE, World
from dist_ad.files import seed_from
from dist_ad.networks.runtime import Device
from dist_ad.ops.kde import KERNEL_PEAKS, block_width, kde_score, tail_score
from dist_ad.ops.peaks import nearby_peak
from dist_ad.pet.lesions import as_peaks
from dist_ad.pet.settings import Growing, Intensity
from dist_ad.pet.space.intensity import to_suv
from .settings import Score
from .vqgan import Vqgan3d

#: Keeps the logarithm finite.
LEAST_PROBABILITY = 1e-12
#: Chosen on validation scans. The least score bounds how far healing can overrule the U-Net.
NEUTRAL_SCORE, LEAST_SCORE = 5, 0.3


def reconstruct(vqgan: Vqgan3d, tokens: Tensor, seeds: Sequence[int], decodes: int) -> Tensor:
    """From (sequences, *grid) to (sequences, decodes, voxels) on the networks' scale, in half precision."""
    voxels = math.prod(tokens.shape[1:]) * vqgan.settings.stride**3
    samples = torch.empty(len(tokens), decodes, voxels, dtype=torch.float16, device=tokens.device)
    for sample, sequence, seed in zip(samples, tokens, seeds, strict=True):
        masks = vqgan.dropout_masks(decodes, seed_from(seed, "dropout")).to(tokens.device, non_blocking=True)
        sample.copy_(vqgan.decode(sequence[None], masks).view(decodes, voxels))
    return samples


def observed(suv: Tensor, intensity: Intensity) -> Tensor:
    """Reconstructions stop at the ceiling. Uptake beyond it counts only a little, or every bladder would stand out."""
    clipped = suv.clamp(max=intensity.suv_ceiling)
    return clipped + (suv - clipped).log1p()


def _enlarged(values: Tensor, times: int) -> Tensor:
    return F.interpolate(values[None, None], [side * times for side in values.shape], mode="nearest-exact")[0, 0]


def surprise(probabilities: Tensor, stride: int) -> Tensor:
    """For each voxel, minus the log probability of the least likely token within half a token of it."""
    values = -probabilities.clamp(min=LEAST_PROBABILITY).log()
    # Half a token is the finest that the result varies by.
    values = nearby_peak(_enlarged(values, 2), (1, 1, 1))
    return _enlarged(values, stride // 2)


def weighed(scores: Tensor, evidence: Tensor, weight: float) -> Tensor:
    return torch.where(scores > 0, scores ** (1 - weight) * evidence**weight, 0)


def log_evidence(scores: Tensor) -> Tensor:
    """What a score adds to the log odds of a lesion."""
    return ((scores + LEAST_SCORE) / NEUTRAL_SCORE).log()


def refine_edges(scores: Tensor, excess: Tensor, radii: Sequence[int], growing: Growing) -> Tensor:
    """A scanner's blur gives a bright lesion a skirt that outscores the middle of a faint one. This takes the skirt
    away, and evens out the rest towards the lesion's own peak. The highest score hardly changes."""
    top = nearby_peak(scores, radii)
    fraction = excess / (nearby_peak(as_peaks(excess, growing) * (2 * scores > top), radii) + 1e-3)
    return (top * scores).sqrt() * (5 * (fraction / growing.share_of_peak - 1)).sigmoid()


def _score_block(samples: Tensor, suv: Tensor, score: Score, intensity: Intensity) -> tuple[Tensor, Tensor]:
    ceiling = intensity.suv_ceiling
    normal = to_suv(samples, intensity)
    healed = normal.mean(1).median(0).values
    clipped, normal = suv.clamp(max=ceiling), normal.flatten(0, 1)
    if score.kind == "tail":
        values = tail_score(normal, observed(suv, intensity), score.tail_base_suv, score.tail_slope)
    elif score.kind == "kde":
        values = kde_score(normal / ceiling, clipped / ceiling, score.kernel, score.epsilon)
        # Counted from the least that a score can be, so that 0 means nothing unusual.
        values = values + math.log(KERNEL_PEAKS[score.kernel] / score.epsilon)
    else:
        values = clipped - healed
    return torch.where(clipped > healed, values.clamp(min=0), 0), healed


def score_samples(
    samples: Tensor, suv: Tensor, score: Score, intensity: Intensity, device: Device, team: World = ALONE
) -> tuple[Tensor, Tensor]:
    """The score of raised uptake and the healed median in SUV, each in the shape of `suv`.

    Each rank of `team` brings its span of the sequences, and scores whole blocks of voxels from all of them.
    """
    sequences, voxels = sum(team.gather(len(samples))), suv.flatten()
    width = block_width(sequences * samples.shape[1], samples.device)
    spans = [slice(span.start * width, span.stop * width) for span in team.spans(-(-len(voxels) // width))]
    samples, mine = team.transpose(samples, sequences, spans), spans[team.rank]
    results, score_block = torch.zeros(2, len(voxels), device=suv.device), device.fast(_score_block)
    for start in range(0, samples.shape[-1], width):
        block = slice(start, start + width)
        scores, healed = score_block(samples[..., block], voxels[mine][block], score, intensity)
        results[0, mine][block], results[1, mine][block] = scores, healed
    scores, healed = team.sum(results).view(2, *suv.shape)
    return scores, healed
