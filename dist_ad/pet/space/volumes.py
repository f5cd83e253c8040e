"""The resampled scans, as the loop reads them."""

from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.data.volume_store import VolumeStore
from dist_ad.networks.weights import load_weights
from dist_ad.pet.settings import TEMPLATE_WEIGHTS, Intensity, TrainingImages
from dist_ad.pet.space.intensity import to_network
from dist_ad.pet.space.template import Template
from dist_ad.stage import StageContext
from dist_ad.train.task import Batch

#: Decoded volumes are kept up to this size in each process; the rest are read each time.
CACHE_BYTES = 2 << 30
VIEWS = "scans in a model's field of view"


def open_template(context: StageContext) -> Template | None:
    if not (path := context.inputs.get(TEMPLATE_WEIGHTS)):
        return None
    # The third channel is the CT.
    load_weights(template := Template(use_ct=len(load_file(path)["anatomy"]) == 3), path)
    return template


def with_spacing(images: TrainingImages, context: StageContext) -> TrainingImages:
    """Augmentations are in millimetres, and the template may have chosen the voxel size."""
    template = open_template(context)
    field = images.field_of_view.model_copy(update={"spacing_mm": template.spacing_mm} if template else {})
    return images.model_copy(update={"field_of_view": field})


class Volumes:
    def __init__(
        self, context: StageContext, split: str, channels: Sequence[str], intensity: Intensity, cache: bool = True
    ) -> None:
        self.store = VolumeStore(context.inputs[f"resample/{split}"], VIEWS)
        self.names, self.channels, self.intensity = self.store.names(), channels, intensity
        self._cache: dict[int, Batch] = {}
        self._room = CACHE_BYTES if cache else 0

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Batch:
        if index in self._cache:
            return self._cache[index]
        stored = {channel: self.store.read(self.names[index], channel) for channel in self.channels}
        sample = {name: to_network(name, torch.from_numpy(x), self.intensity).half() for name, x in stored.items()}
        if (len(self._cache) + 1) * sum(volume.nbytes for volume in sample.values()) <= self._room:
            self._cache[index] = sample
        return sample

    def draw(self, draw: Draw) -> Batch:
        return self[draw.index]


def coronal(volume: Tensor) -> Tensor:
    """The middle slice above the maximum projection, head up and the patient's right on the left."""
    return torch.cat([plane.T.flip(0, 1) for plane in (volume[:, volume.shape[1] // 2], volume.amax(1))])
