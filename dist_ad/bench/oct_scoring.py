"""Scoring B-scans, from pixels in memory to a score and a map on the scan's grid: ours, and anomalib's PatchCore."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ad.bench.workloads import Work
from dist_ad.networks.runtime import Device
from dist_ad.oct.anatomy.roi import resize
from dist_ad.oct.detectors.features.predictor import FeaturesPredictor
from dist_ad.oct.detectors.features.settings import FeaturesJob
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.scan import BScan, OctCase
from dist_ad.pipeline.detect import predict_each
from dist_ad.progress import Progress

SCANS, SHAPE = 32, (496, 512)
#: A 1% coreset of about 600 scans.
PATCHCORE_MEMORY = 6000


def _scans() -> list[np.ndarray]:
    return [resize(phantom(seed, seed % 2 == 1)[0], SHAPE).astype(np.uint8) for seed in range(SCANS)]


def ours(job: FeaturesJob, device: Device) -> Work:
    predictor = FeaturesPredictor(job.model).ready(device)
    for buffer in predictor.memory.buffers():
        buffer.normal_()
    blank: dict[str, Any] = dict.fromkeys(("name", "source", "stamp", "annotation_stamp", "patient", "split", "volume"))
    cases = [OctCase(**blank, label="unknown", position=0, load=lambda _, x=x: BScan(x)) for x in _scans()]  # type: ignore[misc]

    def run() -> None:
        with Progress("detect", len(cases), visible=False) as progress:
            assert not predict_each(predictor, cases, lambda *_: None, progress)

    return Work.of(run, title=f"Score {SCANS} B-scans of {SHAPE[1]}x{SHAPE[0]}")


def patchcore_model(pretrained: bool) -> Any:
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    return PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2.racm_in1k", pretrained).eval()


def patchcore_input(scans: Sequence[np.ndarray], place: torch.device) -> Tensor:
    """As anomalib's own preprocessing."""
    grey = torch.from_numpy(np.stack([resize(scan, (256, 256)) for scan in scans])).to(place)[:, None] / 255
    mean, spread = (grey.new_tensor(x).view(1, 3, 1, 1) for x in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    return (grey - mean) / spread


def patchcore(_: FeaturesJob, device: Device, channels_last: bool) -> Work:
    model, scans = patchcore_model(pretrained=False), _scans()
    model.memory_bank = torch.randn(PATCHCORE_MEMORY, 1536)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model.to(device.place, memory_format=layout)
    if device.compile:
        model.feature_extractor.compile()

    @torch.no_grad()
    def run() -> None:
        for first in range(0, len(scans), FeaturesPredictor.batch_size):
            batch = patchcore_input(scans[first : first + FeaturesPredictor.batch_size], device.place)
            with device.autocast():
                found = model(batch.to(memory_format=layout))
            F.interpolate(found.anomaly_map.float(), SHAPE, mode="bilinear").cpu()

    return Work.of(run)
