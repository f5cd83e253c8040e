"""What commit 66ede87 wrote, from tests/tiny.yaml on four phantoms, still opens and gives the same results."""

import numpy as np
from safetensors.torch import load_file
from torch.testing import assert_close

from dist_ad.data.tar_shards import TarShards
from dist_ad.pet.modality import PET
from dist_ad.pipeline.shard import find_cases, verify
from dist_ad.train.checkpoints import newest_checkpoint
from dist_ad.train.engine import NETWORK, part_of
from tests.support import detect, maps

ARCHIVE = "format-1.tar.xz"


def test_the_model_gives_its_maps_again_and_its_results_folder_takes_more(old):
    expected = maps(old / "detections")
    tested = [study for study in find_cases(PET, old / "store") if study.split == "test"]
    detect(old / "model", tested, old / "again", ["runtime.precision=fp32"])
    np.testing.assert_allclose(list(maps(old / "again").values()), list(expected.values()), atol=1e-3, rtol=1e-3)
    assert len(detect(old / "model", find_cases(PET, old / "store")[:2], old / "detections").all()) == 2


def test_the_store_the_tokens_and_the_checkpoint(old):
    assert verify(PET, old / "store") == (4, {})
    assert [bool(tile.thumbnail) for tile in PET.store(old / "store").tiles({})[1]] == [True] * 4
    assert TarShards(old / "tokens")[0]["pet"].shape == (4, 3, 8)
    step, state = newest_checkpoint(old / "checkpoints")
    assert step == 5
    assert_close(part_of(state, NETWORK), part_of(load_file(old / "model/weights.safetensors"), "performer."))
