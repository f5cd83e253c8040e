"""dist_ad from Python: load a model, score a scan, open a store. See docs/api.md."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch

from dist_ad.config.load import modality_of
from dist_ad.data.volume_store import is_store as is_pet_store
from dist_ad.errors import UserError
from dist_ad.imaging.oct_files import check_shape, standardised
from dist_ad.imaging.volume import Volume
from dist_ad.models.description import read_kind
from dist_ad.models.runtime import Device
from dist_ad.oct import detect as oct_detect
from dist_ad.oct import store as oct_store
from dist_ad.oct.scan import BScan
from dist_ad.pet import detect as pet_detect
from dist_ad.pet import store as pet_store
from dist_ad.pet.cohort import check_tracer
from dist_ad.pet.findings import find
from dist_ad.pet.inputs import Images
from dist_ad.pet.scan import Scan, assemble

__all__ = [
    "BScan",
    "OctModel",
    "OctResult",
    "PetModel",
    "PetResult",
    "Scan",
    "UserError",
    "load_model",
    "open_store",
    "pet_scan",
]

S = TypeVar("S", Scan, BScan)
AnyPath = str | PathLike[str]


class Scans(Mapping[str, S], Generic[S]):
    """Scans by name. Each is read when it is asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], S]]) -> None:
        self._readers: Mapping[str, Callable[[], S]] = readers

    def __getitem__(self, name: str) -> S:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def only(self) -> S:
        if len(self) != 1:
            raise UserError(
                f"There are {len(self)} scans, and one is needed. Take them in turn from the model's read()."
            )
        return self[next(iter(self))]


@dataclass(frozen=True, eq=False)
class PetResult:
    """The arrays are on the scan's own grid, which `affine` places."""

    score: float
    flagged: bool
    map: np.ndarray
    mask: np.ndarray
    healed: np.ndarray
    assessed: np.ndarray
    affine: np.ndarray
    lesions: list[dict[str, float]]
    warnings: list[str]


@dataclass(frozen=True, eq=False)
class OctResult:
    score: float
    flagged: bool
    map: np.ndarray
    mask: np.ndarray


class PetModel:
    def __init__(self, folder: AnyPath, *overrides: str) -> None:
        detector, self.description, self._options = pet_detect.load(Path(folder), overrides)
        self._device = Device.choose(self._options.runtime)
        self._detector = detector.ready(self._device)

    @staticmethod
    def read(source: AnyPath) -> Scans[Scan]:
        return Scans(
            {study.name: partial(study.read, needs_mask=False) for study in pet_store.find_cases(Path(source))}
        )

    def score(self, scan: Scan | AnyPath) -> PetResult:
        scan, options = scan if isinstance(scan, Scan) else self.read(scan).only(), self._options
        maps = self._detector.examine(check_tracer(scan, options.tracer), options.sampling, self._device)
        found = find(scan, maps, options.threshold, self._detector.settings.growing)
        arrays = maps.score, found.mask, maps.healed, maps.assessed, scan.suv.affine
        return PetResult(found.score, bool(found.lesions), *arrays, found.lesions, found.warnings)


class OctModel:
    def __init__(self, folder: AnyPath, *overrides: str) -> None:
        detector, self.description, self._options = oct_detect.load(Path(folder), overrides)
        self._device = Device.choose(self._options.runtime)
        self._detector = self._device.prepare(detector)

    @staticmethod
    def read(source: AnyPath) -> Scans[BScan]:
        return Scans({entry.name: entry.read for entry in oct_store.find_cases(Path(source))})

    @torch.no_grad()
    def score(self, scan: BScan | np.ndarray | AnyPath) -> OctResult:
        if isinstance(scan, np.ndarray):
            if scan.ndim != 2:
                raise UserError(f"A B-scan is a 2D array, and this one is {scan.ndim}D.")
            check_shape("The array", 1, *scan.shape)
            scan = BScan(standardised([scan], "The array")[0])
        scan = scan if isinstance(scan, BScan) else self.read(scan).only()
        view = self._detector.view(scan)
        with self._device.autocast():
            [output] = self._detector.infer([view], self._device)
        found, options = self._detector.finding(scan, view, output), self._options
        return OctResult(found.score, found.score > options.threshold, found.map, found.map >= options.pixel_threshold)


def load_model(folder: AnyPath, *overrides: str) -> PetModel | OctModel:
    """`overrides` are those of `dist-ad detect`, such as "runtime.device=cpu"."""
    return (PetModel if modality_of(read_kind(Path(folder))) == "pet" else OctModel)(folder, *overrides)


def open_store(folder: AnyPath) -> Scans[Scan] | Scans[BScan]:
    if is_pet_store(Path(folder)):
        return PetModel.read(folder)
    if oct_store.is_store(Path(folder)):
        return OctModel.read(folder)
    raise UserError(f"{folder} is not a store. 'dist-ad shard' makes one, and a model's read() takes raw scans.")


def pet_scan(suv: np.ndarray, affine: np.ndarray, ct: np.ndarray | None = None) -> Scan:
    """From SUV and HU on one grid. `affine` takes voxel indices to RAS millimetres, as nibabel's does."""
    affine = np.asarray(affine, float)
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or not np.linalg.det(affine):
        raise UserError("The affine must be a 4x4 matrix that can be inverted.")
    if np.ndim(suv) != 3 or (ct is not None and np.shape(ct) != np.shape(suv)):
        raise UserError("The PET must be a 3D array, and the CT of the same shape.")
    pet, anatomy = (
        Volume(np.asarray(suv, np.float32), affine),
        None if ct is None else Volume(np.asarray(ct, np.float32), affine),
    )
    return assemble(Images(pet, anatomy, None, {}))
