"""Lesion masks from RTSTRUCT and DICOM SEG."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from dist_ad.errors import UserError, reading
from dist_ad.imaging.dicom import read_dataset
from dist_ad.imaging.dicom_volume import LPS_TO_RAS
from dist_ad.imaging.structures import UnclearMask, is_lesion
from dist_ad.imaging.volume import Grid, Volume, check_size, transform

#: How far a contour may lie from a slice, as a fraction of the slice spacing.
PLANE_TOLERANCE = 0.25
#: A voxel's centre this near a contour, in voxels, lies on it.
ON_PATH = 2e-3
AROUND = [ON_PATH * np.array([np.cos(angle), np.sin(angle)]) for angle in np.pi / 4 * (np.arange(8) + 0.4)]


def frames_of(header: Dataset) -> set[str]:
    items = header, *header.get("ReferencedFrameOfReferenceSequence", [])
    return {str(item.get("FrameOfReferenceUID")) for item in items}


def referenced_series(header: Dataset) -> set[str]:
    frames = header.get("ReferencedFrameOfReferenceSequence", [])
    studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence", [])]
    items = [series for study in studies for series in study.get("RTReferencedSeriesSequence", [])]
    return {str(item.get("SeriesInstanceUID")) for item in (*header.get("ReferencedSeriesSequence", []), *items)}


def _choose(path: Path, structures: Mapping[int, tuple[str, str]], wanted: Sequence[str]) -> list[int]:
    """`structures` gives each number's name and kind."""
    names = {number: name.strip().casefold() for number, (name, _) in structures.items()}
    listed = ", ".join(name for name, _ in structures.values())
    if wanted:
        if missing := [name for name in wanted if name.casefold() not in names.values()]:
            raise UserError(f"{path} has no structure named '{missing[0]}'. It has: {listed}.")
        return [number for number, name in names.items() if name in map(str.casefold, wanted)]
    said = {number: is_lesion(" ".join(words)) for number, words in structures.items()}
    if not (chosen := [number for number, answer in said.items() if answer or (answer is None and len(said) == 1)]):
        raise UnclearMask(f"Which structures in {path} are lesions: {listed}? Name them in a manifest's 'structures'.")
    return chosen


