"""Without a GPU the kernels run in Triton's interpreter, which has no working bf16."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from dist_ad.ops import favor, favor_fused
from tests.ops.test_favor import with_gradients
from tests.support import REPOSITORY

pytest.importorskip("triton")

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
#: Length, head size and features.
SHAPES = [(1, 6, 10), (129, 20, 70), (200, 64, 33)]
DTYPES = [torch.float32, *[torch.bfloat16] * (PLACE == "cuda")]


def inputs(length, size, features, heads=2):
    return *torch.randn(3, 2, heads, length, size), favor.draw_projection(features, size, 0)


def assert_matches(function, reference, tensors, dtype):
    *qkv, projection = (x.to(dtype).double() for x in tensors)
    expected = with_gradients(lambda *x: reference(*x, projection), *qkv)
    found = with_gradients(lambda *x: function(*(y.to(PLACE, dtype) for y in (*x, projection))).cpu().double(), *qkv)
    for own, right in zip(found, expected, strict=True):
        assert (own - right).norm() <= (1e-4 if dtype == torch.float32 else 0.06) * right.norm() + 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_causal_equals_the_float64_reference(shape, dtype):
    assert_matches(favor_fused.causal, lambda *x: favor.quadratic(*x, causal=True), inputs(*shape), dtype)


def test_causal_over_several_groups_of_chunks(monkeypatch):
    monkeypatch.setattr(favor, "GROUP", 2)
    assert_matches(favor_fused.causal, lambda *x: favor.quadratic(*x, causal=True), inputs(300, 8, 8, 1), torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_cross_attention_equals_the_float64_reference(shape, dtype):
    _, k, v, projection = inputs(150, *shape[1:])
    assert_matches(
        lambda q, k, v, projection: favor_fused.read(q, favor_fused.summarise(k, v, projection), projection),
        lambda *x: favor.quadratic(*x, causal=False),
        (inputs(*shape)[0], k, v, projection),
        dtype,
    )


def test_a_huge_later_token_changes_nothing_earlier_and_keeps_gradients_finite():
    q, k, v, projection = (x.to(PLACE) for x in inputs(140, 6, 10, 1))
    before = favor_fused.causal(q, k, v, projection)
    q[:, :, 100:], k[:, :, 100], k[:, :, 101], v[:, :, 100:] = 50, 1e4, projection[0] * 6**0.25, 1e4
    after, *gradients = with_gradients(lambda *x: favor_fused.causal(*x, projection).cpu(), q, k, v)
    assert_close(after[:, :, :100], before[:, :, :100].cpu(), atol=0, rtol=0)
    assert all(x.isfinite().all() for x in (after, *gradients))


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100_and_fits_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = REPOSITORY / "tests/ops/compile_for_sm90.py"
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = [int(line.split()[-1]) for line in done.stdout.splitlines()]
    assert len(shared) == 8 and max(shared) <= 227 * 1024
