"""Healing: redraw the unlikely tokens in order, each given the sequence as healed so far."""

from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file
from torch import Tensor

from dist_ad.networks.runtime import PLAIN, Device
from dist_ad.networks.weights import save_weights
from .transformer import Performer


def token_probabilities(performer: Performer, tokens: Tensor, ct: Tensor | None) -> Tensor:
    """The probability of each of the (1, length) tokens, given those before it: (length,)."""
    return performer(tokens, ct).softmax(-1).gather(-1, tokens[..., None])[0, :, 0]


def _draw(logits: Tensor, noise: Tensor) -> Tensor:
    cumulative = logits.softmax(-1).cumsum(-1)
    return (cumulative[:, :-1] <= noise[:, None] * cumulative[:, -1:]).sum(-1)


def heal_naively(performer: Performer, tokens: Tensor, ct: Tensor | None, marked: Tensor, noise: Tensor) -> Tensor:
    """The plain reference: a whole pass for each marked token of each sequence."""
    healed = tokens.repeat(len(noise), 1)
    for sequence, own_noise in zip(healed.split(1), noise.split(1), strict=True):
        for position in marked.nonzero()[:, 0].tolist():
            sequence[:, position] = _draw(performer(sequence, ct)[:, position], own_noise[:, position])
    return healed


def heal(
    performer: Performer, tokens: Tensor, ct: Tensor | None, marked: Tensor, noise: Tensor, device: Device = PLAIN
) -> Tensor:
    """One healed sequence for each row of `noise`, which is (sequences, length) and uniform in [0, 1).

    All sequences advance together from cached state, a whole run of unmarked tokens at a time.
    """
    # One longer than the sequence: column i is the input at position i, and so the token at i - 1.
    shifted = torch.cat([performer.inputs(tokens), tokens[:, -1:]], 1).repeat(len(noise), 1)
    cache, fed = performer.start(ct, len(noise), device), 0
    for position in marked.nonzero()[:, 0].tolist():
        logits = performer.extend(shifted[:, fed : position + 1], cache)
        fed = position + 1
        shifted[:, fed] = _draw(logits, noise[:, position])
    return shifted[:, 1:]


def kept(file: Path, heal: Callable[[], Tensor]) -> Tensor:
    """So that variants which differ only in their score see the same samples.

    The name of `file` stands for all that the sequences depend on. The first to ask for them heals them.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(file.with_name(f".{file.name}.lock")):
        if not file.is_file():
            save_weights(file, {"tokens": heal().to(torch.int16)})
    return load_file(file)["tokens"].long()
