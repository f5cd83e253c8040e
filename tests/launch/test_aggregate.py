import shutil

import pytest
import torch
from safetensors.torch import load_file

from dist_ad.errors import UserError
from dist_ad.files import digest_path, read_json
from dist_ad.launch.aggregate import aggregate
from tests.support import TINY, dist_ad, only

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("zero3") / "run"
    dist_ad("launch", *TINY, f"run_dir={run}", "engine=zero3", "ranks_per_node=2", "checkpoints.every_steps=1")
    return run


def test_the_last_checkpoints_give_the_runs_own_model(run, tmp_path):
    dist_ad("aggregate", run, tmp_path / "model")
    assert len(list(run.glob("stages/sample-*"))) == 1
    assert digest_path(tmp_path / "model") == digest_path(run / "model")
    with pytest.raises(UserError, match="already holds a model"):
        aggregate(run, tmp_path / "model", 1)


def test_averaging_spares_codebooks_and_features_and_sets_a_new_threshold(run, tmp_path):
    before = digest_path(run / "model")
    aggregate(run, tmp_path / "model", 3)
    states = [load_file(only(run.glob(f"checkpoints/performer-*/step-00000000{n}/state.*"))) for n in (3, 4, 5)]
    last, averaged = (load_file(folder / "model/weights.safetensors") for folder in (run, tmp_path))
    for name, tensor in averaged.items():
        history = [state.get(name.replace("performer.", "weights/network.")) for state in states]
        if (is_fixed := not name.startswith("performer.")) or name.endswith("projection"):
            assert torch.equal(tensor, last[name]) and (is_fixed or not torch.equal(tensor, history[0]))
        else:
            torch.testing.assert_close(tensor, torch.stack(history).mean(0), atol=1e-7, rtol=1e-6)
            assert not torch.equal(tensor, last[name])
    assert len(list(run.glob("stages/sample-*"))) == 2 and digest_path(run / "model") == before
    with pytest.raises(UserError, match="5 intact checkpoint"):
        aggregate(run, tmp_path / "more", 6)


def test_a_run_that_is_still_training_gives_a_model(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", symlinks=True)
    for path in [*copy.glob("stages/performer-*/*"), *copy.glob("checkpoints/performer-*/step-000000005")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    aggregate(copy, tmp_path / "model", 1)
    digests = [read_json(folder / "model/model.json")["weights_digest"] for folder in (run, tmp_path)]
    assert digests[0] != digests[1]
