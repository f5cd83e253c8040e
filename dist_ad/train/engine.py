"""An engine owns the gradients and the optimiser, and shares them among ranks."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_ad.config.common import Training
from dist_ad.data.order import Draw
from dist_ad.distributed.world import World
from dist_ad.models.runtime import Device
from dist_ad.train.task import LOSS, Batch, Task

MOMENTS = ("exp_avg", "exp_avg_sq")
WEIGHTS = "weights/"

#: Whole tensors on the CPU, named "weights/<name>" and "<moment>/<name>". It is the same under every engine.
State = dict[str, Tensor]


class Engine:
    """DistributedDataParallel, or the bare model on one rank."""

    def __init__(self, task: Task, training: Training, device: Device, world: World) -> None:
        self.task, self.training, self.device, self.world = task, training, device, world
        groups = task.parameter_groups()
        self._rate_ratios = [ratio for _, ratio in groups]
        self.optimiser = torch.optim.Adam(
            [{"params": parameters} for parameters, _ in groups], training.learning_rate, training.betas, fused=True
        )
        self.model = self._wrap()

    def _wrap(self) -> nn.Module:
        if self.world.size == 1:
            return self.task
        return DistributedDataParallel(self.task, broadcast_buffers=False, gradient_as_bucket_view=True)

    def set_learning_rate(self, rate: float) -> None:
        for group, ratio in zip(self.optimiser.param_groups, self._rate_ratios, strict=True):
            group["lr"] = rate * ratio

    def _forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        """This micro-batch's part of each measure's mean over the global batch."""
        with self.device.autocast():
            measures = self.model(batch, draws)
        weights = torch.tensor([draw.weight for draw in draws]).to(self.device.place, non_blocking=True)
        return {name: (values * weights).sum() for name, values in measures.items()}

    def train_on(self, batch: Batch, draws: Sequence[Draw], ends_step: bool) -> dict[str, Tensor]:
        shares_now = ends_step or not isinstance(self.model, DistributedDataParallel)
        with nullcontext() if shares_now else self.model.no_sync():  # type: ignore[operator]
            measures = self._forward(batch, draws)
            # Ranks average their gradients, and the weights already make up a mean.
            (measures[LOSS] * self.world.size).backward()
        if ends_step:
            if self.training.max_gradient_norm:
                nn.utils.clip_grad_norm_(self.task.parameters(), self.training.max_gradient_norm)
            self.optimiser.step()
            self.optimiser.zero_grad()
        return measures

    @torch.no_grad()
    def evaluate(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        self.task.eval()
        with self.device.autocast():
            measures = self.task(batch, draws)
        self.task.train()
        return measures

    def state(self) -> State:
        """A copy. Every rank must call this."""
        state = {WEIGHTS + name: tensor for name, tensor in self.task.state_dict().items()}
        for name, parameter in self.task.named_parameters():
            state |= {f"{moment}/{name}": self.optimiser.state[parameter][moment] for moment in MOMENTS}
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def load(self, state: State, step: int) -> None:
        self.task.load_state_dict(part_of(state, WEIGHTS))
        for name, parameter in self.task.named_parameters():
            moments = {moment: torch.empty_like(parameter).copy_(state[f"{moment}/{name}"]) for moment in MOMENTS}
            self.optimiser.state[parameter] = moments | {"step": torch.tensor(float(step), device=parameter.device)}


def part_of(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
