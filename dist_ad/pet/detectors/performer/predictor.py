"""Four networks and an atlas, which turn a scan into an anomaly map."""

from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from dist_ad.distributed.world import ALONE, World
from dist_ad.files import digest, seed_from
from dist_ad.networks.runtime import Device
from dist_ad.pet.detectors.unet.network import Unet
from dist_ad.pet.detectors.unet.predictor import log_odds
from dist_ad.pet.detectors.unet.settings import EVEN_ODDS
from dist_ad.pet.predictor import PetOptions, PetPredictor, Scored
from dist_ad.pet.space.atlas import Atlas
from dist_ad.pet.space.intensity import to_network
from dist_ad.pet.space.view import field_box
from dist_ad.train.checkpoints import weights_digest
from .healing import heal, kept, token_probabilities
from .scoring import log_evidence, observed, reconstruct, refine_edges, score_samples, surprise, weighed
from .settings import PerformerSettings, Sampling
from .transformer import Performer
from .vqgan import Vqgan3d


class PerformerOptions(PetOptions):
    sampling: Sampling


class PerformerPredictor(PetPredictor):
    Options, divides_a_scan = PerformerOptions, True
    settings: PerformerSettings
    healed_folder: Path | None = None

    def __init__(self, settings: PerformerSettings) -> None:
        super().__init__(settings)
        self.atlas = Atlas(settings.field_of_view.shape) if settings.score.atlas_weight or settings.unet else None
        self.unet = Unet(settings.unet) if settings.unet else None
        self.margin_step = settings.unet.stride if settings.unet else 0
        self.pet_vqgan = Vqgan3d(settings.pet_vqgan)
        self.ct_vqgan = Vqgan3d(settings.ct_vqgan) if settings.ct_vqgan else None
        self.performer = Performer(settings.performer, settings.token_grid, *settings.codes)
        self.sampling = settings.sampling

    def configure(self, options: PerformerOptions) -> None:  # type: ignore[override]
        super().configure(options)
        self.sampling = options.sampling

    def ready(self, device: Device, team: World = ALONE, cache: Path | None = None) -> Self:
        self.healed_folder = cache and cache / "healed" / weights_digest(self.performer.state_dict())
        # Autocast would convert these weights in each of healing's thousands of steps.
        for module in self.performer.modules() if device.bf16 else ():
            if isinstance(module, torch.nn.Linear):
                module.bfloat16()
        return super().ready(device, team, cache)

    def tokenise(self, suv: Tensor, ct: Tensor | None) -> tuple[Tensor, Tensor | None]:
        def tokens(vqgan: Vqgan3d, channel: str, values: Tensor) -> Tensor:
            return vqgan.tokenise(to_network(channel, values, self.settings.intensity)[None, None]).flatten(1)

        ct_tokens = tokens(self.ct_vqgan, "ct", ct) if self.ct_vqgan and ct is not None else None
        return tokens(self.pet_vqgan, "pet", suv), ct_tokens

    def _heal(self, tokens: Tensor, ct: Tensor | None, marked: Tensor, seeds: list[int], mine: slice) -> Tensor:
        """The sequences in `mine`. Each is healed with the rest of its block, since rounding can vary with a batch."""
        healed, block = [tokens[:0]], self.sampling.block
        for start in range(0, len(seeds), block):
            if max(start, mine.start) < min(start + block, mine.stop):
                generators = (torch.Generator().manual_seed(seed) for seed in seeds[start : start + block])
                noise = torch.stack([torch.rand(len(marked), generator=generator) for generator in generators])
                sequences = heal(self.performer, tokens, ct, marked, noise.to(tokens.device), self.device)
                healed.append(sequences[max(0, mine.start - start) : mine.stop - start])
        return torch.cat(healed).unflatten(1, self.performer.grid)

    def score(self, suv: Tensor, ct: Tensor | None) -> Scored:
        """Beyond the field of view, and without a CT to attend to, the U-Net judges alone."""
        ct = ct if self.settings.use_ct else None
        if not (self.unet and self.atlas):
            return self.by_healing(suv, ct)
        with self.device.autocast():
            logits, healed = log_odds(self.unet, self.atlas, suv, ct, self.spacing_mm)
        marked_fraction = 0.0
        if ct is not None or not self.settings.use_ct:
            field = field_box(suv.shape, self.settings.field_of_view.shape)
            scores, _, marked_fraction = self.by_healing(suv[field], None if ct is None else ct[field])
            logits[field] += log_evidence(scores)
        return Scored((logits + EVEN_ODDS).relu(), healed, marked_fraction)

    def by_healing(self, suv: Tensor, ct: Tensor | None) -> Scored:
        """The ranks of the team divide the sequences."""
        sampling, device, team = self.sampling, self.device, self.team
        with device.autocast():
            tokens, ct = self.tokenise(suv, ct)
            probabilities = token_probabilities(self.performer, tokens, ct)
            marked = probabilities < sampling.mark_below
            # The case is known by its tokens, so its result does not depend on its name or on its neighbours.
            case = seed_from(sampling.seed, *tokens[0].tolist())
            seeds = [seed_from(case, sequence) for sequence in range(sampling.sequences)]
            mine = team.spans(len(seeds))[team.rank]
            healing = partial(self._heal, tokens, ct, marked, seeds, mine)
            if self.healed_folder and team.size == 1:
                given = [case, None if ct is None else ct.tolist(), sampling.model_dump(exclude={"decodes"})]
                file = self.healed_folder / f"{digest(given)}.safetensors"
                healing = partial(kept, file, healing)
            sequences = healing().to(tokens.device)
            samples = reconstruct(self.pet_vqgan, sequences, seeds[mine], sampling.decodes)
        scores, healed = score_samples(samples, suv, self.settings.score, self.settings.intensity, device, team)
        return Scored(self._refine(scores, suv, healed, probabilities), healed, float(marked.float().mean()))

    def _refine(self, scores: Tensor, suv: Tensor, healed: Tensor, probabilities: Tensor) -> Tensor:
        settings = self.settings
        uptake = observed(suv, settings.intensity)
        if weight := settings.score.surprise_weight:
            evidence = surprise(probabilities.view(self.performer.grid), settings.pet_vqgan.stride)
            scores = weighed(scores, evidence, weight)
        if self.atlas and settings.score.atlas_weight:
            scores = weighed(scores, self.atlas(uptake), settings.score.atlas_weight)
        if not settings.score.outline_mm:
            return scores
        radii = [round(settings.score.outline_mm / side) for side in self.spacing_mm]
        return refine_edges(scores, (uptake - healed).relu(), radii, settings.growing)
