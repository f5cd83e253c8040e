"""An engine owns the gradients and the optimiser, and shares them among ranks."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_ad.config.training import Training
from dist_ad.data.order import Draw
from dist_ad.distributed.world import World
from dist_ad.errors import UserError
from dist_ad.networks.runtime import Device
from dist_ad.train.task import LOSS, Batch, Task

MOMENTS = ("exp_avg", "exp_avg_sq")
WEIGHTS_PREFIX = "weights/"
NETWORK = f"{WEIGHTS_PREFIX}network."

#: Whole tensors on the CPU, named "weights/<name>" and "<moment>/<name>". It is the same under every engine and at
#: every number of ranks, which is what lets any of them resume from any other.
State = dict[str, Tensor]


def part_of(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


class _InPrecision(nn.Module):
    """Autocast goes inside the wrapped model, because DeepSpeed switches off any that is outside."""

    def __init__(self, task: Task, device: Device) -> None:
        super().__init__()
        self.task, self.autocast = task, device.autocast

    def forward(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        with self.autocast():
            return self.task(batch, draws)


def _mean_in_rank_order(ranks: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A ring adds in an order that depends on a gradient's place in its bucket, and DDP regroups its buckets after its
    first step. A resumed run would then differ in the last bits. A GPU is not exact anyway, and keeps the ring."""
    gradients = bucket.buffer()
    parts = [torch.empty_like(gradients) for _ in range(ranks)]
    gathering = dist.all_gather(parts, gradients, async_op=True).get_future()

    def mean(gathered: torch.futures.Future[Any]) -> Tensor:
        gathered.wait()  # Raises if a rank was lost.
        return gradients.copy_(reduce(torch.add, parts)).div_(ranks)

    return gathering.then(mean)


class Engine:
    """DistributedDataParallel, or the bare model on one rank."""

    def __init__(
        self, task: Task, training: Training, device: Device, world: World, resume: tuple[int, State] | None = None
    ) -> None:
        self.task, self.training, self.device, self.world = task, training, device, world
        groups = task.parameter_groups()
        self._rate_ratios = [ratio for _, ratio in groups]
        self.optimiser = torch.optim.Adam(
            [{"params": parameters} for parameters, _ in groups], training.learning_rate, training.betas, fused=True
        )
        if resume:
            task.load_state_dict(part_of(resume[1], WEIGHTS_PREFIX))
        self.model = self._wrap(_InPrecision(task, device))
        if resume:
            self._load_moments(*resume)

    def _wrap(self, model: nn.Module) -> Any:
        if self.world.size == 1:
            return model
        # Its replacement does not exist in PyTorch 2.11.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        wrapped = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)
        if self.device.place.type == "cpu":
            wrapped.register_comm_hook(self.world.size, _mean_in_rank_order)
        return wrapped

    def set_learning_rate(self, rate: float) -> None:
        for group, ratio in zip(self.optimiser.param_groups, self._rate_ratios, strict=True):
            group["lr"] = rate * ratio

    def _forward(self, batch: Batch, draws: Sequence[Draw]) -> tuple[Tensor, dict[str, Tensor]]:
        """What to minimise, and this micro-batch's part of each measure's mean over the global batch."""
        if self.device.graphs:
            torch.compiler.cudagraph_mark_step_begin()
            # Autograd would adopt a graph's own output as the gradient, which the next replay overwrites.
            for parameter in self.task.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        weights = torch.tensor([draw.weight for draw in draws]).to(self.device.place, non_blocking=True)
        measures = self.model(batch, draws)
        if odd := [name for name, values in measures.items() if values.shape != weights.shape]:
            raise UserError(f"A task must give one value for each sample, and its '{odd[0]}' has another shape.")
        measures = {name: (values * weights).sum() for name, values in measures.items()}
        # Ranks average their gradients, and the weights already make up a mean.
        return measures[LOSS] * self.world.size, measures

    def train_on(self, batch: Batch, draws: Sequence[Draw], ends_step: bool) -> dict[str, Tensor]:
        with nullcontext() if ends_step or self.world.size == 1 else self.model.no_sync():
            objective, measures = self._forward(batch, draws)
            objective.backward()
        if ends_step:
            if self.training.max_gradient_norm:
                nn.utils.clip_grad_norm_(self.task.parameters(), self.training.max_gradient_norm)
            self.optimiser.step()
            self.optimiser.zero_grad(set_to_none=not self.device.graphs)
        return measures

    @torch.no_grad()
    def evaluate(self, batch: Batch, draws: Sequence[Draw]) -> dict[str, Tensor]:
        """Every rank must call this."""
        self.task.eval()
        # A few passes do not repay compiling every block a second time.
        with torch.compiler.set_stance("force_eager") if self.device.compile else nullcontext():
            measures = self.model(batch, draws)
        self.task.train()
        return measures

    def _whole(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        return self.optimiser.state[parameter][moment] if moment else parameter.detach()

    def state(self) -> State:
        """A copy, on rank 0. Every rank must call this."""
        state: State = {}

        def keep(name: str, tensor: Tensor) -> None:
            if self.world.is_main:
                state[name] = tensor.to("cpu", copy=True)

        for name, buffer in self.task.named_buffers():
            keep(WEIGHTS_PREFIX + name, buffer)
        for name, parameter in self.task.named_parameters():
            for moment in (None, *MOMENTS):
                keep(f"{moment}/{name}" if moment else WEIGHTS_PREFIX + name, self._whole(parameter, moment))
        return state

    def _blank_moments(self, tensor: Tensor, step: int) -> dict[str, Tensor]:
        moments = {moment: torch.zeros_like(tensor) for moment in MOMENTS}
        self.optimiser.state[tensor] = moments | {"step": torch.tensor(float(step), device=tensor.device)}
        return moments

    def _load_moments(self, step: int, state: State) -> None:
        for name, parameter in self.task.named_parameters():
            for moment, tensor in self._blank_moments(parameter, step).items():
                tensor.copy_(state[f"{moment}/{name}"])
