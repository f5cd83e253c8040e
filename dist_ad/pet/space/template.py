"""The model's common space: the mean anatomy of its training scans, and the field of view that it has there."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dist_ad.distributed.threads import in_helpers
from dist_ad.imaging.volume import Grid, transform
from dist_ad.ops.warp import warp
from dist_ad.pet.scan import BODY_SUV
from dist_ad.pet.settings import FieldOfView
from dist_ad.pet.space.registration import STEP_MM, TEMPLATE, Fit, Sketch, register

#: The template is known where this fraction of the scans reach.
LEAST_COVERAGE = 0.4


def _mean(sketches: Sequence[Sketch], placements: Sequence[np.ndarray]) -> Tensor:
    total, count = torch.zeros(len(sketches[0].values), *TEMPLATE.shape), torch.zeros(TEMPLATE.shape)
    for sketch, to_template in zip(sketches, placements, strict=True):
        to_source = np.linalg.inv(to_template @ sketch.affine) @ TEMPLATE.affine
        values, inside = warp(torch.from_numpy(sketch.values), to_source, TEMPLATE.shape)
        total, count = total + values, count + inside
    return torch.cat([(count >= LEAST_COVERAGE * len(sketches))[None], total / count.clamp(min=1)])


class Template(nn.Module):
    anatomy: Tensor
    #: From the model's voxels to the template's millimetres.
    field_affine: Tensor

    def __init__(self, use_ct: bool) -> None:
        super().__init__()
        self.use_ct = use_ct
        self.register_buffer("anatomy", torch.zeros(2 + use_ct, *TEMPLATE.shape, dtype=torch.float16))
        self.register_buffer("field_affine", torch.eye(4, dtype=torch.float64))

    @property
    def spacing_mm(self) -> tuple[float, ...]:
        return tuple(self.field_affine.diagonal()[:3].tolist())

    def learned_planes(self, planes: int, to_the_edge: bool) -> slice:
        """Of the field's `planes`, those that the training scans reach. In the others, the networks expect air."""
        known_mm = self.anatomy[0].flatten(0, 1).any(0).nonzero()[[0, -1], 0] * STEP_MM + TEMPLATE.affine[2, 3]
        known_mm = known_mm + known_mm.new_tensor([-1, 1]) * to_the_edge * STEP_MM / 2
        lowest, highest = ((known_mm - self.field_affine[2, 3]) / self.field_affine[2, 2]).tolist()
        first = min(max(0, math.ceil(lowest)), planes - 1)
        return slice(first, min(max(first, math.floor(highest)) + 1, planes))

    def learn(self, sketches: Sequence[Sketch], native_spacing_mm: np.ndarray, field: FieldOfView) -> None:
        """Starts from the scan of median length, then shifts all scans to their mean, and then fits them to it."""
        first = sorted(sketches, key=lambda sketch: sketch.length_mm)[len(sketches) // 2]
        centred = np.eye(4)
        centred[:3, 3] = -first.points_mm(first.body).mean(0)
        anatomy = _mean([first], [centred])
        for affine in (False, True, True):
            fits = in_helpers(partial(register, template=anatomy, affine=affine), sketches)
            placements = [fit.to_template for fit in fits]
            # The typical scan stays as it is, so that the template neither shrinks nor turns.
            drift = np.eye(4)
            drift[:3, :3] = np.linalg.inv(np.median(placements, axis=0)[:3, :3])
            anatomy = _mean(sketches, [drift @ placement for placement in placements])
        self.anatomy.copy_(anatomy)

        body = transform(TEMPLATE.affine, np.argwhere((anatomy[0] * anatomy[1] > BODY_SUV).numpy()))
        low, high = (body.min(0), body.max(0)) if len(body) else np.zeros((2, 3))
        shape = np.array(field.shape)
        # As fine as holds the whole body, and no finer than the scans themselves.
        spacing = field.spacing_mm or np.maximum((high - low + STEP_MM) / shape, native_spacing_mm).round(2)
        placed = np.diag([*spacing, 1.0])
        placed[:3, 3] = (low + high) / 2 - (shape - 1) / 2 * spacing
        self.field_affine.copy_(torch.from_numpy(placed))

    def place(self, sketch: Sketch, shape: tuple[int, ...]) -> tuple[Grid, Fit]:
        """The model's grid in the scan's own millimetres."""
        fit = register(sketch, self.anatomy)
        return Grid(shape, np.linalg.inv(fit.to_template) @ self.field_affine.cpu().numpy()), fit
