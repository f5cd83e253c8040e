"""The folder that `detect` writes: a subfolder for each case, and scores.csv. See docs/outputs.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.errors import UserError
from dist_ad.files import check_format, read_json, remove_drafts, replacing, write_csv, write_json
from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet import lesions
from dist_ad.pet.scan import Study, array_digest

FORMAT_VERSION = 1
RECIPE = "detection.json"
RESULT = "result.json"
OVERVIEW = "overview.png"
SCORE_COLUMNS = ("case", "source", "score", "flagged", "lesions", "tumour_volume_ml", "tlg", "assessed_share")


class Results:
    def __init__(self, root: Path) -> None:
        if not (root / RECIPE).is_file():
            raise UserError(f"{root} holds no results of 'dist-ad detect': it has no {RECIPE}.")
        self.root = root
        #: The model and the settings that every result here comes from.
        self.recipe = read_json(root / RECIPE)
        check_format(str(root), self.recipe.get("format_version"), FORMAT_VERSION)

    @staticmethod
    def prepare(root: Path, recipe: Mapping[str, Any]) -> None:
        recipe = {"format_version": FORMAT_VERSION, **recipe}
        if not (root / RECIPE).is_file():
            if (root / "scores.csv").exists():
                raise UserError(f"{root} already holds a scores.csv. Give another folder.")
            write_json(root / RECIPE, recipe)
        elif read_json(root / RECIPE) != recipe:
            raise UserError(f"{root} holds results of another model or other settings. Give another folder.")

    def is_done(self, study: Study) -> bool:
        """Raises if the case's folder holds anything but an earlier result for the same input."""
        folder = self.root / study.name
        if not folder.exists():
            return False
        if not (folder / RESULT).is_file():
            raise UserError(f"{folder} is in the way, and is not a result. Give another output folder.")
        result = read_json(folder / RESULT)
        if result["source"] != study.source and result["image"] != array_digest(study.read().suv.voxels):
            raise UserError(
                f"{folder} holds the result for another scan, {result['source']}. Give another output folder."
            )
        return result["stamp"] == study.stamp

    def write(self, result: Mapping[str, Any], volumes: Mapping[str, Volume], overview_png: bytes) -> None:
        remove_drafts(self.root, result["case"])
        with replacing(self.root / result["case"]) as draft:
            write_json(draft / RESULT, result)
            write_csv(draft / "lesions.csv", lesions.COLUMNS, result["lesion_table"])
            (draft / OVERVIEW).write_bytes(overview_png)
            for name, volume in volumes.items():
                write_nifti(draft / f"{name}.nii.gz", volume)

    def all(self) -> list[dict[str, Any]]:
        return [read_json(path) for path in sorted(self.root.glob(f"[!.]*/{RESULT}"))]

    def voxels(self, case: str, name: str) -> np.ndarray:
        return read_nifti(self.root / case / f"{name}.nii.gz").voxels

    def write_scores(self, studies: Sequence[Study]) -> None:
        """Leaves out the result for an earlier form of any of `studies`."""
        stamps = {study.name: study.stamp for study in studies}
        current = [row for row in self.all() if stamps.get(row["case"], row["stamp"]) == row["stamp"]]
        write_csv(self.root / "scores.csv", SCORE_COLUMNS, current)
