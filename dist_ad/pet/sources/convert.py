"""`dist-ad convert`: each scan as NIfTI files, every image on its own grid."""

from functools import partial
from pathlib import Path

import numpy as np

from dist_ad import __version__
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, raise_for_failed_cases
from dist_ad.files import remove_drafts, replacing, write_json
from dist_ad.imaging.nifti import write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet.modality import PET
from dist_ad.pet.scan import CONVERSION, PetCase, check_images, read_conversion
from dist_ad.pipeline.shard import find_cases


def _convert(case: PetCase, folder: Path) -> list[str]:
    if case.problem or not case.inputs:
        raise UserError(case.problem or "It is in a store already. Give the folder that the store was made from.")
    identity = {key: getattr(case, key) for key in ("source", "stamp", "patient", "split")}
    identity |= {"dist_ad": __version__, "normal": case.label == "normal"}
    if folder.exists():
        earlier = read_conversion(folder)
        if earlier.get("source") != case.source:
            raise UserError(f"{folder} is in the way: it was not converted from {case.source}. Give another folder.")
        if earlier["stamp"] == case.stamp:
            write_json(folder / CONVERSION, earlier | identity)
            return []
        if added := {file.name for file in folder.iterdir()} - {CONVERSION, *earlier["files"]}:
            raise UserError(f"The scan has changed, and converting it would lose {folder / added.pop()}. Move that.")
    images = case.inputs.read()
    check_images(images)
    volumes = {"SUV.nii.gz": images.suv}
    if images.ct:
        whole = images.ct.voxels.astype(np.int16)
        volumes["CT.nii.gz"] = Volume(whole, images.ct.affine) if np.array_equal(whole, images.ct.voxels) else images.ct
    if images.mask:
        volumes["SEG.nii.gz"] = Volume(images.mask.voxels > 0, images.mask.affine)
    with replacing(folder) as draft:
        write_json(draft / CONVERSION, identity | dict(images.notes) | {"files": list(volumes)})
        for name, volume in volumes.items():
            write_nifti(draft / name, volume)
    return list(images.notes.get("warnings", ()))


def convert(source: Path, out: Path, workers: int | None) -> int:
    """Returns the number of cases."""
    if out.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{out} lies inside {source}, where each scan would then be found twice. Give another folder.")
    cases = find_cases(PET, source)
    out.mkdir(parents=True, exist_ok=True)
    remove_drafts(out, *(case.name for case in cases))
    work = {case.name: partial(_convert, case, out / case.name) for case in cases}
    raise_for_failed_cases(for_each("convert", work, workers, apart=True))
    return len(cases)
