"""The store of scans: each on its own grid, so that one store serves models of any size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dist_ad.config.section import absolute
from dist_ad.data.ledger import NAME_IS_TAKEN, WHOLE, Ledger, Part
from dist_ad.data.manifest import is_manifest
from dist_ad.data.splits import Case, Label
from dist_ad.data.volume_store import VolumeStore, is_store
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import array_digest, digest, drafts_in, remove
from dist_ad.imaging.volume import Volume
from dist_ad.pet import quality
from dist_ad.pet.scan import Scan, Study
from dist_ad.report.quality import write_quality_page

CONTENT = "PET/CT scans"


def _label(study: Study, has_lesions: bool | None) -> Label:
    """`has_lesions` is what its mask says, if it has one."""
    return "lesions" if has_lesions else "normal" if study.normal or has_lesions is not None else "unknown"


class ScanStore(VolumeStore):
    def __init__(self, root: Path, content: str = CONTENT) -> None:
        super().__init__(root, content)

    def add(self, study: Study, drafts: Sequence[Path] = ()) -> list[str]:
        """Returns its warnings. A second writer of a case waits, and then finds it done."""
        with Ledger(self.root).lock(study.name):
            for draft in drafts:
                remove(draft)
            earlier = self.record(study.name) if study.name in self else None
            identity = {key: getattr(study, key) for key in ("source", "stamp", "patient", "split")}
            if earlier and earlier["stamp"] == study.stamp and not study.problem:
                label = _label(study, earlier["label"] == "lesions" if "mask" in earlier["arrays"] else None)
                if (now := earlier | identity | {"label": label}) != earlier:
                    self.amend(study.name, now)
                return []
            scan = study.read()
            arrays = {"suv": scan.suv.voxels} | ({} if scan.ct is None else {"ct": scan.ct})
            arrays |= {} if scan.mask is None else {"mask": scan.mask.astype(np.uint8)}
            digests = {name: array_digest(values) for name, values in arrays.items()}
            if earlier and earlier["source"] != study.source and earlier["digests"]["suv"] != digests["suv"]:
                raise UserError(f"{NAME_IS_TAKEN}, from {earlier['source']}. Rename this one's folder.")
            label = _label(study, None if scan.mask is None else bool(scan.mask.any()))
            content = {
                "label": label,
                "affine": scan.suv.affine.tolist(),
                "digests": digests,
                "notes": dict(scan.notes),
            }
            self.write(study.name, arrays, identity | content | quality.preview(scan))
            return list(scan.notes.get("warnings", ()))

    def scan(self, case: str, needs_mask: bool = True) -> Scan:
        record = self.record(case)
        arrays = {name: self.read(case, name) for name in record["arrays"]}
        mask = arrays["mask"] > 0 if "mask" in arrays else None
        return Scan(Volume(arrays["suv"], np.array(record["affine"])), arrays.get("ct"), mask, record["notes"])

    def check(self, case: str) -> None:
        for name, expected in self.record(case)["digests"].items():
            if array_digest(self.read(case, name)) != expected:
                raise UserError(f"Its {name} does not match its checksum. Delete {self.root / case} and shard again.")

    def tracer(self, case: str) -> str | None:
        return self.record(case)["notes"].get("tracer")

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

    def write_page(self) -> None:
        def described(name: str) -> dict[str, Any]:
            record = self.record(name)
            return record if "thumbnail" in record else record | quality.preview(self.scan(name))

        tiles, refused = [], Ledger(self.root).refused()
        for name in self.cases():
            try:
                tiles.append(quality.tile(name, described(name)))
            except UserError as error:
                refused[name] = str(error)
        write_quality_page(self.root, quality.LEGEND, sorted(tiles, key=lambda tile: not tile.warnings), refused)


def find_cases(source: Path) -> list[Study]:
    """The studies in a store, a manifest or a folder of raw scans."""
    if not source.is_dir() and not is_manifest(source):
        raise UserError(f"{source} is not a folder. Give the folder that holds the scans, a manifest or a store.")
    if is_store(source):
        store, outdated = ScanStore(source), Ledger(source).outdated()
        return [replace(store.study(name), problem=outdated.get(name)) for name in store.cases()]
    # Imported here so that work from a store loads no DICOM library.
    from dist_ad.pet.discover import discover

    return discover(Path(absolute(str(source))))


def shard(
    source: Path, studies: Sequence[Study], root: Path, workers: int | None = None, part: Part = WHOLE
) -> dict[str, str]:
    """Add the studies of `source` that are new or changed. Returns the cause of each failure, by case."""
    store, ledger = ScanStore.open_or_create(root, CONTENT), Ledger(root)
    ledger.expect(source, [study.name for study in studies], set(store.cases()))
    drafts, mine = drafts_in(root), part.share(studies)
    work = {study.name: partial(store.add, study, drafts[study.name]) for study in mine}
    in_python = sum(len(study.inputs.files) > 3 for study in mine if study.inputs and study.name not in store)
    failures = for_each("shard", work, workers, apart=2 * in_python > len(work))
    ledger.note_refusals(work.keys(), failures)
    with ledger.lock():
        store.write_page()
    return failures


def verify(root: Path) -> tuple[int, dict[str, str]]:
    """The number of cases, and the cause for each that is damaged or missing."""
    store = ScanStore(root)
    damaged = for_each("verify", {name: partial(store.check, name) for name in store.cases()})
    return len(store.cases()), damaged | Ledger(root).missing(store.cases())
