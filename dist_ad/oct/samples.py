"""What the loop reads: resampled B-scans, alone or each with a positive."""

from pathlib import Path

import numpy as np
import torch

from dist_ad.data.order import Draw
from dist_ad.data.tar_shards import TarShards
from dist_ad.errors import UserError
from dist_ad.files import seed_from
from dist_ad.train.task import Batch


class Views:
    def __init__(self, folder: Path) -> None:
        self._shards = TarShards(folder)
        if not len(self._shards):
            raise UserError(f"No retina was found in any of the {folder.name} scans. Are they OCT B-scans?")

    def __len__(self) -> int:
        return len(self._shards)

    def _read(self, index: int) -> Batch:
        return {name: torch.from_numpy(values)[None] for name, values in self._shards[index].items()}

    def draw(self, draw: Draw) -> Batch:
        return self._read(draw.index)


class Pairs(Views):
    def __init__(self, folder: Path, positive: str) -> None:
        super().__init__(folder)
        self._same_patient = positive == "same_patient"
        self._patients = np.unique([record["patient"] for record in self._shards.records], return_inverse=True)[1]

    def share_without_positive(self) -> float:
        scans_of_patient = np.bincount(self._patients)[self._patients]
        return float(np.mean(scans_of_patient == (1 if self._same_patient else len(self))))

    def positive(self, draw: Draw) -> int:
        """The anchor itself, where no other scan will do."""
        suitable = (self._patients == self._patients[draw.index]) == self._same_patient
        suitable[draw.index] = False
        choices = np.flatnonzero(suitable)
        return int(choices[seed_from(draw.seed, "positive") % len(choices)]) if len(choices) else draw.index

    def draw(self, draw: Draw) -> Batch:
        positive = self._read(self.positive(draw))
        return self._read(draw.index) | {"positive": positive["image"], "positive_roi": positive["roi"]}
