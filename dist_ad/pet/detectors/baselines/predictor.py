"""The PET baselines: the excess over a network's reconstruction, or a z-score against the training scans."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from dist_ad.distributed import stop
from dist_ad.networks.baselines import build_baseline
from dist_ad.networks.weights import save_weights
from dist_ad.pet.predictor import PetPredictor, Scored
from dist_ad.pet.settings import TrainingImages
from dist_ad.pet.space.intensity import to_network, to_suv
from dist_ad.pet.space.volumes import Volumes
from dist_ad.stage import WEIGHTS, StageContext
from . import BaselineSettings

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


def learn_moments(images: TrainingImages, context: StageContext) -> None:
    volumes = Volumes(context, "train", ["pet"], images.intensity, cache=False)
    moments = Moments(images.field_of_view.shape)
    moments.learn(to_suv(volumes[index]["pet"], images.intensity) for index in stop.between(range(len(volumes))))
    save_weights(context.out / WEIGHTS, moments.state_dict())


class BaselinePredictor(PetPredictor):
    settings: BaselineSettings

    def __init__(self, settings: BaselineSettings) -> None:
        super().__init__(settings)
        shape, method = settings.field_of_view.shape, settings.method
        arguments = settings.baseline, shape, 1 + settings.use_ct
        self.baseline = Moments(shape) if method == "z_score" else build_baseline(method, *arguments)

    def score(self, suv: Tensor, ct: Tensor | None) -> Scored:
        network, intensity = self.baseline, self.settings.intensity
        clipped = suv.clamp(max=intensity.suv_ceiling)
        if isinstance(network, Moments):
            return Scored(((clipped - network.mean) / (network.deviation + LEAST_DEVIATION_SUV)).relu(), network.mean)
        channels = [to_network("pet", suv, intensity)]
        channels += [to_network("ct", ct, intensity)] if self.settings.use_ct and ct is not None else []
        with self.device.autocast():
            normal = to_suv(network(torch.stack(channels)[None])[0, 0], intensity)
        return Scored((clipped - normal).relu(), normal)
