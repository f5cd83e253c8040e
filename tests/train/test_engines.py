"""One rank against many, and DDP against each ZeRO stage, with real processes."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.support import REPOSITORY, board, torchrun
from tests.train.ranks import ENGINES, FUSED_ENGINES, NETWORKS

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow

#: In fp32. Five steps move a weight by up to 3e-3, and only the order of sums differs.
TOLERANCE = {"atol": 2e-5, "rtol": 1e-4}
every_network = pytest.mark.parametrize("network", NETWORKS)
every_engine = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("engines")
    for ranks in (1, 3, 2):
        subprocess.run([*torchrun(ranks), "-m", "tests.train.ranks", root], cwd=REPOSITORY, check=True, timeout=400)
    return root


def state(folder):
    tensors = load_file(folder / "checkpoints/step-000000005/state.safetensors")
    # A softmax ignores the keys' bias, so its gradient is rounding alone, which Adam magnifies.
    for name in (name for name in tensors if name.endswith(".project.bias")):
        tensors[name].chunk(3)[1].zero_()
    return tensors


def losses(folder):
    events = board(folder / "tensorboard")
    tags = [tag for tag in events.Tags()["scalars"] if "loss/" in tag]
    return {tag: torch.tensor([event.value for event in events.Scalars(tag)]) for tag in tags}


@every_network
@every_engine
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_losses_and_weights_do_not_depend_on_ranks_or_engine(trained, network, engine, ranks):
    ours, reference = (trained / name / "whole" for name in (f"{network}-{engine}-{ranks}", f"{network}-ddp-1"))
    assert len(losses(ours)["loss/total"]) == 5
    assert_close(losses(ours), losses(reference), **TOLERANCE)
    assert_close(state(ours), state(reference), **TOLERANCE)
    buffers = [load_file(ours / f"buffers-{rank}.safetensors") for rank in range(ranks)]
    assert any(name.endswith(("codes", "projection", "ratio")) for name in buffers[0])
    assert_close(buffers, buffers[:1] * ranks, atol=0, rtol=0)


@every_network
@every_engine
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_resuming_in_mid_epoch_is_exact_to_the_bit(trained, network, engine, ranks):
    folder = trained / f"{network}-{engine}-{ranks}"
    assert len(losses(folder / "resumed")["loss/total"]) == 3
    assert_close(state(folder / "resumed"), state(folder / "whole"), atol=0, rtol=0)


@every_network
@every_engine
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_checkpoint_resumes_under_another_engine_and_rank_count(trained, network, engine, ranks):
    moved = trained / f"{network}-{engine}-{ranks}/moved"
    assert len(losses(moved)["loss/total"]) == 3
    assert_close(state(moved), state(trained / f"{network}-ddp-1/whole"), **TOLERANCE)


@every_network
@every_engine
def test_bf16_with_activation_checkpointing_works_and_keeps_fp32_state(trained, network, engine):
    lean, whole = (trained / f"{network}-{engine}-2" / name for name in ("lean", "whole"))
    assert_close(losses(lean)["loss/total"], losses(whole)["loss/total"], atol=0, rtol=0.05)
    assert not torch.equal(losses(lean)["loss/total"], losses(whole)["loss/total"])
    assert {tensor.dtype for tensor in state(lean).values()} <= {torch.float32, torch.int64}


@pytest.mark.parametrize("engine", FUSED_ENGINES)
def test_the_fused_kernels_train_the_same_weights_on_two_ranks(trained, engine):
    fused, plain = (state(trained / f"performer-{engine}-2" / kernels) for kernels in ("fused", "torch"))
    assert_close(fused, plain, **TOLERANCE)
    assert not all(torch.equal(fused[name], plain[name]) for name in plain)
