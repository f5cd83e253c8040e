"""What the loop reads: volumes for the VQ-GANs, and token sequences for the Performer."""

from collections.abc import Sequence
from pathlib import Path

import torch

from dist_ad.config.pet import Intensity
from dist_ad.data.order import Draw
from dist_ad.data.tar_shards import TarShards
from dist_ad.data.volume_store import VolumeStore
from dist_ad.pet.intensity import to_network
from dist_ad.train.task import Batch

#: Decoded volumes are kept up to this size in each process; the rest are read each time.
CACHE_BYTES = 2 << 30


class Volumes:
    def __init__(self, store: VolumeStore, modalities: Sequence[str], intensity: Intensity, cache: bool = True) -> None:
        self.store, self.modalities, self.intensity = store, modalities, intensity
        self.names = store.cases()
        self._cache: dict[int, Batch] = {}
        self._room = CACHE_BYTES if cache else 0

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Batch:
        if index in self._cache:
            return self._cache[index]
        stored = {modality: self.store.read(self.names[index], modality) for modality in self.modalities}
        sample = {name: to_network(name, torch.from_numpy(x), self.intensity).half() for name, x in stored.items()}
        if (len(self._cache) + 1) * sum(volume.nbytes for volume in sample.values()) <= self._room:
            self._cache[index] = sample
        return sample

    def draw(self, draw: Draw) -> Batch:
        return self[draw.index]


class Sequences:
    def __init__(self, *folders: Path) -> None:
        """The folders hold different grids of the same sequences, in the same order."""
        self._shards = [TarShards(folder) for folder in folders]

    def __len__(self) -> int:
        return len(self._shards[0])

    def draw(self, draw: Draw) -> Batch:
        grids = (item for shards in self._shards for item in shards[draw.index].items())
        return {name: torch.from_numpy(grid).long().flatten() for name, grid in grids}
