"""Lesion masks from RTSTRUCT and DICOM SEG."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom.dataset import Dataset

from dist_ad.errors import reading
from dist_ad.imaging.dicom import frame_headers, read_dataset
from dist_ad.imaging.structures import UnclearMask, choose
from dist_ad.imaging.volume import LPS_TO_RAS, Grid, Volume, check_size, transform

#: A mask, and whether each structure is in it.
Found = tuple[Volume, dict[str, bool]]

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


def _nearest(planes: np.ndarray, heights: np.ndarray) -> np.ndarray:
    return abs(planes - heights[..., None]).argmin(-1)


def _fill(contours: Sequence[Dataset], grid: Grid, planes: np.ndarray, path: Path) -> np.ndarray:
    """On each of the slices that lie at `planes`."""
    mask, to_voxels = np.zeros((*grid.shape[:2], len(planes)), bool), np.linalg.inv(grid.affine) @ LPS_TO_RAS
    by_plane = defaultdict(list)
    for contour in contours:
        if not (kind := str(contour.ContourGeometricType)).startswith("CLOSED"):
            continue
        points = transform(to_voxels, np.array(contour.ContourData, float).reshape(-1, 3))
        if not 0 <= round(points[:, 2].mean()) < grid.shape[2]:
            continue
        plane = int(_nearest(planes, np.array(points[:, 2].mean())))
        if abs(points[:, 2] - planes[plane]).max() > PLANE_TOLERANCE:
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


def _read_contours(dataset: Dataset, path: Path, grid: Grid, planes: np.ndarray, wanted: Sequence[str]) -> Found:
    observations = dataset.get("RTROIObservationsSequence", [])
    kinds = {int(one.ReferencedROINumber): str(one.get("RTROIInterpretedType") or "") for one in observations}
    contours = {int(roi.ReferencedROINumber): roi.get("ContourSequence", []) for roi in dataset.ROIContourSequence}
    names = {int(roi.ROINumber): str(roi.ROIName) for roi in dataset.StructureSetROISequence}
    structures = {number: (name, kinds.get(number, "")) for number, name in names.items()}
    chosen, mask = choose(path, structures, wanted, is_plan=True), np.zeros(grid.shape, bool)
    for number in chosen:
        mask |= _fill(contours.get(number, []), grid, planes, path)[..., _nearest(planes, np.arange(grid.shape[2]))]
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


def _on_its_slices(dataset: Dataset, chosen: Sequence[int], grid: Grid, planes: np.ndarray) -> Volume | None:
    """For a SEG whose frames are the slices of its series, which need not be evenly spaced."""
    frames, to_voxels = list(frame_headers(dataset)), np.linalg.inv(grid.affine) @ LPS_TO_RAS
    corners = transform(to_voxels, np.array([frame.ImagePositionPatient for frame in frames], float))
    steps = np.array(frames[0].ImageOrientationPatient, float).reshape(2, 3).T * np.array(frames[0].PixelSpacing)[::-1]
    steps, slices = to_voxels[:3, :3] @ steps, _nearest(planes, corners[:, 2])
    misses = corners[:, 2] - planes[slices], corners[:, :2] - corners[0, :2], steps[2] * [dataset.Columns, dataset.Rows]
    thickness = float(frames[0].get("SpacingBetweenSlices") or frames[0].get("SliceThickness") or 0)
    if (
        max(abs(own).max() for own in misses) > PLANE_TOLERANCE
        or thickness > 1.5 * grid.spacing_mm[2] * np.diff(planes).max()
    ):
        return None
    mask = np.zeros((len(planes), dataset.Rows, dataset.Columns), bool)
    for frame, at, values in zip(frames, slices, dataset.pixel_array.reshape(-1, *mask.shape[1:]), strict=True):
        if dataset.SegmentationType == "LABELMAP":
            mask[at] |= np.isin(values, chosen)
        elif frame.ReferencedSegmentNumber in chosen:
            mask[at] |= values >= dataset.get("MaximumFractionalValue", 1) / 2
    placed = np.eye(4)
    placed[:2, :2], placed[:2, 3] = steps[:2], corners[0, :2]
    return Volume(mask[_nearest(planes, np.arange(grid.shape[2]))].T, grid.affine @ placed)


def _read_segments(dataset: Dataset, path: Path, grid: Grid, planes: np.ndarray, wanted: Sequence[str]) -> Found:
    from highdicom.seg import Segmentation

    def kind(segment: Dataset) -> str:
        return " ".join(str(code.get("CodeMeaning")) for code in segment.get("SegmentedPropertyTypeCodeSequence", []))

    check_size((dataset.Columns, dataset.Rows, int(dataset.get("NumberOfFrames") or 1)), path, bytes_each=2)
    segments = [segment for segment in dataset.SegmentSequence if segment.SegmentNumber]
    structures = {int(one.SegmentNumber): (str(one.SegmentLabel), kind(one)) for one in segments}
    chosen = choose(path, structures, wanted)
    taken = {name: number in chosen for number, (name, _) in structures.items()}
    if mask := _on_its_slices(dataset, chosen, grid, planes):
        return mask, taken
    _state_spacing(dataset, grid)
    # Apart, each segment would take a volume of its own.
    combined = dataset.SegmentationType != "FRACTIONAL"
    segmentation = Segmentation.from_dataset(dataset, copy=False)
    found = segmentation.get_volume(segment_numbers=chosen, combine_segments=combined, skip_overlap_checks=True)
    mask = Volume(np.asarray(found.array > 0 if combined else (found.array >= 0.5).any(-1)), LPS_TO_RAS @ found.affine)
    return mask, taken


def read_dicom_mask(path: Path, grid: Grid, wanted: Sequence[str] = (), planes: np.ndarray | None = None) -> Found:
    """`grid` is that of the series which it was drawn on, and `planes` say where that one's slices lie on it."""
    planes = np.arange(grid.shape[2]) if planes is None else planes
    with reading(path, "RTSTRUCT or DICOM SEG"):
        dataset = read_dataset(path)
        return (_read_segments if dataset.Modality == "SEG" else _read_contours)(dataset, path, grid, planes, wanted)
