"""`python -m dist_ad.bench.oct_quality DATA MODEL...`: OCT models beside PatchCore, on validation scans.

It gives the AUROC on the scans as they are, and the AUPRC and best Dice on the normal ones after they are given
synthetic fluid, white borders, and another scale and noise level. That fluid is not made as the training negatives are.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage

from dist_ad.bench.oct_scoring import patchcore_input, patchcore_model
from dist_ad.config.execution import Runtime
from dist_ad.evaluation.metrics import PooledPrecision, auroc
from dist_ad.networks.runtime import Device
from dist_ad.oct.anatomy.retina import find_retina
from dist_ad.oct.anatomy.roi import resize
from dist_ad.oct.modality import OCT
from dist_ad.oct.scan import BScan
from dist_ad.pipeline.modality import Prediction
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.shard import find_cases

Scorer = Callable[[BScan], Prediction]


def with_fluid_from_elsewhere(pixels: np.ndarray, seed: int) -> BScan:
    rng, retina = np.random.default_rng(seed), find_retina(pixels)
    inside = retina.to_scan(retina.inside.astype(np.float32), pixels.shape) > 0.5
    (height, width), top, thickness = pixels.shape, inside.argmax(0), inside.sum(0).clip(min=1)
    (rows, columns), fluid, site = np.ogrid[:height, :width], np.zeros(pixels.shape, bool), rng.uniform(0.3, 0.7)
    for _ in range(rng.integers(1, 7)):
        at = int(width * np.clip(rng.normal(site, 0.05), 0, 0.99))
        down = (rows - top[at] - thickness[at] * rng.uniform(0.35, 0.65)) / (thickness[at] * rng.uniform(0.07, 0.22))
        fluid |= inside & (down**2 + ((columns - at) / (width * rng.uniform(0.007, 0.03))) ** 2 < 1)
    image = pixels / 255
    image -= ndimage.gaussian_filter(1.0 * fluid, 0.7) * (image - np.quantile(image, 0.3)) * rng.uniform(0.6, 0.95)

    shape = int(height * rng.uniform(1.3, 2)), int(width * rng.uniform(1.1, 1.8))
    image = resize(image, shape).clip(min=0) ** rng.uniform(0.75, 1.2)
    image = image + rng.normal(0, rng.uniform(0.03, 0.1), shape) * (0.6 + image)
    angle, shift = rng.uniform(-7, 7), (0, int(rng.uniform(-25, 25)))

    def tilt(values: np.ndarray, fill: int) -> np.ndarray:
        picture = Image.fromarray((255 * values.clip(0, 1)).astype(np.uint8))
        return np.array(picture.rotate(angle, Image.Resampling.BILINEAR, translate=shift, fillcolor=fill))

    return BScan(tilt(image, 255), "lesions", tilt(1.0 * resize(fluid, shape), 0) > 127)


def greedy_coreset(points: torch.Tensor, count: int) -> list[int]:
    """Each next point is the farthest from those before, as in anomalib, whose own loop takes half an hour.

    Distances only fall, so the choice stays among the farthest few until they sink to the level of the rest.
    """
    chosen, counted, distances = [0], 0, torch.full_like(points[:, 0], torch.inf)
    while len(chosen) < count:
        to_new = torch.cat([torch.cdist(part, points[chosen[counted:]]).amin(1) for part in points.split(1 << 14)])
        distances, counted = distances.minimum(to_new), len(chosen)
        own, places = distances.topk(min(4096, len(points)))
        rest, few = float(own[-1]), points[places]
        while len(chosen) < count and own.max() >= rest:
            chosen.append(int(places[best := own.argmax()]))
            own = own.minimum((few - few[best]).norm(dim=1))
    return chosen


def _patchcore(training: Sequence[BScan], device: Device) -> Scorer:
    model = patchcore_model(pretrained=True).to(device.place)
    model.training = True
    for scan in (scan for scan in training if scan.label == "normal"):
        with device.autocast():
            model(patchcore_input([scan.pixels], device.place))
    patches, model.training = torch.cat(model.embedding_store), False
    model.embedding_store.clear()
    projection = torch.randn(patches.shape[1], 128, generator=torch.Generator().manual_seed(0)).to(device.place)
    points = torch.cat([part.float() @ projection for part in patches.split(8192)])
    model.memory_bank = patches[greedy_coreset(points, len(points) // 100)].float()

    def score(scan: BScan) -> Prediction:
        found = model(patchcore_input([scan.pixels], device.place))
        return Prediction(float(found.pred_score), resize(found.anomaly_map[0, 0].cpu().numpy(), scan.pixels.shape))

    return score


@torch.no_grad()
def main(data: Path, models: Sequence[Path]) -> None:
    cases, device = find_cases(OCT, data), Device.choose(Runtime())
    training, validation = ([case.read() for case in cases if case.split == split] for split in ("train", "val"))
    normal = [scan for scan in validation if scan.label == "normal"]
    shifted = [with_fluid_from_elsewhere(scan.pixels, seed) for seed, scan in enumerate(normal)]
    print("AUROC     AUPRC  Best Dice")
    for model in [*models, None]:
        score = Model(model).predictor.ready(device).predict if model else _patchcore(training, device)
        area = auroc([score(scan).score for scan in validation], [scan.label == "lesions" for scan in validation])
        pixels = PooledPrecision()
        for scan in shifted:
            pixels.add(score(scan).map, np.asarray(scan.mask))
        print(f"{area:.3f}  {pixels.value():8.3f}  {pixels.best_dice()[0]:9.3f}  {model or 'PatchCore'}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
