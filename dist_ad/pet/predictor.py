"""What all PET predictors share: a scan goes to the model's field of view, and its map comes back."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from dist_ad.config.section import NOT_IN_KEY
from dist_ad.errors import UserError
from dist_ad.evaluation.competence import Readings
from dist_ad.imaging.volume import Grid
from dist_ad.pet import lesions
from dist_ad.pet.cohort import other_tracer
from dist_ad.pet.modality import PetPrediction
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.pet.settings import PetModelSettings
from dist_ad.pet.space import readings
from dist_ad.pet.space.registration import Fit, Sketch, register, sketch
from dist_ad.pet.space.template import Template
from dist_ad.pet.space.view import field_box, to_scan
from dist_ad.pet.space.view import view as in_field_of_view
from dist_ad.pipeline.predictor import Options, Predictor


class PetOptions(Options):
    #: null flags every scan that has a lesion.
    scan_threshold: NonNegativeFloat | None = None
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
    #: Above 0, `score` also gets the body beside and below the field of view, in margins that are multiples of this.
    margin_step = 0

    def __init__(self, settings: PetModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.template = Template(settings.use_ct) if settings.field_of_view.registration == "affine" else None

    @property
    def spacing_mm(self) -> Sequence[float]:
        return self.template.spacing_mm if self.template else self.settings.field_of_view.known_spacing_mm

    def configure(self, options: PetOptions) -> None:
        self.tracer = options.tracer

    @abstractmethod
    def score(self, suv: Tensor, ct: Tensor | None) -> Scored:
        """From SUV and HU on the model's grid."""

    def view(self, scan: Scan) -> Scan:
        if cause := other_tracer(scan.notes.get("tracer"), self.tracer, "tracer"):
            raise UserError(cause)
        if self.settings.needs_ct and scan.ct is None:
            raise UserError("This model attends to CT, and the scan has none. Add it, or use a PET-only model.")
        return scan

    def infer(self, views: Sequence[Scan]) -> list[PetPrediction]:
        [scan] = views
        seen = in_field_of_view(scan, self.settings.field_of_view, self.template, self.device.place, self.margin_step)
        scored = self.score(seen.suv, seen.ct)
        if not scored.map.shape == scored.healed.shape == seen.suv.shape:
            raise UserError(f"The detector's map and healed scan must have the model's shape, {seen.grid.shape}.")
        (values, healed), assessed = self._on_scan(torch.stack([scored.map, scored.healed]), seen.grid, scan.suv.grid)
        healed = np.where(assessed, healed, scan.suv.voxels)
        found = self._readings(scan, seen.placed) | readings.healing(seen.suv, scored.healed)
        found["lacks_ct"] = float(self.settings.use_ct and scan.ct is None)
        found["assessed"] = float(assessed[scan.image > min(BODY_SUV, scan.image.max() / 2)].mean())
        return [PetPrediction(float(values.max()), values, healed, assessed, scored.marked_fraction, readings=found)]

    def _on_scan(self, maps: Tensor, seen: Grid, own: Grid) -> tuple[np.ndarray, np.ndarray]:
        """At the heights that the model has learned. Below them it finds nothing new, but finishes an outline."""
        planes = self.settings.field_of_view.shape[2]
        learned = self.template.learned_planes(planes, bool(self.margin_step)) if self.template else slice(0, planes)
        margin = field_box(seen.shape, self.settings.field_of_view.shape)[2].start
        learned = slice(learned.start + margin, learned.stop + margin)
        values, assessed = to_scan(maps, seen, own, learned)
        if margin and (even_odds := self.settings.even_odds):
            crossing = lesions.crossing(maps[0].cpu().numpy(), learned, even_odds)
            if crossing.any():
                whole, _ = to_scan(torch.cat([maps, torch.from_numpy(crossing)[None].to(maps)]), seen, own)
                more = (whole[2] > 0) & ~assessed
                values[:, more], assessed = whole[:2, more], assessed | more
        return values, assessed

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
