"""From a B-scan to the score and the map of the feature detector."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from dist_ad.oct.anatomy.retina import TISSUE, VITREOUS, Retina, epithelium_seen, find_retina
from dist_ad.oct.anatomy.roi import resize
from dist_ad.oct.predictor import OctPredictor
from dist_ad.oct.scan import BScan
from dist_ad.pipeline.modality import Prediction
from .networks import PATCH, FrozenResNet, PatchMemory, Segmenter, patch_features, patches_inside
from .settings import FeaturesSettings

#: A scan's novelty is the mean over this many of its patches, about a seventh of the retina.
NOVEL_PATCHES = 60


class FeaturesPredictor(OctPredictor[Retina, tuple[np.ndarray, np.ndarray]]):
    def __init__(self, settings: FeaturesSettings) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = FrozenResNet(settings.backbone)
        self.outline = Segmenter(settings.backbone, settings.outline)
        self.memory = PatchMemory(settings.backbone, settings.memory)

    def view(self, scan: BScan) -> Retina:
        return find_retina(scan.pixels)

    def infer(self, views: Sequence[Retina]) -> list[tuple[np.ndarray, np.ndarray]]:
        with self.device.autocast():
            features = self.backbone(self.stack([view.image for view in views]))
            distances = self.memory(patch_features(features), patches_inside(self.stack([v.inside for v in views])))
            return list(zip(self.outline(features).sigmoid().cpu().numpy(), distances.cpu().numpy(), strict=True))

    def conclude(self, scan: BScan, view: Retina, output: tuple[np.ndarray, np.ndarray]) -> Prediction:
        (fluid, abnormal), distances = output
        # The optic disc has no epithelium, and looks unusual in every eye.
        seen = epithelium_seen(view.image)
        area = (np.sqrt((fluid + abnormal) / 2) * view.inside * (0.1 + 0.9 * seen)).sum() / 100
        distances = distances * (0.5 + 0.5 * seen.reshape(-1, PATCH).mean(1))
        novelty = np.sort(distances, axis=None)[-NOVEL_PATCHES:].mean()
        unfamiliar = (resize(distances, view.image.shape) - 1).clip(min=0)
        # The network is as sure of a cyst's walls as of its middle, and grey tells them apart.
        darkness = ((TISSUE - ndimage.gaussian_filter(view.image, 1)) / (TISSUE - VITREOUS)).clip(0, 1)
        lesion = (fluid * (0.35 + 0.35 * darkness) + 0.3 * abnormal) * (0.3 + 0.7 * seen)
        values = view.to_scan((lesion + 0.1 * unfamiliar) * view.inside, scan.pixels.shape)
        return Prediction(float(area * novelty**self.settings.score.novelty_power), values)
