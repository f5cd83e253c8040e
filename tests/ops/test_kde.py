import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_expit, logsumexp
from sklearn.neighbors import KernelDensity

from dist_ad.ops.kde import DENSITY_FLOOR, KERNEL_PEAKS, kde_score, tail_score


@pytest.mark.parametrize("kernel", KERNEL_PEAKS)
@given(count=st.integers(2, 240), epsilon=st.sampled_from([0.025, 0.05, 0.1]), seed=st.integers(0, 99))
def test_kde_equals_scikit_learn(kernel, count, epsilon, seed):
    rng = np.random.default_rng(seed)
    samples, observed = rng.beta(2, 5, (count, 5)), rng.random(5)
    expected = []
    for column, value in zip(samples.T, observed, strict=True):
        bandwidth = 1.06 * column.std(ddof=1) * count**-0.2 + epsilon
        # In one leaf, scikit-learn sums every term; its tree's bounds leave rounding noise in the far tail.
        density = KernelDensity(kernel=kernel, bandwidth=bandwidth, leaf_size=count, breadth_first=False)
        expected.append(-density.fit(column[:, None]).score_samples([[value]])[0])
    expected = np.where(np.isinf(expected), -math.log(DENSITY_FLOOR), expected)
    ours = kde_score(torch.tensor(samples), torch.tensor(observed), kernel, epsilon)
    np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-6)


@given(seed=st.integers(0, 99))
def test_the_tail_score_equals_scipy_far_into_the_tail(seed):
    rng = np.random.default_rng(seed)
    samples, observed = rng.gamma(2, 1, (240, 6)), np.array([0, 1, 5, 15, 100, 2000.0])
    expected = math.log(240) - logsumexp(log_expit((samples - observed) / (0.2 + 0.15 * samples)), axis=0)
    ours = tail_score(torch.tensor(samples).float(), torch.tensor(observed).float(), 0.2, 0.15)
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)


def test_scores_have_no_cap():
    scores = kde_score(torch.zeros(9, 2), torch.tensor([100.0, 200.0]), "exponential", 0.05)
    np.testing.assert_allclose(scores, np.array([2000, 4000]) - math.log(10), rtol=1e-6)
