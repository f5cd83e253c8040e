"""What all PET predictors share: a scan goes to the model's field of view, and its map comes back."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_ad.config.section import NOT_IN_KEY
from dist_ad.errors import UserError
from dist_ad.evaluation.competence import Readings
from dist_ad.pet.cohort import other_tracer
from dist_ad.pet.modality import PetPrediction
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.pet.settings import PetModelSettings
from dist_ad.pet.space import readings
from dist_ad.pet.space.registration import Fit, Sketch, register, sketch
from dist_ad.pet.space.template import Template
from dist_ad.pet.space.view import to_scan
from dist_ad.pet.space.view import view as in_field_of_view
from dist_ad.pipeline.predictor import Options, Predictor


class PetOptions(Options):
    #: Scans that state another are refused. null accepts any.
    tracer: Annotated[str | None, NOT_IN_KEY] = None


class Scored(NamedTuple):
    """On the model's grid."""

    map: Tensor
    #: The scan as it would be without disease, in SUV.
    healed: Tensor
    marked_fraction: float = 0


class PetPredictor(Predictor[Scan, Scan, PetPrediction, PetPrediction]):
    Options: ClassVar[type[PetOptions]] = PetOptions
    tracer: str | None = None

    def __init__(self, settings: PetModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.template = Template(settings.use_ct) if settings.field_of_view.registration == "affine" else None

    def configure(self, options: PetOptions) -> None:
        self.tracer = options.tracer

    @abstractmethod
    def score(self, suv: Tensor, ct: Tensor | None) -> Scored:
        """From SUV and HU on the model's grid."""

    def view(self, scan: Scan) -> Scan:
        if cause := other_tracer(scan.notes.get("tracer"), self.tracer, "tracer"):
            raise UserError(cause)
        if self.settings.use_ct and scan.ct is None:
            raise UserError("This model attends to CT, and the scan has none. Add it, or use a PET-only model.")
        return scan

    def infer(self, views: Sequence[Scan]) -> list[PetPrediction]:
        [scan] = views
        seen = in_field_of_view(scan, self.settings.field_of_view, self.template, self.device.place)
        scored = self.score(seen.suv, seen.ct)
        if not scored.map.shape == scored.healed.shape == seen.suv.shape:
            raise UserError(f"The detector's map and healed scan must have the model's shape, {seen.grid.shape}.")
        maps, grid = torch.stack([scored.map, scored.healed]), seen.grid
        if self.template:
            maps, grid = self.template.learned_part(maps, grid)
        (values, healed), assessed = to_scan(maps, grid, scan.suv.grid)
        healed = np.where(assessed, healed, scan.suv.voxels)
        found = self._readings(scan, seen.placed) | readings.healing(seen.suv, scored.healed)
        found["assessed"] = float(assessed[scan.image > min(BODY_SUV, scan.image.max() / 2)].mean())
        return [PetPrediction(float(values.max()), values, healed, assessed, scored.marked_fraction, readings=found)]

    def _readings(self, scan: Scan, placed: tuple[Sketch, Fit] | None) -> dict[str, float]:
        found = readings.of_images(scan, self.settings.use_ct)
        return found | readings.of_anatomy(*placed, self.template.anatomy) if placed and self.template else found

    def inspect(self, scan: Scan, view: Scan) -> Readings:
        if not self.template:
            return self._readings(scan, None)
        own = sketch(scan, self.template.use_ct)
        return self._readings(scan, (own, register(own, self.template.anatomy)))

    def conclude(self, scan: Scan, view: Scan, output: PetPrediction) -> PetPrediction:
        return output