def _enclosed(corners: np.ndarray, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Which voxels of a slice lie inside a contour or on it, and which lie on it."""
    from matplotlib.path import Path as Polygon

    first = np.ceil(corners.min(0) - ON_PATH).clip(0, shape).astype(int)
    last = (np.floor(corners.max(0) + ON_PATH) + 1).clip(0, shape).astype(int)
    centres, polygon = np.mgrid[first[0] : last[0], first[1] : last[1]].reshape(2, -1).T, Polygon(corners)
    # A centre is on the path if a point right beside it is inside, and another is not.
    near = np.array([polygon.contains_points(centres + step) for step in AROUND])
    inside, on_path = np.zeros((2, *shape), bool)
    inside[*centres.T], on_path[*centres.T] = near.any(0), near.any(0) & ~near.all(0)
    return inside, on_path


def _fill(contours: Sequence[Dataset], grid: Grid, path: Path) -> np.ndarray:
    mask, to_voxels = np.zeros(grid.shape, bool), np.linalg.inv(grid.affine) @ LPS_TO_RAS
    by_plane = defaultdict(list)
    for contour in contours:
        if not (kind := str(contour.ContourGeometricType)).startswith("CLOSED"):
            continue
        points = transform(to_voxels, np.array(contour.ContourData, float).reshape(-1, 3))
        plane = round(points[:, 2].mean())
        if not 0 <= plane < grid.shape[2]:
            continue
        if abs(points[:, 2] - plane).max() > PLANE_TOLERANCE:
            raise UnclearMask(f"The contours in {path} do not lie on the slices. Add the series they were drawn on.")
        by_plane[plane].append((kind.endswith("XOR"), points[:, :2]))
    for plane, own in by_plane.items():
        drawn: list[np.ndarray] = []
        filled = [(exclusive, *_enclosed(corners, grid.shape[:2])) for exclusive, corners in own]
        for exclusive, inside, on_path in sorted(filled, key=lambda one: -one[1].sum()):
            # A contour inside another is a hole. Contours that only overlap add up, unless their type says otherwise.
            is_nested = any((outer >= inside).all() and (outer > inside).any() for outer in drawn)
            combine = np.logical_xor if exclusive or is_nested else np.logical_or
            mask[..., plane] = combine(mask[..., plane], inside) | on_path
            drawn.append(inside)
    return mask


def _read_contours(dataset: Dataset, path: Path, grid: Grid, wanted: Sequence[str]) -> tuple[Volume, dict[str, bool]]:
    observations = dataset.get("RTROIObservationsSequence", [])
    kinds = {int(one.ReferencedROINumber): str(one.get("RTROIInterpretedType") or "") for one in observations}
    contours = {int(roi.ReferencedROINumber): roi.get("ContourSequence", []) for roi in dataset.ROIContourSequence}
    names = {int(roi.ROINumber): str(roi.ROIName) for roi in dataset.StructureSetROISequence}
    structures = {number: (name, kinds.get(number, "")) for number, name in names.items()}
    chosen, mask = _choose(path, structures, wanted), np.zeros(grid.shape, bool)
    for number in chosen:
        mask |= _fill(contours.get(number, []), grid, path)
    if not mask.any():
        # It would pass for a scan that is known to be normal.
        raise UnclearMask(f"No contour of {path} encloses a voxel of the scan. Do they belong together?")
    return Volume(mask, grid.affine), {name: number in chosen for number, (name, _) in structures.items()}


def _state_spacing(dataset: Dataset, grid: Grid) -> None:
    """Empty frames are left out, so without this the gap between two lesions could pass for a slice's thickness."""
    for shared in dataset.get("SharedFunctionalGroupsSequence", []):
        for measures in shared.get("PixelMeasuresSequence", []):
            is_stated = measures.get("SpacingBetweenSlices")
            if not is_stated and np.allclose(measures.PixelSpacing, grid.spacing_mm[1::-1], rtol=1e-3):
                measures.SpacingBetweenSlices = round(float(grid.spacing_mm[2]), 6)


def _read_segments(dataset: Dataset, path: Path, grid: Grid, wanted: Sequence[str]) -> tuple[Volume, dict[str, bool]]:
    from highdicom.seg import Segmentation

    def kind(segment: Dataset) -> str:
        return " ".join(str(code.get("CodeMeaning")) for code in segment.get("SegmentedPropertyTypeCodeSequence", []))

    check_size((dataset.Columns, dataset.Rows, int(dataset.get("NumberOfFrames") or 1)), path, bytes_each=2)
    segments = [segment for segment in dataset.SegmentSequence if segment.SegmentNumber]
    structures = {int(one.SegmentNumber): (str(one.SegmentLabel), kind(one)) for one in segments}
    chosen = _choose(path, structures, wanted)
    _state_spacing(dataset, grid)
    # Apart, each segment would take a volume of its own.
    combined = dataset.SegmentationType != "FRACTIONAL"
    segmentation = Segmentation.from_dataset(dataset, copy=False)
    found = segmentation.get_volume(segment_numbers=chosen, combine_segments=combined, skip_overlap_checks=True)
    mask = Volume(np.asarray(found.array > 0 if combined else (found.array >= 0.5).any(-1)), LPS_TO_RAS @ found.affine)
    return mask, {name: number in chosen for number, (name, _) in structures.items()}


def read_dicom_mask(path: Path, grid: Grid, wanted: Sequence[str] = ()) -> tuple[Volume, dict[str, bool]]:
    """The mask, and whether each structure is in it. Contours are filled on `grid`, the one they were drawn on."""
    with reading(path, "RTSTRUCT or DICOM SEG"):
        dataset = read_dataset(path)
        return (_read_segments if dataset.Modality == "SEG" else _read_contours)(dataset, path, grid, wanted)
