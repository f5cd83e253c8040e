import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_ad.data.order import global_batch, micro_batches


@given(samples=st.integers(1, 30), batch=st.integers(1, 9), seed=st.integers(0, 9))
def test_each_epoch_visits_each_sample_once(samples, batch, seed):
    draws = [draw for step in range(3 * samples) for draw in global_batch(seed, samples, batch, step)]
    for start in range(0, len(draws), samples):
        assert sorted(draw.index for draw in draws[start : start + samples]) == list(range(samples))
    assert len({draw.seed for draw in draws}) == len(draws)


def test_epochs_and_seeds_differ_in_order():
    orders = {tuple(draw.index for draw in global_batch(seed, 20, 20, step)) for seed in (0, 1) for step in (0, 1)}
    assert len(orders) == 4


@given(batch=st.integers(1, 12), ranks=st.integers(1, 8), most=st.none() | st.integers(1, 5))
def test_ranks_share_a_batch_exactly_and_stay_in_step(batch, ranks, most):
    whole = global_batch(0, 7, batch, 3)
    shares = [micro_batches(whole, rank, ranks, most) for rank in range(ranks)]
    draws = [draw for share in shares for part in share for draw in part]
    assert len({len(share) for share in shares}) == 1
    assert all(0 < len(part) <= (most or batch) for share in shares for part in share)
    assert sorted((draw for draw in draws if draw.weight), key=lambda draw: draw.slot) == whole
    assert sum(draw.weight for draw in draws) == pytest.approx(1)
