"""The store of scans: each on its own grid, so that one store serves models of any size."""

from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dist_ad.data.ledger import NAME_IS_TAKEN, Ledger, Part
from dist_ad.data.pseudonyms import mark_of, pseudonym
from dist_ad.data.store import Store, Tile
from dist_ad.data.volume_store import VolumeStore
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.files import ZARR_MARKER, array_digest, digest, discard, drafts_in, remove
from dist_ad.imaging.volume import Volume
from dist_ad.keeping import keep_users_work
from dist_ad.pet.cohort import as_outlined
from dist_ad.pet.figures import quality
from dist_ad.pet.scan import PetCase, Scan


class ScanStore(VolumeStore, Store[PetCase]):
    case_type = PetCase

    def add(
        self, cases: Sequence[PetCase], part: Part, workers: int | None, taken: Container[str] = ()
    ) -> tuple[Collection[str], dict[str, str]]:
        drafts, mine = drafts_in(self.root), [replace(case, patient=pseudonym(case.patient)) for case in part.of(cases)]
        work = {case.name: partial(self._add, case, drafts[case.name], case.name in taken) for case in mine}
        in_python = sum(len(case.inputs.files) > 3 for case in mine if case.inputs and case.name not in self)
        return work.keys(), for_each("shard", work, workers, apart=2 * in_python > len(work), may_repeat=True)

    def _add(self, case: PetCase, drafts: Sequence[Path], is_taken: bool) -> list[str]:
        """Returns its warnings. A second writer of a case waits, and then finds it done."""
        with Ledger(self.root).lock(case.name):
            for draft in drafts:
                remove(draft)
            earlier = self.record(case.name) if case.name in self else None
            identity = {key: getattr(case, key) for key in ("source", "patient", "split")}
            if earlier and not case.problem and case.has_stamp(earlier["stamp"]):
                label = case.label_given(earlier["label"] == "lesions" if "mask" in earlier["arrays"] else None)
                if (now := earlier | identity | {"label": label}) != earlier:
                    self.amend(case.name, now)
                return []
            scan = case.read()
            arrays = {"suv": scan.suv.voxels} | ({} if scan.ct is None else {"ct": scan.ct})
            arrays |= {} if scan.mask is None else {"mask": scan.mask.astype(np.uint8)}
            digests = {name: array_digest(values) for name, values in arrays.items()}
            is_elsewhere = earlier and is_taken and earlier["source"] != case.source
            if earlier and is_elsewhere and earlier["digests"]["suv"] != digests["suv"]:
                raise UserError(f"{NAME_IS_TAKEN}, from {earlier['source']}. Rename this one's folder.")
            content = {"label": case.label_of(scan), "affine": scan.suv.affine.tolist(), "digests": digests}
            content |= {"stamp": case.full_stamp, "notes": dict(scan.notes)}
            if earlier:
                self._keep_if_edited(case.name)
            self.write(case.name, arrays, identity | content | quality.preview(scan))
            return list(scan.notes.get("warnings", ()))

    def _keep_if_edited(self, name: str) -> None:
        """A viewer can save into a case's folder, or paint in its mask."""
        with suppress(UserError):
            self.check(name)
            entries = {entry.name for entry in (self.root / name).glob("[!.]*")}
            if entries == {ZARR_MARKER, *self.record(name)["arrays"]}:
                return
        keep_users_work(self.root / name, Ledger(self.root).aside())

    def purge(self, names: Collection[str]) -> None:
        for name in self.names():
            if name in names:
                self._keep_if_edited(name)
                if name in self:
                    discard(self.root / name)
                continue
            with suppress(UserError):
                if not mark_of(self.record(name)["patient"]):
                    with Ledger(self.root).lock(name):
                        self.amend(name, (record := self.record(name)) | {"patient": pseudonym(record["patient"])})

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
        return digest([record["digests"], record["affine"], as_outlined(record["label"], "mask" in record["arrays"])])

    def case(self, name: str) -> PetCase:
        record = self.record(name)
        own = {key: record[key] for key in ("source", "stamp", "patient", "split", "label")}
        own |= {"has_ct": "ct" in record["arrays"], "has_mask": "mask" in record["arrays"]}
        own |= {"tracer": record["notes"].get("tracer")}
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
