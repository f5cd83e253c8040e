from pathlib import Path

import pytest
import torch

from dist_ad.config.execution import Checkpoints
from dist_ad.distributed.world import ALONE
from dist_ad.errors import UserError
from dist_ad.train.checkpoints import CheckpointWriter, intact_checkpoints, newest_checkpoint


@pytest.fixture
def folder(tmp_path):
    with CheckpointWriter(tmp_path, Checkpoints(keep=2), ALONE) as writer:
        for step in (1, 2, 3):
            writer.save(step, {"x": torch.full((5000,), float(step))})
    return tmp_path


def test_the_newest_are_kept_and_a_loaded_one_holds_no_file_open(folder):
    kept = list(intact_checkpoints(folder))
    assert [(step, state["x"][0]) for step, state in kept] == [(3, 3), (2, 2)]
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_training_does_not_silently_start_over_when_all_are_damaged(folder):
    (folder / "step-000000003/checkpoint.json").write_text("{")
    assert newest_checkpoint(folder)[0] == 2
    (folder / "step-000000002/state.safetensors").unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        newest_checkpoint(folder)
