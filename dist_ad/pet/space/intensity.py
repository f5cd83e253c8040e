"""Between physical values and the networks' scale, on which air is 0 and the ceiling is 1."""

import math

import torch
from torch import Tensor

from dist_ad.pet.settings import Intensity


def to_network(channel: str, values: Tensor, intensity: Intensity) -> Tensor:
    values = values.float()
    if channel == "ct":
        return (values / (2 * intensity.hu_limit) + 0.5).clamp(0, 1)
    suv = values.clamp(0, ceiling := intensity.suv_ceiling)
    return suv.log1p() / math.log1p(ceiling) if intensity.suv_scale == "log" else suv / ceiling


def to_suv(values: Tensor, intensity: Intensity) -> Tensor:
    values = values.float().clamp(0, 1)
    if intensity.suv_scale == "log":
        return torch.exp(values * math.log1p(intensity.suv_ceiling)) - 1
    return values * intensity.suv_ceiling
