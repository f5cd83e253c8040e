"""The lists in which a job's first stage hands on each split's cases, and says which it left out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from dist_ad.data.case import Case
from dist_ad.data.splits import NOT_NORMAL, Cohort, Reasons
from dist_ad.data.store import Store
from dist_ad.errors import UserError, log
from dist_ad.files import read_json, replacing, write_csv, write_json

LINK, EARLIER_DIGESTS = "store", "earlier-digests.json"


class Earlier(NamedTuple):
    """Each case's split and content in earlier lists. They are given again, so that later stages find their work."""

    splits: dict[str, str]
    contents: dict[str, str]
    #: Today's digest for each of those contents, by which a scan is known again in another store.
    digests: dict[str, str]


@dataclass(frozen=True)
class Listings[C: Case[Any]]:
    folder: Path
    scans: Store[C]

    def _write_for_training(self, split: str, cases: Sequence[C], cohort: Cohort[C], earlier: Earlier) -> None:
        entries, first_cases = {}, dict[str, str]()
        for case in cases:
            # A patient goes by a case's name here, since a key would change with the secret.
            first, before = first_cases.setdefault(case.patient, case.name), earlier.contents.get(case.name)
            entry = {"content": self.scans.content_digest(case.name)}
            entry |= {"patient": first} if cohort.training_sees_patients else {}
            is_known = before and self.scans.has_content(case.name, earlier.digests.get(before, before))
            entries[case.name] = {"content": before} if is_known else entry
        write_json(self.folder / f"{split}.json", {"split": split, "cases": entries})

    def _write_for_testing(self, split: str, cases: Sequence[C], skipped: Sequence[C]) -> None:
        def facts(case: C, *keys: str) -> dict[str, Any]:
            return {key: value for key, value in case.facts().items() if key in ("label", "patient", *keys)}

        # Results name their input files, so they are out of date when those move; and intervals count patients.
        entries = {c.name: {"content": self.scans.content_digest(c.name)} | facts(c, "stamp") for c in cases}
        missed = {"skipped": {c.name: facts(c, "source") | {"reason": c.problem} for c in skipped}} if skipped else {}
        write_json(self.folder / "test.json", {"split": split, "cases": entries} | missed)

    def _finish(self, unused: Sequence[C]) -> None:
        rows = ({"case": c.name, "split": c.split, "label": c.label, "reason": c.problem} for c in unused)
        columns = "case", "split", "label", "reason"
        write_csv(self.folder / "dropped.csv", columns, sorted(rows, key=lambda row: str(row["case"])))
        root = self.scans.root
        with replacing(self.folder / LINK) as link:
            link.symlink_to(os.path.relpath(root, self.folder) if root.parent == self.folder.parent else root)
        # A stage with an output missing is done again, which brings its cases back if their files have returned.
        for other in self.folder.parent.glob(f"*/{LINK}"):
            if other.is_symlink() and other.resolve() == root.resolve():
                listed = (read_json(file).get("cases", ()) for file in other.parent.glob("*.json"))
                if not all(name in self.scans for names in listed for name in names):
                    other.unlink()

    def write_splits(self, cohort: Cohort[C], cases: Sequence[C], refused: Sequence[C], earlier: Earlier) -> None:
        """The validation scans stand for an empty test split. The `refused` never reached the store."""
        cohort, dropped = replace(cohort, pinned=earlier.splits), Reasons()
        usable, skipped = cohort.sort_out(cases)
        splits, skipped = cohort.divide(usable, dropped), [*skipped, *refused]
        for split, own in splits.items():
            log.info(f"shard: {split} has {len(own)} scan(s) of {len({case.patient for case in own})} patient(s)")
        if not splits["test"]:
            log.warning("There are no test scans, so the report will show the validation scans, which is optimistic.")
        if earlier.digests:
            write_json(self.folder / EARLIER_DIGESTS, earlier.digests)
        for split in ("train", "val"):
            self._write_for_training(split, splits[split], cohort, earlier)
        shown = "test" if splits["test"] else "val"
        missed = cohort.belonging_to(shown, skipped, usable, splits[shown])
        missed += [case for case in skipped if case.split == "test" and shown == "val"]
        self._write_for_testing(shown, splits[shown], missed)
        used = {case.name for own in splits.values() for case in own}
        unused = (case for case in usable if case.name not in used)
        self._finish([*skipped, *(replace(case, problem=dropped.get(case.name, NOT_NORMAL)) for case in unused)])

    def write_external(self, cases: Sequence[C], skipped: Sequence[C], seen: Sequence[C]) -> None:
        """`seen` went into training or calibration. Two sites' patients may share a number, so only images count."""
        images = {case.image_digest for case in seen}
        if again := [case.name for case in cases if case.image_digest in images]:
            raise UserError(f"data.external holds {len(again)} training or validation scan(s), such as {again[0]}.")
        log.info(f"external: {len(cases)} scan(s) of {len({case.patient for case in cases})} patient(s)")
        self._write_for_testing("external", cases, skipped)
        self._finish(skipped)


def read_listing[C: Case[Any]](listing: Path, scans: Store[C]) -> list[C]:
    """The cases that one of those lists names, which must not have changed."""
    cases = read_json(listing)["cases"]
    digests = read_json(file) if (file := listing.with_name(EARLIER_DIGESTS)).exists() else {}
    for name, case in cases.items():
        if not scans.has_content(name, digests.get(case["content"], case["content"])):
            raise UserError(f"{name} in {scans.root.resolve()} has changed. Delete {listing.parent} and run again.")
    return list(map(scans.case, cases))
