"""`dist-ad export`: the masks as DICOM SEG. They carry the patient's identity, so they stay apart from the results."""

from functools import partial
from pathlib import Path

from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, raise_for_failed_cases
from dist_ad.imaging.dicom import OUR_NAME, read_header
from dist_ad.imaging.dicom_seg import write_seg
from dist_ad.imaging.nifti import is_nifti, read_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet.lesions import numbered
from dist_ad.pet.modality import PET
from dist_ad.pet.results import PetResults
from dist_ad.pet.scan import PetCase
from dist_ad.pipeline.results import InputFinder, Record
from dist_ad.pipeline.shard import find_cases


def _export(results: PetResults, inputs: InputFinder[PetCase], record: Record, path: Path) -> None:
    case = inputs.unchanged(record) or inputs.find(record, needs_mask=False)[0]
    if not case.inputs or is_nifti(case.inputs.pet[0]):
        raise UserError("A DICOM SEG refers to DICOM images. Give the folder or manifest of those.")
    earlier = read_header(path, ["ManufacturerModelName"]) if path.exists() else None
    if path.exists() and not (earlier and earlier.get("ManufacturerModelName") == OUR_NAME):
        raise UserError(f"{path} is in the way, and dist_ad did not write it. Give another folder.")
    mask = read_nifti(results.root / record["case"] / "mask.nii.gz")
    lesions = Volume(numbered(mask.voxels > 0, results.map(record["case"])), mask.affine)
    write_seg(path, lesions, case.inputs.pet, results.recipe["model"]["weights_digest"])


def export(results: PetResults, source: Path, folder: Path) -> int:
    """Returns the number of files."""
    if folder.resolve().is_relative_to(results.root.resolve()):
        raise UserError(f"{folder} lies among the results, which hold no patient's identity. Give another folder.")
    export_one = partial(_export, results, InputFinder(find_cases(PET, source)))
    work = {record["case"]: partial(export_one, record, folder / f"{record['case']}.dcm") for record in results.all()}
    raise_for_failed_cases(for_each("export", work))
    return len(work)
