"""Training a PET baseline."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.pet.space.augment import augment
from dist_ad.pet.space.volumes import coronal, with_spacing
from dist_ad.stage import StageContext
from dist_ad.train.baseline_task import BaselineTask
from dist_ad.train.task import Batch
from . import TrainBaseline


class PetBaselineTask(BaselineTask):
    def __init__(self, stage: TrainBaseline, context: StageContext, total_steps: int) -> None:
        shape = stage.images.field_of_view.shape
        super().__init__(stage.method, stage.baseline, shape, len(stage.channels), total_steps)
        self.channels, self.training_images = stage.channels, with_spacing(stage.images, context)

    def images(self, batch: Batch, draws: Sequence[Draw]) -> Tensor:
        def seen(volume: Tensor, channel: str, draw: Draw) -> Tensor:
            return augment(volume, channel, draw.seed, self.training_images) if self.training else volume.float()

        samples = [[seen(batch[name][n], name, draw) for name in self.channels] for n, draw in enumerate(draws)]
        return torch.stack([torch.stack(channels) for channels in samples])

    def picture(self, image: Tensor) -> Tensor:
        return coronal(image)
