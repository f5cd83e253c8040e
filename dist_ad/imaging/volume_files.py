"""Volumes that are one file: NIfTI through nibabel, and MetaImage and NRRD through SimpleITK."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.errors import UserError, reading
from dist_ad.imaging.nifti import is_nifti, read_nifti
from dist_ad.imaging.structures import choose
from dist_ad.imaging.volume import LPS_TO_RAS, Volume, check_size

MOST_HEADER_BYTES = 1 << 18
_ENDING = re.compile(r"\.(nii(\.gz)?|mh[ad]|nrrd|nhdr)$", re.IGNORECASE)


def is_volume_file(path: Path) -> bool:
    return bool(_ENDING.search(path.name))


def stem_of(path: Path) -> str:
    return _ENDING.sub("", path.name)


def _meta_data_files(header: Path) -> list[Path]:
    """What a MetaImage's ElementDataFile names: one file, a list, or a numbered pattern. LOCAL names none."""
    with header.open("rb") as file:
        found = re.search(rb"(?ms)^\s*ElementDataFile\s*=[ \t]*([^\r\n]*)(.*)", file.read(MOST_HEADER_BYTES))
    if not found or (value := os.fsdecode(found[1]).strip()).upper() == "LOCAL":
        return []
    if re.fullmatch(r"LIST(\s.*)?", value):
        return [header.parent / line.strip() for line in os.fsdecode(found[2]).splitlines() if line.strip()]
    if not (numbered := re.fullmatch(r"(.*?)%\d*[di](.*?)(\s+-?\d+)*", value)):
        return [header.parent / value]
    pattern = header.parent / f"{glob.escape(numbered[1])}*[0-9]{glob.escape(numbered[2])}"
    return sorted(pattern.parent.glob(pattern.name))


def data_files(path: Path) -> list[Path]:
    """The other files that hold a detached header's voxels."""
    if (suffix := path.suffix.lower()) not in (".mhd", ".mha", ".nhdr") or not os.access(path, os.R_OK):
        return []
    if suffix != ".nhdr":
        return list(filter(Path.is_file, _meta_data_files(path)))
    with path.open("rb") as file:
        names = re.findall(rb"(?m)^data ?file: *([^\r\n]+)", file.read(MOST_HEADER_BYTES))
    return [own for name in names if (own := path.parent / os.fsdecode(name)).is_file()]


def _read_by_itk(path: Path, layers: bool = False) -> tuple[Volume, dict[str, str]]:
    """With its header. With `layers`, the voxels have a fourth axis."""
    import SimpleITK

    is_meta, reader = path.suffix.lower().startswith(".mh"), SimpleITK.ImageFileReader()
    with reading(path, "MetaImage file" if is_meta else "NRRD file"):
        reader.SetImageIO("MetaImageIO" if is_meta else "NrrdImageIO")
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
        shape, count = reader.GetSize(), reader.GetNumberOfComponents()
        if len(shape) < 3 or set(shape[3:]) - {1} or (count > 1 and not layers):
            raise UserError(f"{path} has shape {(*shape, count)}, and one 3D volume is needed.")
        check_size((*shape, count), path, bytes_each=12)
        header = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        if not is_meta and not header.get("NRRD_space"):
            raise UserError(f"{path} states no orientation, so left and right are unknown. Set its 'space'.")
        voxels = SimpleITK.GetArrayFromImage(reader.Execute()).reshape(*shape[2::-1], count).transpose(2, 1, 0, 3)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(reader.GetDirection(), (len(shape), -1))[:3, :3] * reader.GetSpacing()[:3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    return Volume(voxels if layers else voxels[..., 0], LPS_TO_RAS @ affine), header


def read_volume(path: Path, as_stored: bool = False) -> Volume:
    """As float32, unless `as_stored` lets small integers stay."""
    if is_nifti(path):
        return read_nifti(path, as_stored)
    volume = _read_by_itk(path)[0]
    stays = as_stored and volume.voxels.dtype in (np.int16, np.uint8)
    return volume if stays else Volume(volume.voxels.astype(np.float32, copy=False), volume.affine)


def _segments(header: dict[str, str]) -> dict[int, dict[str, Any]]:
    """3D Slicer's. Its older files give each a layer of its own."""
    numbers = [int(found[1]) for key in header if (found := re.fullmatch(r"Segment(\d+)_Name", key))]
    defaults = {n: {"Name": "", "Layer": n, "LabelValue": 1} for n in sorted(numbers)}
    return {n: {key: header.get(f"Segment{n}_{key}", own[key]) for key in own} for n, own in defaults.items()}


def read_mask(path: Path, wanted: Sequence[str], must_occur: bool) -> tuple[Volume, dict[str, bool]]:
    """The mask, and whether each named segment is in it. `wanted` are the names or the values of the lesions."""
    if is_nifti(path):
        volume, segments = read_nifti(path, as_stored=True), {}
    else:
        layered, header = _read_by_itk(path, layers=True)
        volume, segments = Volume(layered.voxels.max(-1), layered.affine), _segments(header)
    if segments and not (wanted and all(map(str.isdecimal, wanted))):
        chosen = choose(path, {number: (own["Name"], "") for number, own in segments.items()}, wanted)
        with reading(path, "segmentation"):
            parts = [layered.voxels[..., int(segments[n]["Layer"])] == int(segments[n]["LabelValue"]) for n in chosen]
        return Volume(np.logical_or.reduce(parts), volume.affine), {s["Name"]: n in chosen for n, s in segments.items()}
    if not wanted:
        return volume, {}
    if not all(map(str.isdecimal, wanted)):
        raise UserError(f"{path} has no names for its values. Give its lesions as numbers, such as '1; 2'.")
    lesions = np.isin(volume.voxels, list(map(int, wanted)))
    if must_occur and volume.voxels.any() and not lesions.any():
        raise UserError(
            f"{path} holds other values than {'; '.join(wanted)}. If it has no lesions, put 'none' in 'mask'."
        )
    return Volume(lesions, volume.affine, volume.other_affine), {}
