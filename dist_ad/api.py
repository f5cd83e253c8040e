"""dist_ad from Python: load a model, score a scan, open a store. See docs/api.md."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from dist_ad.data.case import AnyScan
from dist_ad.errors import UserError
from dist_ad.imaging.volume import Volume
from dist_ad.networks.runtime import Device
from dist_ad.oct.modality import OCT
from dist_ad.oct.scan import BScan
from dist_ad.oct.sources.greys import standardised, without_colour
from dist_ad.oct.sources.limits import check_shape
from dist_ad.pet.modality import PET, PetResult
from dist_ad.pet.scan import Scan, assemble
from dist_ad.pet.sources.inputs import Images
from dist_ad.pipeline import model as folders
from dist_ad.pipeline import registry
from dist_ad.pipeline.description import read_description
from dist_ad.pipeline.modality import AnyModality, Modality, Result
from dist_ad.pipeline.modality import Result as OctResult
from dist_ad.pipeline.shard import find_cases

__all__ = ["BScan", "OctModel", "OctResult", "PetModel", "PetResult", "Scan", "UserError"]
__all__ += ["load_model", "open_store", "pet_scan"]

AnyPath = str | PathLike[str]


class Scans[S: AnyScan](Mapping[str, S]):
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
            raise UserError(f"There are {len(self)} scans, and one is needed. Take each from the model's read().")
        return self[next(iter(self))]


def _scans[S: AnyScan](modality: Modality[Any, S, Any, Any], source: AnyPath) -> Scans[S]:
    cases = find_cases(modality, Path(source), needs_labels=False)
    return Scans({case.name: partial(case.read, needs_mask=False) for case in cases})


class _Model[S: AnyScan, R: Result]:
    modality: ClassVar[AnyModality]

    def __init__(self, folder: AnyPath, *overrides: str) -> None:
        self._model = model = folders.Model(Path(folder), overrides)
        if model.detector.modality is not self.modality:
            raise UserError(f"{folder} holds a model for {model.detector.modality.title}. Use load_model().")
        self.description = model.description
        model.predictor.ready(Device.choose(model.options.runtime))

    @classmethod
    def read(cls, source: AnyPath) -> Scans[S]:
        return _scans(cls.modality, source)

    def score(self, scan: S | AnyPath) -> R:
        own = self.read(scan).only() if isinstance(scan, str | PathLike) else scan
        return self.modality.verdict(own, self._model.predictor.predict(own), self._model.recipe)


class PetModel(_Model[Scan, PetResult]):
    modality = PET


class OctModel(_Model[BScan, OctResult]):
    modality = OCT

    def score(self, scan: BScan | np.ndarray | AnyPath) -> OctResult:
        if isinstance(scan, np.ndarray):
            if scan.ndim < 2 or scan.shape[2:] not in ((), (1,), (2,), (3,), (4,)):
                raise UserError(f"A B-scan is a 2D array, with any colours last, and this one has shape {scan.shape}.")
            check_shape("The array", 1, *scan.shape[:2])
            scan = BScan(standardised([without_colour(scan, "The array")], "The array")[0])
        return super().score(scan)


def load_model(folder: AnyPath, *overrides: str) -> PetModel | OctModel:
    """`overrides` are those of `dist-ad detect`, such as "runtime.device=cpu"."""
    return (PetModel if read_description(Path(folder))["modality"] == PET.name else OctModel)(folder, *overrides)


def open_store(folder: AnyPath) -> Scans[Scan] | Scans[BScan]:
    return _scans(registry.modality_of_store(Path(folder)), folder)


def pet_scan(suv: np.ndarray, affine: np.ndarray, ct: np.ndarray | None = None) -> Scan:
    """From SUV and HU on one grid. `affine` takes voxel indices to RAS millimetres, as nibabel's does."""
    affine = np.asarray(affine, float)
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or not np.linalg.det(affine):
        raise UserError("The affine must be a 4x4 matrix that can be inverted.")
    if np.ndim(suv) != 3 or (ct is not None and np.shape(ct) != np.shape(suv)):
        raise UserError("The PET must be a 3D array, and the CT of the same shape.")
    anatomy = None if ct is None else Volume(np.asarray(ct, np.float32), affine)
    return assemble(Images(Volume(np.asarray(suv, np.float32), affine), anatomy, None, {}))
