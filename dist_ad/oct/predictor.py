"""What OCT predictors share, and the scoring of a B-scan against its reconstruction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from pydantic import PositiveFloat
from scipy import ndimage
from skimage.metrics import structural_similarity
from torch import Tensor, nn

from dist_ad.evaluation.competence import Readings
from dist_ad.oct.anatomy.cutout import Cutout, cut_out
from dist_ad.oct.anatomy.roi import resize, square_view, white_border
from dist_ad.oct.scan import Arrays, BScan
from dist_ad.oct.settings import ReconstructionSettings
from dist_ad.pipeline.modality import Prediction
from dist_ad.pipeline.predictor import Options, Predictor


class OctOptions(Options):
    pixel_threshold: PositiveFloat


class OctPredictor[View, Output](Predictor[BScan, View, Output, Prediction]):
    Options, batch_size = OctOptions, 8

    def stack(self, arrays: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(arrays)[:, None]).to(self.device.place)

    def part_to_score(self, scan: BScan) -> Cutout:
        return cut_out(scan)

    def inspect(self, scan: BScan, view: View) -> Readings:
        return (scan if isinstance(scan, Cutout) else cut_out(scan)).readings()

    def on_whole_scan(self, scan: BScan, part: BScan, prediction: Prediction) -> Prediction:
        assert isinstance(part, Cutout)
        values = np.zeros(scan.pixels.shape, prediction.map.dtype)
        values[part.box] = prediction.map
        return replace(prediction, map=values)


class Reconstructing(OctPredictor[Arrays, np.ndarray]):
    """Compares a scan with what one network makes of it. `stage` is the name of the stage that trains that network."""

    def __init__(self, settings: ReconstructionSettings, stage: str, network: nn.Module) -> None:
        super().__init__()
        self.settings = settings
        self.add_module(stage, network)

    def view(self, scan: BScan) -> Arrays:
        return square_view(scan, self.settings.side)

    def infer(self, views: Sequence[Arrays]) -> list[np.ndarray]:
        [network] = self.children()
        with self.device.autocast():
            return list(network(self.stack([view["image"] for view in views]) / 255).clamp(0, 1)[:, 0].cpu().numpy())

    def conclude(self, scan: BScan, view: Arrays, output: np.ndarray) -> Prediction:
        image, score = view["image"].astype(np.float32) / 255, self.settings.score
        error = abs(image - output)
        _, similarity = structural_similarity(
            image, output, data_range=1, gaussian_weights=True, use_sample_covariance=False, full=True
        )
        power = 2 if score.error == "squared" else 1
        values = (1 - score.ssim_share) * error**power + score.ssim_share * (1 - similarity)
        if score.kind == "peak":
            # Speckle, which no reconstruction matches, averages out of the signed error.
            side = len(image)
            local = abs(ndimage.gaussian_filter(image - output, side / 128)) * view["roi"]
            contrast = max(float(image[view["roi"]].std()), 0.01) if view["roi"].any() else 1
            error = ndimage.uniform_filter(local, (side // 8, side // 4)).max() / contrast
        values = resize(values, scan.pixels.shape).clip(min=0) * ~white_border(scan.pixels)
        return Prediction(float(error.mean()), values)
