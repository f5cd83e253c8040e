"""Retinal OCT as a Modality. Each method imports what it needs, so that a launch stays quick."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_ad.data.case import Label
from dist_ad.oct.checks import CHECKS
from dist_ad.oct.settings import Calibration, OctPhantoms
from dist_ad.pipeline.detector import Detector, JobSettings, ModelSettings
from dist_ad.pipeline.modality import Modality, Prediction, Recipe, Result
from dist_ad.sources.manifest import Columns
from dist_ad.sources.survey import Finding, Survey

if TYPE_CHECKING:
    from dist_ad.oct.results import OctResults
    from dist_ad.oct.scan import BScan, OctCase
    from dist_ad.oct.store import BScanStore

COLUMNS = Columns(
    {"image": ("oct",), "volume": ("volumeid",), "position": (), "axial_mm": (), "lateral_mm": (), "between_mm": ()}
)


class Oct(Modality["OctCase", "BScan", Prediction, Result]):
    name, title, demo = "oct", "Retinal OCT", ("oct_vqgan", "runs/demo-oct")
    columns, store_content, store_prefix = COLUMNS, "OCT B-scans", "b-scans"
    prediction_type, calibration_type = Prediction, Calibration
    # A detector may find no retina in a B-scan, as at the ends of a volume.
    calibrates_on_the_rest = True
    compared = ("auroc", "f1", "accuracy", "threshold", "dice", "miou", "pixel_ap")
    checks = CHECKS

    def survey(self, source: Path) -> Survey:
        from dist_ad.oct.sources.discover import survey_of

        return survey_of(source)

    def cases(self, findings: Sequence[Finding]) -> list["OctCase"]:
        from dist_ad.oct.sources.discover import cases_of

        return cases_of(findings)

    def files_of(self, path: Path) -> list[Path]:
        from dist_ad.oct.sources.files import files_of

        return files_of(path)

    def store(self, root: Path, create: bool = False) -> "BScanStore":
        from dist_ad.oct.store import BScanStore

        return BScanStore(root, self.store_content, create)

    def write_phantoms(self, root: Path, settings: OctPhantoms, external: bool) -> None:
        from dist_ad.oct.phantoms import write_phantoms

        write_phantoms(root, settings, external)

    def calibrate(
        self, examples: Iterable[tuple[Label, "BScan", Prediction]], rules: Calibration, settings: ModelSettings
    ) -> dict[str, Any]:
        from dist_ad.oct.calibration import calibrate

        return calibrate(examples, rules)

    def result(self, scan: "BScan", prediction: Prediction, recipe: Recipe) -> Result:
        score, values = prediction.score, prediction.map
        return Result(score, score > recipe["threshold"], values, values >= recipe["pixel_threshold"])

    def results(self, root: Path) -> "OctResults":
        from dist_ad.oct.results import OctResults

        return OctResults(root)


OCT = Oct()


class OctDetector[J: JobSettings, M: ModelSettings](Detector[J, M, "BScan"]):
    modality = OCT
