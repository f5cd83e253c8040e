"""What the loop needs to know about a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from dist_ad.data.order import Draw
from dist_ad.distributed.world import World

Batch = dict[str, Tensor]

LOSS = "loss/total"
PICTURE = "picture/"


class Samples(Protocol):
    def __len__(self) -> int: ...
    def draw(self, draw: Draw) -> Batch: ...


class Task(nn.Module, ABC):
    """All of a model's networks and losses in one module, so that an engine sees one model and one optimiser.

    Randomness comes from the draws' seeds alone. That makes a run repeatable at any number of ranks, and after a stop.
    """

    #: The part that is kept after training.
    network: nn.Module

    @abstractmethod
    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        """Measures, each with one value a sample. LOSS is minimised.

        In evaluation mode, names that start with PICTURE may hold grey images from 0 to 1, and NaN leaves a sample
        out of a measure's mean.
        """

    def parameter_groups(self) -> list[tuple[list[nn.Parameter], float]]:
        """Parameters, with the multiple of the learning rate that they take."""
        return [(list(self.parameters()), 1.0)]

    def start_step(self, step: int) -> None:
        pass

    def finish_step(self, step: int, total_steps: int, world: World) -> dict[str, Tensor]:
        """Apply whatever is not learned by gradient, and return measures of the whole step."""
        return {}
