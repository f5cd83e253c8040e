"""The PET baselines: the excess over a network's reconstruction, or a z-score against the training scans."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from dist_ad.config.pet import BaselineSettings, Sampling
from dist_ad.distributed.world import ALONE, World
from dist_ad.models.baselines import build_baseline
from dist_ad.models.runtime import Device
from dist_ad.pet.intensity import to_network, to_suv
from dist_ad.pet.model import PetModel

#: Added to the deviation, which is near zero in air.
LEAST_DEVIATION_SUV = 0.1


class Moments(nn.Module):
    """Each voxel's mean and standard deviation, in SUV."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        for name in ("mean", "deviation"):
            self.register_buffer(name, torch.zeros(*shape))

    def learn(self, volumes: Iterable[Tensor]) -> None:
        count, (total, squares) = 0, torch.zeros(2, *self.mean.shape, dtype=torch.float64)
        for volume in map(Tensor.double, volumes):
            count, total, squares = count + 1, total + volume, squares + volume.square()
        self.mean.copy_(total / count)
        self.deviation.copy_((squares / count - (total / count).square()).clamp(min=0).sqrt())


class Baseline(PetModel):
    KIND, SETTINGS = "pet_baseline", BaselineSettings
    settings: BaselineSettings

    def __init__(self, settings: BaselineSettings) -> None:
        super().__init__(settings)
        shape, method = settings.field_of_view.shape, settings.method
        self.baseline = (
            Moments(shape)
            if method == "z_score"
            else build_baseline(method, settings.baseline, shape, 1 + settings.use_ct)
        )

    def score(
        self, suv: Tensor, ct: Tensor | None, sampling: Sampling, device: Device, team: World = ALONE
    ) -> tuple[Tensor, Tensor, float]:
        network, intensity = self.baseline, self.settings.intensity
        clipped = suv.clamp(max=intensity.suv_ceiling)
        if isinstance(network, Moments):
            return ((clipped - network.mean) / (network.deviation + LEAST_DEVIATION_SUV)).clamp(min=0), network.mean, 0
        channels = [to_network("pet", suv, intensity)]
        channels += [to_network("ct", ct, intensity)] if self.settings.use_ct and ct is not None else []
        with device.autocast():
            normal = to_suv(network(torch.stack(channels)[None])[0, 0], intensity)
        return (clipped - normal).clamp(min=0), normal, 0
