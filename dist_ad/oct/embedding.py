"""Lays scans out in a plane by t-SNE of the VQ-GAN's pooled latents, which the triplet loss compares."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.files import digest
from dist_ad.models.runtime import Device
from dist_ad.oct.detector import VqganDetector
from dist_ad.oct.scan import Entry

MOST_SCANS = 2000


@torch.no_grad()
def embedding(detector: VqganDetector, entries: Sequence[Entry], device: Device) -> list[dict[str, Any]]:
    from sklearn.manifold import TSNE

    if len(entries) < 4:
        raise UserError(f"embed=true needs four test scans, and there are {len(entries)}.")
    chosen, latents = sorted(entries, key=lambda entry: digest(entry.name))[:MOST_SCANS], []
    encode = device.prepare(detector).vqgan.encode
    for entry in stop.between(chosen):
        image = torch.from_numpy(detector.view(entry.read())["image"]).to(device.place)
        with device.autocast():
            latents.append(F.normalize(encode(image[None, None] / 255).mean((2, 3))))
    layout = TSNE(perplexity=min(30, (len(chosen) - 1) / 3), init="random", random_state=0)
    points = layout.fit_transform(torch.cat(latents).float().cpu().numpy()).tolist()
    return [{"case": e.name, "label": e.label, "x": x, "y": y} for e, (x, y) in zip(chosen, points, strict=True)]
