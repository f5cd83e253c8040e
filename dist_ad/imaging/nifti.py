"""Reading and writing NIfTI."""

import zlib
from pathlib import Path
from typing import cast

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from dist_ad.errors import UserError
from dist_ad.imaging.volume import Volume, check_size

MM_PER_UNIT = {"meter": 1000, "micron": 0.001}


def read_nifti(path: Path) -> Volume:
    try:
        image = cast(nib.Nifti1Image, nib.load(path))
        shape = image.shape
        if len(shape) < 3 or any(side != 1 for side in shape[3:]):
            raise UserError(f"{path} has shape {shape}, and one 3D volume is needed.")
        check_size(shape, path)
        if not (image.header["sform_code"] or image.header["qform_code"]):
            raise UserError(f"{path} states no orientation, so left and right are unknown. Set its sform or qform.")
        affine = np.array(image.affine, float)
        affine[:3] *= MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1)
        if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-9:
            raise UserError(f"{path} has an affine that cannot be inverted.")
        return Volume(image.get_fdata(dtype=np.float32).reshape(shape[:3]), affine)
    except (ImageFileError, HeaderDataError, EOFError, OSError, ValueError, TypeError, zlib.error) as error:
        raise UserError(f"{path} is not a whole NIfTI file: {error}") from error


def write_nifti(path: Path, volume: Volume) -> None:
    voxels = volume.voxels.astype(np.uint8) if volume.voxels.dtype == bool else volume.voxels
    image = nib.Nifti1Image(voxels, volume.affine)
    image.set_qform(volume.affine, "aligned")
    image.header.set_xyzt_units("mm")
    nib.save(image, path)
