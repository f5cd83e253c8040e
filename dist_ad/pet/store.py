"""The store of scans: each on its own grid, so that one store serves models of any size."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dist_ad.data.ledger import NAME_IS_TAKEN, Ledger, Part
from dist_ad.data.store import Store, Tile
from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import array_digest, digest, drafts_in, remove
from dist_ad.imaging.volume import Volume
from dist_ad.pet.figures import quality
from dist_ad.pet.scan import PetCase, Scan


class ScanStore(VolumeStore, Store[PetCase]):
    def add(self, cases: Sequence[PetCase], part: Part, workers: int | None) -> tuple[Collection[str], dict[str, str]]:
        drafts, mine = drafts_in(self.root), part.of(cases)
        work = {case.name: partial(self._add, case, drafts[case.name]) for case in mine}
        in_python = sum(len(case.inputs.files) > 3 for case in mine if case.inputs and case.name not in self)
        return work.keys(), for_each("shard", work, workers, apart=2 * in_python > len(work))

    def _add(self, case: PetCase, drafts: Sequence[Path]) -> list[str]:
        """Returns its warnings. A second writer of a case waits, and then finds it done."""
        with Ledger(self.root).lock(case.name):
            for draft in drafts:
                remove(draft)
            earlier = self.record(case.name) if case.name in self else None
            identity = {key: getattr(case, key) for key in ("source", "stamp", "patient", "split")}
            if earlier and earlier["stamp"] == case.stamp and not case.problem:
                label = case.label_given(earlier["label"] == "lesions" if "mask" in earlier["arrays"] else None)
                if (now := earlier | identity | {"label": label}) != earlier:
                    self.amend(case.name, now)
                return []
            scan = case.read()
            arrays = {"suv": scan.suv.voxels} | ({} if scan.ct is None else {"ct": scan.ct})
            arrays |= {} if scan.mask is None else {"mask": scan.mask.astype(np.uint8)}
            digests = {name: array_digest(values) for name, values in arrays.items()}
            if earlier and earlier["source"] != case.source and earlier["digests"]["suv"] != digests["suv"]:
                raise UserError(f"{NAME_IS_TAKEN}, from {earlier['source']}. Rename this one's folder.")
            content = {"label": case.label_of(scan), "affine": scan.suv.affine.tolist(), "digests": digests}
            content["notes"] = dict(scan.notes)
            self.write(case.name, arrays, identity | content | quality.preview(scan))
            return list(scan.notes.get("warnings", ()))

    def scan(self, name: str, needs_mask: bool = True) -> Scan:
        record = self.record(name)
        arrays = {array: self.read(name, array) for array in record["arrays"]}
        mask = arrays["mask"] > 0 if "mask" in arrays else None
        return Scan(Volume(arrays["suv"], np.array(record["affine"])), arrays.get("ct"), mask, record["notes"])

    def check(self, name: str) -> None:
        for array, expected in self.record(name)["digests"].items():
            if array_digest(self.read(name, array)) != expected:
                raise UserError(f"Its {array} does not match its checksum. Delete {self.root / name} and shard again.")

    def content_digest(self, name: str) -> str:
        record = self.record(name)
        return digest([record["digests"], record["affine"], record["label"]])

    def case(self, name: str) -> PetCase:
        record = self.record(name)
        own = {key: record[key] for key in ("source", "stamp", "patient", "split", "label")}
        own |= {"has_ct": "ct" in record["arrays"], "tracer": record["notes"].get("tracer")}
        return PetCase(name=name, load=partial(self.scan, name), image_digest=record["digests"]["suv"], **own)

    def tiles(self, refused: dict[str, str]) -> tuple[str, list[Tile]]:
        tiles = []
        for name in self.names():
            try:
                record = self.record(name)
                record |= {} if "thumbnail" in record else quality.preview(self.scan(name))
                tiles.append(quality.tile(name, record))
            except UserError as error:
                refused[name] = str(error)
        return quality.LEGEND, sorted(tiles, key=lambda tile: not tile.warnings)
