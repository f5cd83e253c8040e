"""Reading and writing NIfTI."""

import math
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from dist_ad.errors import UserError
from dist_ad.imaging.volume import Grid, Volume, check_size

DAMAGED = (ImageFileError, HeaderDataError, EOFError, zlib.error, cast(type[Exception], isal_zlib.error))
MOST_GZIP_RATIO = 1032
READ_BYTES = 1 << 22
#: By NIfTI's codes for metres and micrometres.
MM_PER_UNIT = {1: 1000, 3: 0.001}


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def _voxels(path: Path, proxy: Any, as_stored: bool) -> np.ndarray:
    """As nibabel would read them, with a decompressor that is about three times as fast."""
    size, is_packed = math.prod(proxy.shape) * proxy.dtype.itemsize, path.name.lower().endswith(".gz")
    if size > path.stat().st_size * (MOST_GZIP_RATIO if is_packed else 1):
        raise EOFError(f"its header claims {size:,} bytes of voxels")
    stays = as_stored and proxy.dtype in (np.int16, np.uint8) and (proxy.slope, proxy.inter) == (1, 0)
    # Beside the voxels there will be a working copy and a mask or two.
    check_size(proxy.shape, path, max(proxy.dtype.itemsize, 2 if stays else 4) + (2 if stays else 6))
    voxels = np.empty(proxy.shape, proxy.dtype, order="F")
    with (igzip.open if is_packed else open)(path, "rb") as file:
        file.seek(proxy.offset)
        flat = voxels.reshape(-1, order="F").view(np.uint8).data
        if sum(file.readinto(flat[start : start + READ_BYTES]) for start in range(0, size, READ_BYTES)) < size:
            raise EOFError("it ends before its last voxel")
        # Reaching the end checks the checksum.
        file.read(1 << 16)
    if (proxy.slope, proxy.inter) != (1, 0):
        return (voxels * proxy.slope + proxy.inter).astype(np.float32)
    return voxels if stays else voxels.astype(np.float32, copy=False)


def _other_form(header: Any, grid: Grid, unit_mm: float) -> np.ndarray | None:
    """The qform, if it lies elsewhere than the sform. It cannot express a shear, and then says nothing."""
    directions = grid.affine[:3, :3] / grid.spacing_mm
    if not (
        header["sform_code"] and header["qform_code"] and np.allclose(directions.T @ directions, np.eye(3), 0, 1e-3)
    ):
        return None
    with suppress(ValueError, HeaderDataError):
        other = Grid(grid.shape, np.diag([unit_mm] * 3 + [1]) @ header.get_qform())
        return other.affine if abs(other.corners_mm - grid.corners_mm).max() > grid.spacing_mm.min() / 2 else None
    return None


def read_nifti(path: Path, as_stored: bool = False) -> Volume:
    """As float32, unless `as_stored` lets small integers stay."""
    try:
        image = cast(nib.Nifti1Image, nib.load(path))
        shape = image.shape
        if len(shape) < 3 or any(side != 1 for side in shape[3:]):
            advice = " Of a dynamic study, give one late frame or a sum of such frames." * (len(shape) == 4)
            raise UserError(f"{path} has shape {shape}, and one 3D volume is needed.{advice}")
        check_size(shape, path)
        if not (image.header["sform_code"] or image.header["qform_code"]):
            raise UserError(f"{path} states no orientation, so left and right are unknown. Set its sform or qform.")
        affine = np.array(image.affine, float)
        affine[:3] *= (unit_mm := MM_PER_UNIT.get(int(image.header["xyzt_units"]) & 7, 1))
        if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-9:
            raise UserError(f"{path} has an affine that cannot be inverted.")
        voxels = _voxels(path, image.dataobj, as_stored).reshape(shape[:3], order="F")
        return Volume(voxels, affine, _other_form(image.header, Grid(voxels.shape, affine), unit_mm))
    except (OSError, ValueError, TypeError, *DAMAGED) as error:
        raise UserError(f"{path} is not a whole NIfTI file: {error}") from error


def write_nifti(path: Path, volume: Volume) -> None:
    voxels = volume.voxels.astype(np.uint8) if volume.voxels.dtype == bool else volume.voxels
    image = nib.Nifti1Image(voxels, volume.affine)
    image.set_qform(volume.affine, "aligned")
    image.header.set_xyzt_units("mm")
    path.write_bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
