"""The base of every stage that trains a network."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from dist_ad.config.training import Start, Training
from dist_ad.errors import UserError, log
from dist_ad.files import digest_path, seed_from
from dist_ad.stage import WEIGHTS, Stage, StageContext

if TYPE_CHECKING:
    from dist_ad.train.task import Samples, Task


class TrainingStage(Stage):
    """The loop gives it ranks, engines, checkpoints and TensorBoard."""

    parallel = makes_weights = True
    start: Start
    training: Training

    @property
    def batch_size(self) -> int:
        return self.training.batch_size

    @abstractmethod
    def samples(self, context: StageContext, split: str) -> "Samples": ...

    @abstractmethod
    def task(self, context: StageContext, total_steps: int) -> "Task": ...

    def run(self, context: StageContext) -> None:
        import torch

        from dist_ad.distributed import world
        from dist_ad.networks.weights import holds_weights, load_weights, save_weights
        from dist_ad.train.loop import train

        samples, validation = self.samples(context, "train"), self.samples(context, "val")
        torch.manual_seed(seed := seed_from(self.start.seed, self.name))
        task = self.task(context, self.training.total_steps(len(samples)))
        if initial := self.start.init_from:
            if digest_path(initial) != context.contents[str(initial)]:
                raise UserError(f"init_from: {initial.parent} has changed since the launch. Launch again.")
            if holds_weights(initial, prefix := f"{self.name}."):
                load_weights(task.network, initial, prefix)
            else:
                log.warning(f"{self.name}: {initial.parent} has no such network, so this one starts untrained")
        weights = train(context, task, self.training, samples, validation, seed)
        if world.current().is_main:
            save_weights(context.out / WEIGHTS, weights)
