"""The trained OCT models. Each turns a B-scan into a score and a map."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from skimage.metrics import structural_similarity
from torch import Tensor

from dist_ad.config.oct import BaselineSettings, FeaturesSettings, VqganSettings
from dist_ad.errors import UserError
from dist_ad.models.baselines import build_baseline
from dist_ad.models.folder import Model
from dist_ad.models.runtime import Device
from dist_ad.models.vqgan2d import Vqgan2d
from dist_ad.oct.networks import PATCH, Backbone, Outline, PatchMemory, patch_features, patches_inside
from dist_ad.oct.retina import TISSUE, VITREOUS, Retina, epithelium_seen, find_retina
from dist_ad.oct.roi import resize, white_border
from dist_ad.oct.scan import BScan
from dist_ad.oct.views import Arrays, square_view

#: A scan's novelty is the mean over this many of its patches, about a seventh of the retina.
NOVEL_PATCHES = 60


@dataclass(frozen=True, eq=False)
class Finding:
    score: float
    #: On the scan's own grid.
    map: np.ndarray


def _stack(arrays: Sequence[np.ndarray], device: Device) -> Tensor:
    return torch.from_numpy(np.stack(arrays)[:, None]).to(device.place)


class Detector(Model, ABC):
    """Scoring has three steps, so that the first and the last can run in threads around one batch on the device."""

    @abstractmethod
    def view(self, scan: BScan) -> Any: ...

    @abstractmethod
    def infer(self, views: Sequence[Any], device: Device) -> Sequence[Any]: ...

    @abstractmethod
    def conclude(self, scan: BScan, view: Any, output: Any) -> Finding: ...

    def finding(self, scan: BScan, view: Any, output: Any) -> Finding:
        if not np.isfinite((found := self.conclude(scan, view, output)).score):
            raise UserError("The model gave a score that is not finite. Try runtime.precision=fp32.")
        return found


class Reconstructing(Detector):
    """Compares a scan with what its one network makes of it."""

    def view(self, scan: BScan) -> Arrays:
        return square_view(scan, self.settings.side)

    def infer(self, views: Sequence[Arrays], device: Device) -> list[np.ndarray]:
        [network] = self.children()
        return list(network(_stack([view["image"] for view in views], device) / 255).clamp(0, 1)[:, 0].cpu().numpy())

    def conclude(self, scan: BScan, view: Arrays, output: np.ndarray) -> Finding:
        image, score = view["image"].astype(np.float32) / 255, self.settings.score
        error = abs(image - output)
        _, similarity = structural_similarity(
            image, output, data_range=1, gaussian_weights=True, use_sample_covariance=False, full=True
        )
        values = (1 - score.ssim_share) * error ** (2 if score.error == "squared" else 1) + score.ssim_share * (
            1 - similarity
        )
        if score.kind == "peak":
            # Speckle, which no reconstruction matches, averages out of the signed error.
            side = len(image)
            local = abs(ndimage.gaussian_filter(image - output, side / 128)) * view["roi"]
            contrast = max(float(image[view["roi"]].std()), 0.01) if view["roi"].any() else 1
            error = ndimage.uniform_filter(local, (side // 8, side // 4)).max() / contrast
        return Finding(float(error.mean()), resize(values, scan.pixels.shape).clip(min=0) * ~white_border(scan.pixels))


class VqganDetector(Reconstructing):
    KIND, SETTINGS = "oct_vqgan", VqganSettings

    def __init__(self, settings: VqganSettings) -> None:
        super().__init__(settings)
        self.vqgan = Vqgan2d(settings.vqgan)


class BaselineDetector(Reconstructing):
    KIND, SETTINGS = "oct_baseline", BaselineSettings

    def __init__(self, settings: BaselineSettings) -> None:
        super().__init__(settings)
        self.baseline = build_baseline(settings.method, settings.baseline, (settings.side, settings.side))


class FeatureDetector(Detector):
    KIND, SETTINGS = "oct_features", FeaturesSettings
    settings: FeaturesSettings

    def __init__(self, settings: FeaturesSettings) -> None:
        super().__init__(settings)
        self.backbone = Backbone(settings.backbone)
        self.outline = Outline(settings.backbone, settings.outline)
        self.memory = PatchMemory(settings.backbone, settings.memory)

    def view(self, scan: BScan) -> Retina:
        return find_retina(scan.pixels)

    def infer(self, views: Sequence[Retina], device: Device) -> list[tuple[np.ndarray, np.ndarray]]:
        features = self.backbone(_stack([view.image for view in views], device))
        distances = self.memory(patch_features(features), patches_inside(_stack([v.inside for v in views], device)))
        return list(zip(self.outline(features).sigmoid().cpu().numpy(), distances.cpu().numpy(), strict=True))

    def conclude(self, scan: BScan, view: Retina, output: tuple[np.ndarray, np.ndarray]) -> Finding:
        (fluid, abnormal), distances = output
        # The optic disc has no epithelium, and looks unusual in every eye.
        seen = epithelium_seen(view.image)
        area = (np.sqrt((fluid + abnormal) / 2) * view.inside * (0.1 + 0.9 * seen)).sum() / 100
        distances = distances * (0.5 + 0.5 * seen.reshape(-1, PATCH).mean(1))
        novelty = np.sort(distances, axis=None)[-NOVEL_PATCHES:].mean()
        unfamiliar = (resize(distances, view.image.shape) - 1).clip(min=0)
        # The network is as sure of a cyst's walls as of its middle, and grey tells them apart.
        darkness = ((TISSUE - ndimage.gaussian_filter(view.image, 1)) / (TISSUE - VITREOUS)).clip(0, 1)
        values = (
            (fluid * (0.35 + 0.35 * darkness) + 0.3 * abnormal) * (0.3 + 0.7 * seen) + 0.1 * unfamiliar
        ) * view.inside
        return Finding(
            float(area * novelty**self.settings.score.novelty_power), view.to_scan(values, scan.pixels.shape)
        )


def detector_class(kind: str) -> type[Detector]:
    classes: list[type[Detector]] = [VqganDetector, BaselineDetector, FeatureDetector]
    return next(own for own in classes if kind == own.KIND)
