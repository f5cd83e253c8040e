"""What `detect` writes for a PET model. See docs/outputs.md."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dist_ad.errors import log
from dist_ad.files import write_csv
from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.resample import resample_mask
from dist_ad.imaging.volume import Volume
from dist_ad.pet import lesions
from dist_ad.pet.figures.lesion_slices import MOST_LESIONS, lesion_slices
from dist_ad.pet.figures.overview import DISPLAY_SUV, overview_png
from dist_ad.pet.judge import PetJudge
from dist_ad.pet.modality import PetPrediction, PetResult
from dist_ad.pet.scan import PetCase, Scan
from dist_ad.pet.settings import Growing
from dist_ad.pipeline.modality import Recipe
from dist_ad.pipeline.results import Record, Results

OVERVIEW, SLICES = "overview.png", "lesions.jpg"
LESION_TITLES = ("SUVmax", "SUVmean", "SUVpeak", "Volume (ml)", "TLG", "x", "y", "z", "Score")


def at_threshold(scan: Scan, prediction: PetPrediction, recipe: Recipe) -> PetResult:
    growing = Growing(**recipe["model"]["settings"]["growing"])
    healed, assessed = prediction.healed, prediction.assessed
    mask = lesions.segment(prediction.map, recipe["threshold"], scan.suv, healed, growing)
    table = lesions.measure(mask, scan.suv, prediction.map)
    warnings = list(scan.notes.get("warnings", ()))
    if (fraction := prediction.readings["assessed"]) < 0.99:
        warnings.append(f"{1 - fraction:.0%} of the body is outside the field of view, and was not assessed.")
    if prediction.readings.get("lacks_ct"):
        warnings.append("It has no CT, so the U-Net judged it from PET alone. Expect more false positives.")
    arrays = prediction.map, mask, healed, assessed, scan.suv.affine
    flagged = bool(table) and prediction.score > (recipe["scan_threshold"] or 0)
    return PetResult(prediction.score, flagged, *arrays, table, warnings, fraction, prediction.marked_fraction)


def _totals(table: Sequence[Record]) -> Record:
    """A lesion that was edited has no TLG, and then nor has the scan."""
    volumes, tlgs = ([row[key] for row in table] for key in ("volume_ml", "tlg"))
    totals = {"tumour_volume_ml": round(sum(volumes), 4), "tlg": None if None in tlgs else round(sum(tlgs), 4)}
    return {"lesions": len(table), **totals, "lesion_table": table}


class PetResults(Results[PetCase, Scan, PetResult]):
    columns, pictures = ("lesions", "tumour_volume_ml", "tlg", "assessed_share"), (OVERVIEW, SLICES)
    totals, mask_file = columns[:3], "mask.nii.gz"
    legend = (
        f"PET is shown from SUV 0 to {DISPLAY_SUV}, and maps up to twice the threshold. Orange marks what was "
        "found (green over the CT), turquoise the true mask where there is one, and grey the model's field of view. "
        "R, L, A, P and H are the patient's right, left, front, back and head. Slices go through each of the first "
        f"{MOST_LESIONS} lesions. Positions are in mm toward the right, front and head."
    )

    def write(self, folder: Path, case: PetCase, scan: Scan, result: PetResult) -> Record:
        table, threshold = result.lesions, self.recipe["threshold"]
        for warning in result.warnings:
            log.warning(f"{case.name}: {warning}")
        arrays = {"anomaly": result.map, "mask": result.mask, "healed": result.healed, "assessed": result.assessed}
        volumes = {name: Volume(voxels, result.affine) for name, voxels in arrays.items()}
        for name, volume in volumes.items():
            write_nifti(folder / f"{name}.nii.gz", volume)
        write_csv(folder / "lesions.csv", lesions.COLUMNS, table)
        (folder / OVERVIEW).write_bytes(overview_png(scan, volumes, threshold))
        if table:
            (folder / SLICES).write_bytes(lesion_slices(volumes | {"suv": scan.suv}, table, threshold))
        return _totals(table) | {
            "assessed_share": round(result.assessed_fraction, 4),
            "marked_share": result.marked_fraction,
            "notes": {**scan.notes, "warnings": result.warnings},
        }

    def voxels(self, case: str, name: str) -> np.ndarray:
        return read_nifti(self.root / case / f"{name}.nii.gz").voxels

    def map(self, name: str) -> np.ndarray:
        return self.voxels(name, "anomaly")

    def mask(self, name: str) -> np.ndarray:
        return self.placed_mask(name).voxels

    def placed_mask(self, name: str) -> Volume:
        """On the scan's grid, even if a viewer has saved it with other axes."""
        mask, scan = (read_nifti(self.root / name / file, True) for file in (self.mask_file, "assessed.nii.gz"))
        drawn = Volume(mask.voxels > 0, mask.affine)
        return drawn if drawn.grid.matches(scan.grid) else Volume(resample_mask(drawn, scan.grid), scan.affine)

    def measured_again(self, record: Record) -> Record:
        _, table = lesions.as_edited(self.placed_mask(record["case"]), record["lesion_table"])
        if table == record["lesion_table"]:
            return {}
        flagged = bool(table) and (record["flagged"] or any(row.get("added") for row in table))
        return _totals(table) | ({} if record["flagged"] is None else {"flagged": int(flagged)})

    def facts(self, record: Record) -> tuple[dict[str, str], list[dict[str, str]], list[str]]:
        facts = {"Score": f"{record['score']:.1f}", "Lesions": str(record["lesions"])}
        titles = dict(zip(lesions.COLUMNS[1:], LESION_TITLES, strict=True))
        table = [
            {"Lesion": str(row["lesion"])}
            | {title: "" if row[key] is None else f"{row[key]:.1f}" for key, title in titles.items()}
            for row in record["lesion_table"]
        ]
        return facts | {"Volume": f"{record['tumour_volume_ml']:.1f} ml"}, table, record["notes"]["warnings"]

    def judge(self) -> PetJudge:
        return PetJudge(Growing(**self.recipe["model"]["settings"]["growing"]), partial(self.voxels, name="healed"))
