"""Lays scans out in a plane by t-SNE of the VQ-GAN's pooled latents, which the triplet loss compares."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F

from dist_ad.config.execution import Runtime
from dist_ad.distributed import stop
from dist_ad.errors import UserError
from dist_ad.files import digest
from dist_ad.networks.runtime import Device
from dist_ad.oct.scan import OctCase
from dist_ad.pipeline.model import Model
from .network import Vqgan2d

MOST_SCANS = 2000


@torch.no_grad()
def embedding(model: Path, cases: Sequence[OctCase], runtime: Runtime) -> list[dict[str, Any]]:
    from sklearn.manifold import TSNE

    if len(cases) < 4:
        raise UserError(f"embed=true needs four test scans, and there are {len(cases)}.")
    chosen, latents = sorted(cases, key=lambda case: digest(case.name))[:MOST_SCANS], []
    predictor = Model(model).predictor.ready(device := Device.choose(runtime))
    encode = cast(Vqgan2d, predictor.vqgan).encode
    for case in stop.between(chosen):
        image = torch.from_numpy(predictor.prepared(case.read())[1]["image"]).to(device.place)
        with device.autocast():
            latents.append(F.normalize(encode(image[None, None] / 255).mean((2, 3))))
    layout = TSNE(perplexity=min(30, (len(chosen) - 1) / 3), init="random", random_state=0)
    points = layout.fit_transform(torch.cat(latents).float().cpu().numpy()).tolist()
    return [{"case": e.name, "label": e.label, "x": x, "y": y} for e, (x, y) in zip(chosen, points, strict=True)]
