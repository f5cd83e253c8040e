"""The trained PET/CT model: three networks that turn a scan into an anomaly map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dist_ad.config.load import flatten
from dist_ad.config.pet import DetectorSettings, Sampling
from dist_ad.distributed.world import ALONE, World
from dist_ad.errors import UserError
from dist_ad.files import seed_from
from dist_ad.models.folder import Model
from dist_ad.models.performer import Performer
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan3d import Vqgan3d
from dist_ad.pet.heal import chances, heal
from dist_ad.pet.intensity import to_network
from dist_ad.pet.scan import Scan
from dist_ad.pet.scoring import reconstruct, score_samples
from dist_ad.pet.space import to_scan, view
from dist_ad.pet.template import Template


def build_performer(settings: DetectorSettings) -> Performer:
    ct_codes = settings.ct_vqgan.codebook.codes if settings.ct_vqgan else 0
    return Performer(settings.performer, settings.token_grid, settings.pet_vqgan.codebook.codes, ct_codes)


def build_template(settings: DetectorSettings) -> Template | None:
    return Template(settings.performer.use_ct) if settings.field_of_view.registration == "affine" else None


@dataclass(frozen=True, eq=False)
class Maps:
    """On the scan's own grid. Outside `assessed`, the score is 0 and `healed` is the scan itself."""

    score: np.ndarray
    healed: np.ndarray
    assessed: np.ndarray
    marked_share: float
    warnings: Sequence[str] = ()


class Detector(Model):
    KIND, SETTINGS = "pet_performer", DetectorSettings
    settings: DetectorSettings

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__(settings)
        self.template = build_template(settings)
        self.pet_vqgan = Vqgan3d(settings.pet_vqgan)
        self.ct_vqgan = Vqgan3d(settings.ct_vqgan) if settings.ct_vqgan else None
        self.performer = build_performer(settings)
        self.eval()

    @staticmethod
    def settings_of(description: dict[str, Any]) -> dict[str, Any]:
        # Format 1 has no template.
        unregistered = {"field_of_view.registration": "none"} if description["format_version"] == 1 else {}
        return flatten(description["settings"]) | unregistered

    def ready(self, device: Device) -> Self:
        """For scoring alone. Autocast would convert these weights in each of healing's thousands of steps."""
        for module in self.modules() if device.bf16 else ():
            if isinstance(module, torch.nn.Linear):
                module.bfloat16()
        return device.prepare(self)

    def tokenise(self, suv: Tensor, ct: Tensor | None) -> tuple[Tensor, Tensor | None]:
        def tokens(vqgan: Vqgan3d, modality: str, values: Tensor) -> Tensor:
            return vqgan.tokenise(to_network(modality, values, self.settings.intensity)[None, None]).flatten(1)

        ct_tokens = tokens(self.ct_vqgan, "ct", ct) if self.ct_vqgan and ct is not None else None
        return tokens(self.pet_vqgan, "pet", suv), ct_tokens

    def _heal(
        self,
        tokens: Tensor,
        ct: Tensor | None,
        marked: Tensor,
        seeds: list[int],
        block: int,
        mine: slice,
        device: Device,
    ) -> Tensor:
        """The sequences in `mine`. Each is healed with the rest of its block, since rounding can vary with a batch."""
        healed = [tokens[:0]]
        for start in range(0, len(seeds), block):
            if max(start, mine.start) < min(start + block, mine.stop):
                generators = (torch.Generator().manual_seed(seed) for seed in seeds[start : start + block])
                noise = torch.stack([torch.rand(len(marked), generator=generator) for generator in generators])
                sequences = heal(self.performer, tokens, ct, marked, noise.to(tokens.device), device)
                healed.append(sequences[max(0, mine.start - start) : mine.stop - start])
        return torch.cat(healed).unflatten(1, self.performer.grid)

    @torch.no_grad()
    def score(
        self, suv: Tensor, ct: Tensor | None, sampling: Sampling, device: Device, team: World = ALONE
    ) -> tuple[Tensor, Tensor, float]:
        """On the model's grid: the map, the healed scan, and the share of tokens that were marked."""
        with device.autocast():
            tokens, ct = self.tokenise(suv, ct)
            marked = chances(self.performer, tokens, ct) < sampling.mark_below
            # The case is known by its tokens, so its result does not depend on its name or on its neighbours.
            case = seed_from(sampling.seed, *tokens[0].tolist())
            seeds = [seed_from(case, sequence) for sequence in range(sampling.sequences)]
            mine = team.spans(len(seeds))[team.rank]
            sequences = self._heal(tokens, ct, marked, seeds, sampling.block, mine, device)
            samples = reconstruct(self.pet_vqgan, sequences, seeds[mine], sampling.decodes)
        results = score_samples(samples, suv, self.settings.score, self.settings.intensity, device, team)
        return *results, float(marked.float().mean())

    def examine(self, scan: Scan, sampling: Sampling, device: Device, team: World = ALONE) -> Maps:
        """The ranks of `team` divide the sequences, and all get the result."""
        if self.ct_vqgan and scan.ct is None:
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


def detector_class(kind: str) -> type[Detector]:
    return {Detector.KIND: Detector}[kind]
