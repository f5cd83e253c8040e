"""The trained PET/CT model: three networks and an atlas, which turn a scan into an anomaly map."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dist_ad.config.layers import flatten
from dist_ad.config.pet import DetectorSettings, Sampling, absent_from_pet
from dist_ad.distributed.world import ALONE, World
from dist_ad.files import digest, seed_from
from dist_ad.models.performer import Performer
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan3d import Vqgan3d
from dist_ad.pet.atlas import Atlas
from dist_ad.pet.baseline import Baseline
from dist_ad.pet.heal import chances, heal
from dist_ad.pet.healed import kept
from dist_ad.pet.intensity import to_network
from dist_ad.pet.model import PetModel
from dist_ad.pet.scoring import observed, outline, reconstruct, score_samples, surprise, weighed
from dist_ad.train.averaging import weights_digest


def build_performer(settings: DetectorSettings) -> Performer:
    ct_codes = settings.ct_vqgan.codebook.codes if settings.ct_vqgan else 0
    return Performer(settings.performer, settings.token_grid, settings.pet_vqgan.codebook.codes, ct_codes)


class Detector(PetModel):
    KIND, SETTINGS = "pet_performer", DetectorSettings
    settings: DetectorSettings
    healed_folder: Path | None = None

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__(settings)
        self.atlas = Atlas(settings.field_of_view.shape) if settings.score.atlas_weight else None
        self.pet_vqgan = Vqgan3d(settings.pet_vqgan)
        self.ct_vqgan = Vqgan3d(settings.ct_vqgan) if settings.ct_vqgan else None
        self.performer = build_performer(settings)
        self.eval()

    @staticmethod
    def settings_of(description: dict[str, Any]) -> dict[str, Any]:
        return flatten(description["settings"]) | absent_from_pet(description["format_version"])

    def ready(self, device: Device, run: Path | None = None) -> Self:
        self.healed_folder = run and run / "healed" / weights_digest(self.performer.state_dict())
        return super().ready(device)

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
        """The ranks of `team` divide the sequences."""
        with device.autocast():
            tokens, ct = self.tokenise(suv, ct)
            likelihoods = chances(self.performer, tokens, ct)
            marked = likelihoods < sampling.mark_below
            # The case is known by its tokens, so its result does not depend on its name or on its neighbours.
            case = seed_from(sampling.seed, *tokens[0].tolist())
            seeds = [seed_from(case, sequence) for sequence in range(sampling.sequences)]
            mine = team.spans(len(seeds))[team.rank]
            healing = partial(self._heal, tokens, ct, marked, seeds, sampling.block, mine, device)
            if self.healed_folder and team.size == 1:
                given = [case, None if ct is None else ct.tolist(), sampling.model_dump(exclude={"decodes"})]
                file = self.healed_folder / f"{digest(given)}.safetensors"
                healing = partial(kept, file, healing)
            sequences = healing().to(tokens.device)
            samples = reconstruct(self.pet_vqgan, sequences, seeds[mine], sampling.decodes)
        scores, healed = score_samples(samples, suv, self.settings.score, self.settings.intensity, device, team)
        return self._refine(scores, suv, healed, likelihoods), healed, float(marked.float().mean())

    def _refine(self, scores: Tensor, suv: Tensor, healed: Tensor, likelihoods: Tensor) -> Tensor:
        settings = self.settings
        uptake = observed(suv, settings.intensity)
        if weight := settings.score.surprise_weight:
            scores = weighed(scores, surprise(likelihoods.view(self.performer.grid), settings.pet_vqgan.stride), weight)
        if self.atlas:
            scores = weighed(scores, self.atlas(uptake), settings.score.atlas_weight)
        if not settings.score.outline_mm:
            return scores
        spacing_mm = self.template.spacing_mm if self.template else settings.field_of_view.known_spacing_mm
        radii = [round(settings.score.outline_mm / side) for side in spacing_mm]
        return outline(scores, (uptake - healed).relu(), radii, settings.growing)


def detector_class(kind: str) -> type[PetModel]:
    return Baseline if kind == Baseline.KIND else Detector
