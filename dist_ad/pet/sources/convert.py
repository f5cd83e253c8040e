"""`dist-ad convert`: each scan as NIfTI files, every image on its own grid."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad import __version__
from dist_ad.data.pseudonyms import pseudonym
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, raise_for_failed_cases
from dist_ad.files import digest, digest_path, remove_drafts, replacing, write_json
from dist_ad.imaging.nifti import write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.keeping import keep_users_work
from dist_ad.pet.modality import PET
from dist_ad.pet.scan import CONVERSION, PetCase, check_images, read_conversion
from dist_ad.pipeline.shard import find_cases


def _write_conversion(folder: Path, about: dict[str, Any]) -> None:
    """Its own digest shows a later edit."""
    about = {key: value for key, value in about.items() if key != "digest"} | {"patient": pseudonym(about["patient"])}
    write_json(folder / CONVERSION, about | {"digest": digest(about)})


def _is_edited(about: dict[str, Any]) -> bool:
    return about.get("digest") not in (None, digest({key: about[key] for key in about if key != "digest"}))


def _keep_edits(folder: Path, draft: Path, earlier: dict[str, Any], written: dict[str, str]) -> None:
    """An edit stays in force while the image that it was made on is as before. Otherwise the folder is set aside."""
    before, is_lost = earlier.get("digests", {}), _is_edited(earlier)
    for name in earlier["files"]:
        if (folder / name).exists() and digest_path(folder / name) not in (before.get(name), written.get(name)):
            if before and all(before.get(own) == written.get(own) for own in (name, "SUV.nii.gz")):
                shutil.copy2(folder / name, draft / name)
            else:
                is_lost = True
    if is_lost:
        if not _is_edited(earlier):
            _write_conversion(folder, earlier)
        keep_users_work(folder)


def _convert(case: PetCase, folder: Path) -> list[str]:
    if case.problem or not case.inputs:
        raise UserError(case.problem or "It is in a store already. Give the folder that the store was made from.")
    identity = {key: getattr(case, key) for key in ("source", "patient", "split")}
    identity |= {"dist_ad": __version__, "normal": case.label == "normal", "diseased": case.label == "lesions"}
    earlier = read_conversion(folder)
    if folder.exists():
        if earlier.get("source") != case.source:
            raise UserError(f"{folder} is in the way: it was not converted from {case.source}. Give another folder.")
        if case.has_stamp(earlier["stamp"]):
            if not _is_edited(earlier):
                _write_conversion(folder, earlier | identity)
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
        draft.mkdir()
        for name, volume in volumes.items():
            write_nifti(draft / name, volume)
        written = {name: digest_path(draft / name) for name in volumes}
        files = {"stamp": case.full_stamp, "files": list(volumes), "digests": written}
        _write_conversion(draft, identity | dict(images.notes) | files)
        if earlier:
            _keep_edits(folder, draft, earlier, written)
    return list(images.notes.get("warnings", ()))


def convert(source: Path, out: Path, workers: int | None) -> int:
    """Returns the number of cases."""
    if out.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{out} lies inside {source}, where each scan would then be found twice. Give another folder.")
    cases = [replace(case, patient=pseudonym(case.patient)) for case in find_cases(PET, source)]
    out.mkdir(parents=True, exist_ok=True)
    remove_drafts(out, *(case.name for case in cases))
    work = {case.name: partial(_convert, case, out / case.name) for case in cases}
    raise_for_failed_cases(for_each("convert", work, workers, apart=True, may_repeat=True))
    return len(cases)
