"""The resampled scans, as the loop reads them."""

from collections.abc import Sequence

import torch
from safetensors.torch import load_file
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.data.volume_store import VolumeStore
from dist_ad.networks.weights import load_weights
from dist_ad.pet.scan import AIR_HU
from dist_ad.pet.settings import MASKS, TEMPLATE_WEIGHTS, Intensity, TrainingImages
from dist_ad.pet.space.intensity import to_network
from dist_ad.pet.space.template import Template
from dist_ad.stage import StageContext
from dist_ad.train.task import PICTURE, Batch

#: Decoded volumes are kept up to this size in each process; the rest are read each time.
CACHE_BYTES = 2 << 30
VIEWS = "scans in a model's field of view"
OUTLINES = "masks in a model's field of view"
#: TensorBoard's pictures are white from this SUV on.
BRIGHTEST_SUV = 8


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
    """On the networks' scale, or without an `intensity` in SUV and HU. A CT that is missing is air."""

    def __init__(
        self,
        context: StageContext,
        split: str,
        channels: Sequence[str],
        intensity: Intensity | None,
        cache: bool = True,
    ) -> None:
        self.store = VolumeStore(context.inputs[f"resample/{split}"], VIEWS)
        self.names, self.channels, self.intensity = self.store.names(), channels, intensity
        self._cache: dict[int, Batch] = {}
        self._room = CACHE_BYTES if cache else 0

    def __len__(self) -> int:
        return len(self.names)

    def _read(self, name: str, channel: str) -> Tensor:
        is_there = channel in self.store.record(name)["arrays"]
        values = torch.from_numpy(self.store.read(name, channel if is_there else "pet"))
        values = values if is_there else torch.full_like(values, AIR_HU)
        return to_network(channel, values, self.intensity) if self.intensity else values

    def __getitem__(self, index: int) -> Batch:
        if index in self._cache:
            return self._cache[index]
        sample = {channel: self._read(self.names[index], channel).half() for channel in self.channels}
        if (len(self._cache) + 1) * sum(volume.nbytes for volume in sample.values()) <= self._room:
            self._cache[index] = sample
        return sample

    def draw(self, draw: Draw) -> Batch:
        return self[draw.index]


class Masks:
    """The true masks of the scans with these names. That of a scan without one is empty."""

    def __init__(self, context: StageContext, names: Sequence[str], shape: Sequence[int]) -> None:
        self.store = VolumeStore(context.inputs[MASKS], OUTLINES) if MASKS in context.inputs else None
        self.outlined = {index: name for index, name in enumerate(names) if self.store and name in self.store}
        self.with_lesions_first = sorted(range(len(names)), key=lambda index: index not in self.outlined)
        self.shape = shape

    def __getitem__(self, index: int) -> Tensor:
        if self.store and index in self.outlined:
            return torch.from_numpy(self.store.read(self.outlined[index], "mask"))
        return torch.zeros(*self.shape, dtype=torch.uint8)


def watched(suv: Tensor, healed: Tensor, marked: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """What TensorBoard shows of a validation scan (1, x, y, z): its Dice, and itself healed, marked and outlined."""
    dice = 2 * (marked & truth).sum() / (marked.sum() + truth.sum())
    panels = suv / BRIGHTEST_SUV, healed / BRIGHTEST_SUV, marked.float(), truth.float()
    picture = torch.cat([coronal(panel[0]) for panel in panels], 1)
    return {"dice": dice.where(truth.any(), torch.nan)[None], f"{PICTURE}healed": picture}


def coronal(volume: Tensor) -> Tensor:
    """The middle slice above the maximum projection, head up and the patient's right on the left."""
    return torch.cat([plane.T.flip(0, 1) for plane in (volume[:, volume.shape[1] // 2], volume.amax(1))])
