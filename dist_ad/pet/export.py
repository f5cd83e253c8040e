"""`dist-ad export`: the masks as DICOM SEG. They carry the patient's identity, so they stay apart from the results."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, raise_for_failed_cases
from dist_ad.imaging.dicom import OUR_NAME, read_header
from dist_ad.imaging.dicom_seg import write_seg
from dist_ad.imaging.nifti import is_nifti, read_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet.lesions import numbered
from dist_ad.pet.results import Results
from dist_ad.pet.scan import Study
from dist_ad.pet.store import find_cases


def _export(results: Results, result: Mapping[str, Any], study: Study, path: Path) -> None:
    if not study.inputs or is_nifti(study.inputs.pet[0]):
        raise UserError("A DICOM SEG refers to DICOM images. Give the folder or manifest of those.")
    earlier = read_header(path, ["ManufacturerModelName"]) if path.exists() else None
    if path.exists() and not (earlier and earlier.get("ManufacturerModelName") == OUR_NAME):
        raise UserError(f"{path} is in the way, and dist_ad did not write it. Give another folder.")
    mask = read_nifti(results.root / result["case"] / "mask.nii.gz")
    lesions = Volume(numbered(mask.voxels > 0, results.voxels(result["case"], "anomaly")), mask.affine)
    write_seg(path, lesions, study.inputs.pet, results.recipe["model"]["weights_digest"])


def export(results: Results, source: Path, folder: Path) -> int:
    """Returns the number of files."""
    if folder.resolve().is_relative_to(results.root.resolve()):
        raise UserError(f"{folder} lies among the results, which hold no patient's identity. Give another folder.")
    matched, unmatched = results.with_inputs(find_cases(source))
    work = {
        result["case"]: partial(_export, results, result, study, folder / f"{result['case']}.dcm")
        for result, study in matched
    }
    raise_for_failed_cases(for_each("export", work) | unmatched)
    return len(work)
