import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dist_ad.ops import favor


def inputs(length, seed=0, size=6, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    qkv = torch.randn(3, 2, 3, length, size, generator=generator, dtype=dtype)
    return *qkv, favor.draw_projection(10, size, seed).to(dtype)


def with_gradients(function, q, k, v):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    output = function(*leaves)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1), dtype=output.dtype)
    return output, *torch.autograd.grad(output, leaves, weights)


@given(length=st.integers(1, 150), chunk=st.sampled_from([1, 7, 64]), seed=st.integers(0, 99))
def test_chunked_equals_the_quadratic_form_in_output_and_gradients(length, chunk, seed):
    *qkv, projection = inputs(length, seed)
    assert_close(
        with_gradients(lambda *x: favor.causal(*x, projection, chunk), *qkv),
        with_gradients(lambda *x: favor.quadratic(*x, projection, causal=True), *qkv),
    )


def test_cross_attention_equals_the_quadratic_form_in_output_and_gradients():
    q, k, v, projection = inputs(40)
    assert_close(
        with_gradients(lambda q, k, v: favor.read(q, favor.summarise(k, v, projection), projection), q[:, :, :9], k, v),
        with_gradients(lambda *x: favor.quadratic(*x, projection, causal=False), q[:, :, :9], k, v),
    )


def test_many_features_approach_softmax_attention():
    q, k, v, _ = inputs(30)
    exact = F.scaled_dot_product_attention(0.6 * q, 0.6 * k, v, is_causal=True)
    few, many = (favor.causal(0.6 * q, 0.6 * k, v, favor.draw_projection(n, 6, 0)) - exact for n in (60, 12_000))
    assert many.abs().mean() < 0.01 < few.abs().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("position", [1, 63, 64, 100])
def test_a_later_token_never_changes_an_earlier_output(position, dtype):
    q, k, v, projection = inputs(130, dtype=dtype)
    before = favor.causal(q, k, v, projection)
    # A huge key, and the key that makes a feature as large as it can be.
    for key in (1e4 * k[:, :, position], projection[0] * 6**0.25):
        changed = [x.clone() for x in (q, k, v)]
        changed[0][:, :, position:], changed[1][:, :, position], changed[2][:, :, position:] = 50, key, 1e4
        after = favor.causal(*changed, projection)
        assert torch.equal(after[:, :, :position], before[:, :, :position])
        assert after.isfinite().all() and not torch.equal(after[:, :, position], before[:, :, position])


@given(runs=st.lists(st.integers(1, 40), min_size=1, max_size=6))
def test_recurrent_equals_parallel(runs):
    q, k, v, projection = inputs(sum(runs))
    summary = favor.empty_summary(*v.shape[:2], projection)
    parts = zip(*(x.split(runs, dim=2) for x in (q, k, v)), strict=True)
    assert_close(
        torch.cat([favor.extend(*x, projection, summary) for x in parts], 2), favor.causal(q, k, v, projection)
    )
    assert_close(summary, favor.summarise(k, v, projection))


def test_bf16_holds_at_the_papers_length():
    q, k, v = torch.randn(3, 1, 1, 14_742, 64, generator=torch.Generator().manual_seed(0))
    projection = favor.draw_projection(256, 64, 0)
    exact = favor.causal(q.double(), k.double(), v.double() + 1, projection)
    rough = favor.causal(q.bfloat16(), k.bfloat16(), v.bfloat16() + 1, projection)
    assert (rough - exact).abs().mean() < 0.01


def test_features_are_orthogonal_in_blocks():
    products = (projection := favor.draw_projection(20, 8, 3))[8:16] @ projection[8:16].T
    assert_close(products, products.diag().diag(), atol=1e-5, rtol=0)


def test_huge_queries_and_keys_give_finite_gradients():
    q, k, v, projection = inputs(70, dtype=torch.float32)
    assert all(x.isfinite().all() for x in with_gradients(lambda *x: favor.causal(*x, projection), 30 * q, 30 * k, v))
