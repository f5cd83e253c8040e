"""PET/CT as a Modality. Each method imports what it needs, so that a launch stays quick."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ad.data.case import Label
from dist_ad.pet.checks import CHECKS
from dist_ad.pet.settings import Calibration, PetModelSettings, PetPhantoms
from dist_ad.pipeline.detector import Detector, JobSettings, ModelSettings
from dist_ad.pipeline.modality import Modality, Prediction, Recipe, Result
from dist_ad.sources.manifest import Columns
from dist_ad.sources.survey import Finding, Survey

if TYPE_CHECKING:
    import numpy as np

    from dist_ad.pet.results import PetResults
    from dist_ad.pet.scan import PetCase, Scan
    from dist_ad.pet.store import ScanStore

_NAMES = {"image": ("pet", "petpath", "petfile", "suv"), "ct": ("ctpath", "ctfile"), "series": ("petseries",)}
_NAMES |= {"structures": ("structure", "roi", "rois"), "weight_kg": ("weight",)}
_FURTHER = "ct_series", "height_m", "sex", "dose_mbq", "half_life_s", "injection_time", "suv_factor", "tracer"
COLUMNS = Columns({**_NAMES, **dict.fromkeys(_FURTHER, ())}, paths=("ct",))


@dataclass(frozen=True, eq=False)
class PetPrediction(Prediction):
    """Outside `assessed`, the map is 0 and `healed` is the scan itself."""

    healed: "np.ndarray"
    assessed: "np.ndarray"
    marked_fraction: float

    def measures(self) -> dict[str, float]:
        return super().measures() | {"tokens/marked_fraction_by_case": self.marked_fraction}


@dataclass(frozen=True, eq=False)
class PetResult(Result):
    """The arrays are on the scan's own grid, which `affine` places."""

    healed: "np.ndarray"
    assessed: "np.ndarray"
    affine: "np.ndarray"
    lesions: list[dict[str, float]]
    warnings: list[str]
    #: Of the body, and of the tokens.
    assessed_fraction: float
    marked_fraction: float


class Pet(Modality["PetCase", "Scan", PetPrediction, PetResult]):
    name, title, demo = "pet", "PET/CT", ("pet_performer", "runs/demo")
    columns, store_content, store_prefix = COLUMNS, "PET/CT scans", "store"
    prediction_type, calibration_type = PetPrediction, Calibration
    checks = CHECKS
    compared = ("dice", "best_dice_upper_bound", "auprc", "lesion_sensitivity", "false_alarms_per_scan", "auroc")

    def survey(self, source: Path) -> Survey:
        from dist_ad.pet.sources.discover import survey_of

        return survey_of(source)

    def cases(self, findings: Sequence[Finding]) -> list["PetCase"]:
        from dist_ad.pet.sources.discover import case_of

        return list(map(case_of, findings))

    def files_of(self, path: Path) -> list[Path]:
        from dist_ad.imaging.volume_files import data_files

        return [path, *data_files(path)]

    def store(self, root: Path, create: bool = False) -> "ScanStore":
        from dist_ad.pet.store import ScanStore

        return ScanStore(root, self.store_content, create)

    def write_phantoms(self, root: Path, settings: PetPhantoms, external: bool) -> None:
        from dist_ad.pet.phantoms import write_phantoms

        write_phantoms(root, settings, external)

    def calibrate(
        self, examples: Iterable[tuple[Label, "Scan", PetPrediction]], rules: Calibration, settings: PetModelSettings
    ) -> dict[str, Any]:
        from dist_ad.pet.calibration import calibrate

        return calibrate(examples, rules, settings)

    def result(self, scan: "Scan", prediction: PetPrediction, recipe: Recipe) -> PetResult:
        from dist_ad.pet.results import at_threshold

        return at_threshold(scan, prediction, recipe)

    def results(self, root: Path) -> "PetResults":
        from dist_ad.pet.results import PetResults

        return PetResults(root)

    def convert(self, source: Path, out: Path, workers: int | None) -> int:
        from dist_ad.pet.sources.convert import convert

        return convert(source, out, workers)

    def export(self, results: Path, source: Path, folder: Path) -> int:
        from dist_ad.pet.export import export

        return export(self.results(results), source, folder)


PET = Pet()


class PetDetector[J: JobSettings, M: ModelSettings](Detector[J, M, "Scan"]):
    modality = PET
