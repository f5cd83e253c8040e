"""A denoising autoencoder for PET. It learns to take made-up blobs away, and marks what it takes from a new scan."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ad import extend as ad


def network(width: int) -> nn.Module:
    down = [nn.Conv3d(1, width, 4, 2, 1), nn.GELU(), nn.Conv3d(width, 4 * width, 4, 2, 1), nn.GELU()]
    up = [nn.ConvTranspose3d(4 * width, width, 4, 2, 1), nn.GELU(), nn.ConvTranspose3d(width, 1, 4, 2, 1)]
    return nn.Sequential(*down, nn.Conv3d(4 * width, 4 * width, 5, padding=2), nn.GELU(), *up)


class ExampleSettings(ad.PetModelSettings):
    width: int


class ExampleJob(ad.PetJob):
    width: int = 8
    training: ad.Training = ad.Training(epochs=30, batch_size=2, learning_rate=3e-3, schedule="cosine")

    @property
    def model(self) -> ExampleSettings:
        return ExampleSettings.of(self)


class Denoising(ad.Task):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.network = network(width)

    def forward(self, batch: ad.Batch, draws: Sequence[ad.Draw]) -> dict[str, Tensor]:
        scans = batch["pet"].float()[:, None]
        # Random numbers come from each sample's own seed, so that ranks and restarts change nothing.
        coarse = [side // 2 for side in scans.shape[2:]]
        noise = [torch.rand(1, *coarse, generator=torch.Generator().manual_seed(draw.seed)) for draw in draws]
        spots = (100 * (torch.stack(noise).to(scans.device, non_blocking=True) - 0.99)).relu()
        blobs = F.interpolate(spots, scans.shape[2:], mode="trilinear") * (scans > 0.01)
        return {ad.LOSS: (self.network(scans + blobs) - blobs).square().flatten(1).mean(1)}


class Train(ad.PetTraining):
    name = "denoiser"
    width: int

    def task(self, context: ad.StageContext, total_steps: int) -> Denoising:
        return Denoising(self.width)


class Predictor(ad.PetPredictor):
    def __init__(self, settings: ExampleSettings) -> None:
        super().__init__(settings)
        self.denoiser = network(settings.width)

    def score(self, suv: Tensor, ct: Tensor | None) -> ad.Scored:
        intensity = self.settings.intensity
        with self.device.autocast():
            excess = ad.to_suv(self.denoiser(ad.to_network("pet", suv, intensity)[None, None])[0, 0], intensity)
        return ad.Scored(map=excess, healed=(suv - excess).relu())


class ExampleDetector(ad.PetDetector[ExampleJob, ExampleSettings]):
    Job, Settings = ExampleJob, ExampleSettings

    def stages(self, job: ExampleJob) -> list[ad.Stage]:
        return [*ad.common_space(job), Train.of(job)]

    def build(self, settings: ExampleSettings) -> Predictor:
        return Predictor(settings)
