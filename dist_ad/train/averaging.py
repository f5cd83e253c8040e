"""A network's weights from its newest checkpoints."""

import hashlib
from itertools import islice
from pathlib import Path

from safetensors.torch import save
from torch import nn

from dist_ad.errors import UserError
from dist_ad.train.checkpoints import intact_checkpoints
from dist_ad.train.engine import NETWORK, State, part_of


def average_checkpoints(network: nn.Module, folder: Path, count: int) -> list[int]:
    """Fill `network` with the mean of its last `count` checkpoints, and return their steps.

    Buffers come from the newest alone: the mean of two codebooks, or of two draws of random features, is neither.
    """
    newest = {step: part_of(state, NETWORK) for step, state in islice(intact_checkpoints(folder), count)}
    if len(newest) < count:
        raise UserError(f"{folder} holds {len(newest)} intact checkpoint(s), not {count}. See checkpoints.keep.")
    states = list(newest.values())
    means = {name: sum(state[name].double() for state in states) / count for name, _ in network.named_parameters()}
    network.load_state_dict(states[0] | means)
    return sorted(newest)


def weights_digest(weights: State) -> str:
    return hashlib.sha256(save({name: tensor.contiguous() for name, tensor in weights.items()})).hexdigest()
