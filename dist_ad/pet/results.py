"""What `detect` writes for a PET model. See docs/outputs.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dist_ad.data.results import ResultsFolder
from dist_ad.files import array_digest, write_csv
from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet import lesions
from dist_ad.pet.scan import Study

OVERVIEW, SLICES = "overview.png", "lesions.jpg"
SCORE_COLUMNS = ("case", "source", "score", "flagged", "lesions", "tumour_volume_ml", "tlg", "assessed_share")


class Results(ResultsFolder):
    def is_done(self, study: Study) -> bool:
        return self.holds(study, lambda: array_digest(study.read(needs_mask=False).suv.voxels))

    def write(self, result: Mapping[str, Any], volumes: Mapping[str, Volume], pictures: Mapping[str, bytes]) -> None:
        with self.writing(result) as folder:
            write_csv(folder / "lesions.csv", lesions.COLUMNS, result["lesion_table"])
            for name, content in pictures.items():
                (folder / name).write_bytes(content)
            for name, volume in volumes.items():
                write_nifti(folder / f"{name}.nii.gz", volume)

    def with_inputs(self, studies: Sequence[Study]) -> tuple[list[tuple[dict[str, Any], Study]], dict[str, str]]:
        """Each result with the study that it came from, and the cause for each whose study is not there."""
        by_input, matched, unmatched = {(study.source, study.stamp): study for study in studies}, [], {}
        for result in self.all():
            if study := by_input.get((result["source"], result["stamp"])):
                matched.append((result, study))
            else:
                unmatched[result["case"]] = (
                    f"Its input ({result['source']}) is not among the given scans, or its files have changed. Give the "
                    "folder that was scored, run 'dist-ad detect' on it again, or delete that case's results."
                )
        return matched, unmatched

    def voxels(self, case: str, name: str) -> np.ndarray:
        return read_nifti(self.root / case / f"{name}.nii.gz").voxels

    def write_scores(self, studies: Sequence[Study]) -> None:
        write_csv(self.root / "scores.csv", SCORE_COLUMNS, self.retire_outdated(studies))
