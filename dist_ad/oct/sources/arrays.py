"""Reads NIfTI, NRRD and MATLAB files, whose axes may come in any order."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.errors import NotRead, UserError
from dist_ad.oct.anatomy.looks import looks
from dist_ad.oct.sources.contents import Axes, Header, Stack, known_spacing
from dist_ad.oct.sources.greys import standardised
from dist_ad.oct.sources.limits import SIDES, check_shape
from dist_ad.oct.sources.masks import MOST_CLASSES

ARRAYS = (".nii", ".nii.gz", ".nrrd", ".seg.nrrd", ".mat")
DUKE_SCANS, DUKE_FLUID = "images", "manualFluid1"
MATLAB_BYTES = {"double": 8, "single": 4, "logical": 1} | {
    f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)
}
#: One axis stands out from the others by this factor or more, in its size or spacing, and in its content.
PLAIN, PLAIN_CONTENT = 1.4, 1.6
#: An axis with fewer pixels does not run into the eye.
LEAST_DEPTH = 64
#: An array is turned over if its uprightness is below this.
UPSIDE_DOWN = -0.1


@dataclass(eq=False)
class _Array:
    #: Always of three axes, in the order in which a B-scan is most often saved: across, down, between.
    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    #: From indices to millimetres, in RAS.
    affine: np.ndarray | None = None
    is_duke: bool = False

    @cached_property
    def values(self) -> np.ndarray:
        if (values := self.load()).dtype.kind not in "buif":
            raise NotRead("This array holds colours or complex numbers, so save its B-scans in grey.")
        return values.reshape(self.shape)

    @property
    def spacing(self) -> np.ndarray:
        return np.ones(3) if self.affine is None else np.linalg.norm(self.affine[:3, :3], axis=0)


def _checked(path: Path, shape: tuple[int, ...], bytes_per_pixel: int) -> tuple[int, ...]:
    if len(shape := tuple(side for side in shape if side != 1) if len(shape) > 3 else shape) not in (2, 3):
        raise UserError(f"{path} is not one grey image or volume.")
    fewest, middle, most = sorted(shape := (*shape, 1)[:3])
    # A mask may be cropped to a few pixels.
    check_shape(path, fewest, max(middle, SIDES[0]), max(most, SIDES[0]), bytes_per_pixel)
    return shape


def _open_nifti(path: Path) -> _Array:
    import nibabel

    from dist_ad.imaging.nifti import MM_PER_UNIT

    image: Any = nibabel.load(path, mmap=False)
    affine, proxy = np.array(image.affine, float), image.dataobj
    affine[:3] *= MM_PER_UNIT.get(int(image.header["xyzt_units"]) & 7, 1)
    is_scaled = (proxy.slope, proxy.inter) != (1, 0)
    shape = _checked(path, image.shape, max(proxy.dtype.itemsize, 4 if is_scaled else 1))
    return _Array(shape, lambda: np.asarray(proxy, np.float32 if is_scaled else None), affine)


def _open_nrrd(path: Path) -> _Array:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO")
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    # 3D Slicer keeps segments that overlap in layers. Equal colour channels come to the same.
    layers, size = reader.GetNumberOfComponents(), reader.GetSize()
    shape = _checked(path, size, layers * SimpleITK.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent())
    affine, rank = np.eye(4), min(len(size), 3)
    affine[:rank, :rank] = (np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing())[:rank, :rank]
    affine[:rank, 3] = reader.GetOrigin()[:rank]
    affine[:2] *= -1

    def load() -> np.ndarray:
        values = SimpleITK.GetArrayFromImage(reader.Execute())
        return (values.max(-1) if layers > 1 else values).T

    return _Array(shape, load, affine)


def _open_matlab(path: Path, wanted: str = DUKE_SCANS) -> _Array:
    from scipy.io import loadmat, matlab, whosmat

    if matlab.matfile_version(str(path))[0] == 2:
        raise NotRead("MATLAB's v7.3 files are not read, so save it again with the option -v7.")
    arrays = {
        name: (shape, MATLAB_BYTES[kind])
        for name, shape, kind in whosmat(path)
        if kind in MATLAB_BYTES and len(shape) <= 3 and SIDES[0] <= sorted(shape)[-2] <= max(shape) <= SIDES[1]
    }
    if wanted not in arrays and (len(arrays) != 1 or wanted != DUKE_SCANS):
        raise NotRead(
            f"This MATLAB file holds {len(arrays) or 'no'} arrays that could be B-scans, "
            f"so save the B-scans alone, or under the name `{DUKE_SCANS}`."
        )
    name = wanted if wanted in arrays else next(iter(arrays))
    rows, columns, frames = _checked(path, *arrays[name])

    def load() -> np.ndarray:
        return loadmat(path, variable_names=[name])[name].swapaxes(0, 1)

    return _Array((columns, rows, frames), load, is_duke=name == wanted)


def _open(path: Path) -> _Array:
    return {".mat": _open_matlab, ".nrrd": _open_nrrd}.get(path.suffix.lower(), _open_nifti)(path)


def _least(measures: dict[int, float], factor: float = PLAIN) -> int | None:
    """The axis whose measure is plainly the least."""
    first, second, *_ = sorted(measures, key=measures.__getitem__)
    return first if measures[first] * factor < measures[second] else None


def _depth_by_content(array: _Array, axes: list[int]) -> int | None:
    """Every line into the eye crosses the retina, so their means are alike. Other lines may lie in the vitreous."""
    sample = np.nan_to_num(array.values[tuple(slice(None, None, side // 128 + 1) for side in array.shape)])
    spreads = {axis: float(np.subtract(*np.percentile(sample.mean(axis), [85, 15]))) for axis in axes}
    return _least(spreads, PLAIN_CONTENT)


def _between_by_header(array: _Array) -> int | None:
    fewest, middle, most = sorted(array.shape)
    if array.is_duke and (array.shape[2] == fewest or array.shape[2] < LEAST_DEPTH):
        return 2
    if fewest < SIDES[0] or (coarsest := _least(dict(enumerate(1 / array.spacing)))) is None:
        is_plain = fewest < LEAST_DEPTH or (3 * fewest <= middle < most) or (PLAIN * middle < most and fewest == middle)
        return 2 - array.shape[::-1].index(fewest) if is_plain else None
    return coarsest


def _order(path: Path, array: _Array) -> tuple[int, int, int]:
    """The axes between B-scans, into the eye, and across."""
    between = _between_by_header(array)
    if array.is_duke and between == 2:
        return 2, 1, 0
    axes = [axis for axis in range(3) if axis != between]
    depths = {_least({axis: array.spacing[axis] for axis in axes}), _depth_by_content(array, axes)} - {None}
    if len(depths) != 1 or (depth := depths.pop()) is None:
        raise UserError(
            f"{path} has {' x '.join(map(str, array.shape))} pixels, and its spacing and content do not agree on one "
            "axis that runs into the eye. If it is OCT, correct its spacing, or save it as a TIFF of upright B-scans."
        )
    if between is None:
        between = max(set(axes) - {depth}, key=lambda axis: (round(array.spacing[axis], 5), -array.shape[axis], axis))
    return between, depth, 3 - between - depth


def array_header(path: Path) -> Header:
    """The pixels are read only where the header leaves a doubt."""
    array = _open(path)
    # MATLAB files hold all kinds of tables. A mask has too few values to be one of those.
    is_any_table = path.suffix.lower() == ".mat" and not array.is_duke
    if is_any_table and len(np.unique(array.values[::3, ::3])) > MOST_CLASSES:
        axes = [axis for axis in range(3) if axis != _between_by_header(array)]
        if _depth_by_content(array, axes) is None:
            raise NotRead(f"This MATLAB file's array does not look like B-scans, so name it `{DUKE_SCANS}` if it is.")
    between = _between_by_header(array)
    return Header(array.shape[_order(path, array)[0] if between is None else between])


def _duke_fluid(path: Path, scans: _Array, axes: Axes) -> list[np.ndarray | None]:
    try:
        fluid = _open_matlab(path, DUKE_FLUID)
    except NotRead:
        return []
    frames = axes.frames(fluid.values) if fluid.shape == scans.shape else []
    # The B-scans that were not graded are NaN.
    return [None if np.isnan(frame).all() else frame > 0 for frame in frames]


def read_array(path: Path) -> Stack:
    array = _open(path)
    axes = Axes(_order(path, array), False, array.shape, array.affine)
    between, depth, across = axes.order
    turned = array.values.transpose(axes.order)
    check_shape(path, *turned.shape)
    # These formats do not say which way is up.
    sample = standardised(list(np.ascontiguousarray(turned[:: math.ceil(len(turned) / 7)])), path)
    if not array.is_duke and np.median([looks(frame).get("uprightness", 0) for frame in sample]) < UPSIDE_DOWN:
        axes = replace(axes, is_upside_down=True)
    spacing = known_spacing(*array.spacing[[depth, across]], array.spacing[between] if len(turned) > 1 else None)  # type: ignore[call-arg]
    masks = _duke_fluid(path, array, axes) if array.is_duke else []
    return Stack(axes.frames(array.values), spacing, masks=masks, axes=axes)


def _on_grid_of(scan: Axes, mask: _Array) -> np.ndarray:
    """Editors crop and reorient masks. One whose affine puts it elsewhere has lost it, and is taken as it is."""
    if scan.affine is None or mask.affine is None:
        return mask.values
    to_scan = (np.linalg.pinv(scan.affine) @ mask.affine)[:3]
    turn, shift = to_scan[:, :3].round().astype(int), to_scan[:, 3].round().astype(int)
    corners = np.array([shift, turn @ np.subtract(mask.shape, 1) + shift])
    keeps_pixels = np.allclose(to_scan[:, :3], turn, atol=1e-3) and (turn @ turn.T == np.eye(3)).all()
    if not keeps_pixels or (corners < 0).any() or (corners >= scan.shape).any():
        return mask.values
    placed = np.zeros(scan.shape, mask.values.dtype)
    box = tuple(slice(low, high + 1) for low, high in np.sort(corners, axis=0).T)
    placed[box] = np.flip(mask.values.transpose(abs(turn).argmax(1)), tuple(np.flatnonzero(turn.sum(1) < 0)))
    return placed


def read_array_mask(path: Path, scan: Stack | None) -> list[np.ndarray]:
    """Its own content says nothing of its axes, so it is turned as its scan was, or else to its scan's shape."""
    mask = _open(path)
    if scan and scan.axes and (values := _on_grid_of(scan.axes, mask)).shape == scan.axes.shape:
        return scan.axes.frames(values)
    shape = (len(scan.frames), *scan.frames[0].shape) if scan else None
    turns = (mask.values.transpose(order) for order in permutations((2, 1, 0)))
    return list(next((turned for turned in turns if turned.shape == shape), mask.values.T))
