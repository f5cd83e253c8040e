"""The DeepSpeed engine. ZeRO divides among ranks the optimiser's state (1), the gradients (2) and the weights (3)."""

import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad.config.training import Training
from dist_ad.data.order import Draw, accumulation
from dist_ad.distributed.world import World
from dist_ad.networks.runtime import Device
from dist_ad.train.engine import MOMENTS, Engine, State
from dist_ad.train.task import Batch, Task

#: Elements exchanged at once. DeepSpeed's default is larger than our networks, which would leave nothing to overlap.
BUCKET = 5_000_000


class ZeroEngine(Engine):
    def __init__(
        self, stage: int, task: Task, training: Training, device: Device, world: World, resume: tuple[int, State] | None
    ) -> None:
        self.stage = stage
        super().__init__(task, training, device, world, resume)

    def _wrap(self, model: nn.Module) -> Any:
        place = self.device.place
        # DeepSpeed takes its GPU from LOCAL_RANK, which is wrong where each task sees only its own.
        os.environ |= {"DS_ACCELERATOR": place.type, "LOCAL_RANK": str(place.index or 0)}
        logging.disable(logging.WARNING)
        try:
            import deepspeed
        finally:
            logging.disable(logging.NOTSET)
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # It calls collectives by names that PyTorch has deprecated, at every step.
        warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
        if place.type == "cpu":
            # Otherwise it spends a minute compiling a shared-memory exchange that serves inference alone.
            vars(deepspeed.ops)["__compatible_ops__"] = {}
        if not dist.is_initialized():
            backend = "nccl" if place.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

        size, count = accumulation(self.training.batch_size, self.world.size, self.training.micro_batch_size)
        config = {
            "train_micro_batch_size_per_gpu": size,
            "gradient_accumulation_steps": count,
            # Left out, it would clip at 1.
            "gradient_clipping": self.training.max_gradient_norm or 0.0,
            "zero_optimization": {"stage": self.stage, "overlap_comm": True, "reduce_bucket_size": BUCKET},
        }
        engine, zero, *_ = deepspeed.initialize(model=model, optimizer=self.optimiser, config=config)
        # Adam would make its state group by group in its first step. DeepSpeed's getters and setters need all of it
        # to be there when they are linked to it, which happens once.
        self.optimiser.state.clear()
        for flat in zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups:
            self._blank_moments(flat, step=0)
        if self.stage < 3:
            zero._lazy_init_hp_params_optimizer_state()
        return engine

    def train_on(self, batch: Batch, draws: Sequence[Draw], ends_step: bool) -> dict[str, Tensor]:
        objective, measures = self._forward(batch, draws)
        self.model.backward(objective, scale_wrt_gas=False)
        self.model.step()
        return measures

    def _whole(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        whole = safe_get_full_optimizer_state(parameter, moment) if moment else safe_get_full_fp32_param(parameter)
        return whole.detach()

    def _load_moments(self, step: int, state: State) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

        for moments in self.optimiser.state.values():
            moments["step"].fill_(step)
        for name, parameter in self.task.named_parameters():
            for moment in MOMENTS:
                whole = state[f"{moment}/{name}"].flatten().to(self.device.place)
                if self.stage < 3:
                    safe_set_full_optimizer_state(parameter, whole, moment)
                else:
                    # ZeRO-3 pads a parameter to a multiple of the ranks, which its setter of whole values forgets.
                    parts = F.pad(whole, (0, -len(whole) % self.world.size)).chunk(self.world.size)
                    safe_set_local_optimizer_state(parameter, parts[self.world.rank], moment)
