"""What all PET models share: a scan goes to the model's field of view, and its map comes back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dist_ad.config.pet import ModelSettings, Sampling
from dist_ad.distributed.world import ALONE, World
from dist_ad.errors import UserError
from dist_ad.models.folder import Model
from dist_ad.models.runtime import Device
from dist_ad.pet.scan import Scan
from dist_ad.pet.space import to_scan, view
from dist_ad.pet.template import Template


def build_template(settings: ModelSettings) -> Template | None:
    return Template(settings.use_ct) if settings.field_of_view.registration == "affine" else None


@dataclass(frozen=True, eq=False)
class Maps:
    """On the scan's own grid. Outside `assessed`, the score is 0 and `healed` is the scan itself."""

    score: np.ndarray
    healed: np.ndarray
    assessed: np.ndarray
    marked_share: float
    warnings: Sequence[str] = ()


class PetModel(Model, ABC):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.template = build_template(settings)

    def ready(self, device: Device, run: Path | None = None) -> Self:
        """For scoring alone. `run` is a folder in which to keep work for a job's other variants."""
        # Autocast would convert these weights in each of healing's thousands of steps.
        for module in self.modules() if device.bf16 else ():
            if isinstance(module, torch.nn.Linear):
                module.bfloat16()
        return device.prepare(self).eval()

    @abstractmethod
    def score(
        self, suv: Tensor, ct: Tensor | None, sampling: Sampling, device: Device, team: World = ALONE
    ) -> tuple[Tensor, Tensor, float]:
        """On the model's grid: the map, the scan's normal form in SUV, and the share of tokens that were marked."""

    @torch.no_grad()
    def examine(self, scan: Scan, sampling: Sampling, device: Device, team: World = ALONE) -> Maps:
        """All the ranks of `team` get the result."""
        if self.settings.use_ct and scan.ct is None:
            raise UserError("This model attends to CT, and the study has none. Add it, or use a PET-only model.")
        seen = view(scan, self.settings.field_of_view, self.template, device.place)
        *results, marked_share = self.score(seen.suv, seen.ct, sampling, device, team)
        maps, grid = torch.stack(results), seen.grid
        if self.template:
            maps, grid = self.template.learned_part(maps, grid)
        (score, healed), assessed = to_scan(maps, grid, scan.suv.grid)
        if not np.isfinite(score).all():
            raise UserError("The model gave scores that are not finite. Try runtime.precision=fp32.")
        healed = np.where(assessed, healed, scan.suv.voxels)
        return Maps(score, healed, assessed, marked_share, seen.warnings)
