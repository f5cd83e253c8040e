"""The resampled B-scans: how they are written, and how the loop reads them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dist_ad.data.order import Draw
from dist_ad.data.pseudonyms import pseudonym
from dist_ad.data.tar_shards import RECORD, TarShards, unwritten, write_shard
from dist_ad.distributed import world
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError, log, raise_for_failed_cases
from dist_ad.oct.anatomy.cutout import cut_out
from dist_ad.oct.modality import OCT
from dist_ad.oct.scan import Arrays, BScan, OctCase
from dist_ad.oct.store import SCANS_PER_TAR
from dist_ad.pipeline.shard import listed
from dist_ad.stage import StageContext
from dist_ad.train.task import Batch

#: Normal validation scans that are resampled, for watching a training.
MOST_WATCHED = 128


def write_views(view: Callable[[BScan], Arrays], context: StageContext) -> None:
    def views(cases: Sequence[OctCase]) -> Iterator[tuple[str, dict[str, Any]]]:
        for case in cases:
            scan = cut_out(case.read())
            try:
                yield case.name, view(scan) | {RECORD: {"patient": pseudonym(case.patient)}}
            except UserError as error:
                log.warning(f"{case.name} is left out of training. {error}")

    tars = []
    for split in ("train", "val"):
        cases = listed(OCT, context.inputs[f"shard/{split}.json"])
        if split == "val":
            cases = ([case for case in cases if case.label == "normal"] or cases)[:MOST_WATCHED]
        for first in range(0, len(cases), SCANS_PER_TAR):
            tars.append((context.out / split / f"views-{first:08d}.tar", cases[first : first + SCANS_PER_TAR]))
    mine = unwritten(world.current().part_of(tars))
    raise_for_failed_cases(for_each("resample", {str(tar): partial(write_shard, tar, views(own)) for tar, own in mine}))


class Views:
    def __init__(self, folder: Path) -> None:
        self._shards = TarShards(folder)
        if not len(self._shards):
            raise UserError(f"No retina was found in any of the {folder.name} scans. Are they OCT B-scans?")

    def __len__(self) -> int:
        return len(self._shards)

    def _read(self, index: int) -> Batch:
        return {name: torch.from_numpy(values)[None] for name, values in self._shards[index].items()}

    def draw(self, draw: Draw) -> Batch:
        return self._read(draw.index)
