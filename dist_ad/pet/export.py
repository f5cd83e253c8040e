"""`dist-ad export`: the masks as DICOM SEG. They carry the patient's identity, so they stay apart from the results."""

from functools import partial
from pathlib import Path

from dist_ad.data.inputs import InputFinder
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, log, raise_for_failed_cases
from dist_ad.imaging.dicom import OUR_NAME, read_header
from dist_ad.imaging.dicom_seg import is_as_written, write_seg
from dist_ad.imaging.volume import Volume
from dist_ad.imaging.volume_files import is_volume_file
from dist_ad.keeping import keep_users_work, set_aside
from dist_ad.pet.lesions import as_edited
from dist_ad.pet.modality import PET
from dist_ad.pet.results import PetResults
from dist_ad.pet.scan import PetCase
from dist_ad.pipeline.modality import OK
from dist_ad.pipeline.results import Record
from dist_ad.pipeline.shard import find_cases


def _is_ours(path: Path) -> bool:
    header = read_header(path, ["ManufacturerModelName"]) if path.is_file() else None
    return bool(header and header.get("ManufacturerModelName") == OUR_NAME)


def _export(results: PetResults, inputs: InputFinder[PetCase], record: Record, path: Path) -> None:
    case = inputs.unchanged(record) or inputs.find(record, needs_mask=False)[0]
    if not case.inputs or is_volume_file(case.inputs.pet[0]):
        raise UserError("A DICOM SEG refers to DICOM images. Give the folder or manifest of those.")
    if path.exists() and not _is_ours(path):
        raise UserError(f"{path} is in the way, and dist_ad did not write it. Give another folder.")
    voxels, rows = as_edited(mask := results.placed_mask(record["case"]), record["lesion_table"])
    origin = "SEMIAUTOMATIC" if "edited" in record else "AUTOMATIC"
    segments = {f"Lesion {row['lesion']}": "MANUAL" if row.get("added") else origin for row in rows}
    if path.exists() and not is_as_written(path):
        keep_users_work(path)
    # A SEG needs one segment, which is empty where nothing was found.
    segments, model = segments or {"Lesions: none found": origin}, results.recipe["model"]["weights_digest"]
    write_seg(path, Volume(voxels, mask.affine), segments, case.inputs.pet, model)


def export(results: PetResults, source: Path, folder: Path) -> int:
    """Returns the number of files."""
    if folder.resolve().is_relative_to(results.root.resolve()):
        raise UserError(f"{folder} lies among the results, which hold no patient's identity. Give another folder.")
    export_one, records = partial(_export, results, InputFinder(find_cases(PET, source, False))), results.all()
    work = {r["case"]: partial(export_one, r, folder / f"{r['case']}.dcm") for r in records if r["status"] == OK}
    for record in (record for record in records if record["status"] != OK):
        log.warning(f"{record['case']} is {record['status']}, and is not exported. {record['reason']}")
        if record["case"] not in work and _is_ours(earlier := folder / f"{record['case']}.dcm"):
            set_aside(earlier)
    raise_for_failed_cases(for_each("export", work))
    return len(work)
