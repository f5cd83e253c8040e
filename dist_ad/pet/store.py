"""The store of scans: each on its own grid, so that one store serves models of any size."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from dist_ad.config.section import absolute
from dist_ad.data.splits import Case, Label
from dist_ad.data.volume_store import VolumeStore, is_store
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import array_digest, digest
from dist_ad.imaging.volume import Volume
from dist_ad.pet.scan import Scan, Study

log = logging.getLogger(__name__)

CONTENT = "PET/CT scans"


class ScanStore(VolumeStore):
    def __init__(self, root: Path, content: str = CONTENT) -> None:
        super().__init__(root, content)

    def add(self, study: Study) -> None:
        earlier = self.record(study.name) if study.name in self else None
        if earlier and earlier["stamp"] == study.stamp:
            return
        scan = study.read()
        if earlier and earlier["source"] != study.source and earlier["digests"]["suv"] != array_digest(scan.suv.voxels):
            raise UserError(
                f"The store has another scan of this name, from {earlier['source']}. Rename this one's folder."
            )
        for warning in scan.notes.get("warnings", ()):
            log.warning(f"{study.name}: {warning}")
        label: Label = "normal" if study.normal else "unknown"
        arrays = {"suv": scan.suv.voxels} | ({} if scan.ct is None else {"ct": scan.ct})
        if scan.mask is not None:
            arrays["mask"] = scan.mask.astype(np.uint8)
            label = "lesions" if scan.mask.any() else "normal"
        digests = {name: array_digest(values) for name, values in arrays.items()}
        identity = {"source": study.source, "stamp": study.stamp, "patient": study.patient, "split": study.split}
        content = {"label": label, "affine": scan.suv.affine.tolist(), "digests": digests, "notes": dict(scan.notes)}
        self.write(study.name, arrays, identity | content)

    def scan(self, case: str) -> Scan:
        record = self.record(case)
        arrays = {name: self.read(case, name) for name in record["arrays"]}
        mask = arrays["mask"] > 0 if "mask" in arrays else None
        return Scan(Volume(arrays["suv"], np.array(record["affine"])), arrays.get("ct"), mask, record["notes"])

    def content_digest(self, case: str) -> str:
        record = self.record(case)
        return digest([record["digests"], record["affine"], record["label"]])

    def case(self, name: str) -> Case:
        record = self.record(name)
        return Case(name, record["patient"], record["split"], record["label"], record["digests"]["suv"])

    def study(self, name: str) -> Study:
        record = self.record(name)
        normal = record["label"] == "normal"
        has_ct, load = "ct" in record["arrays"], partial(self.scan, name)
        return Study(name, record["source"], record["patient"], record["split"], normal, record["stamp"], has_ct, load)


def find_cases(source: Path) -> list[Study]:
    """The studies in a store or in a folder of raw scans."""
    if not source.is_dir():
        raise UserError(f"{source} is not a folder. Give the folder that holds the scans, or a store.")
    if is_store(source):
        store = ScanStore(source)
        return [store.study(name) for name in store.cases()]
    # Imported here so that work from a store loads no DICOM library.
    from dist_ad.pet.discover import discover

    return discover(Path(absolute(str(source))))


def shard(studies: Sequence[Study], root: Path, workers: int | None = None) -> dict[str, str]:
    """Add the studies that are new or changed. Returns the cause of each failure, by case."""
    root.mkdir(parents=True, exist_ok=True)
    # One writer at a time: a second waits, and then finds the cases done.
    with FileLock(root / ".lock"):
        store = ScanStore.open_or_create(root, CONTENT)
        return for_each("shard", {study.name: partial(store.add, study) for study in studies}, workers)
