import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn import metrics as sk
from sklearn.metrics import average_precision_score, f1_score

from dist_ad.evaluation.calibration import block_peaks, by_robust_tail, by_specificity, by_youden
from dist_ad.evaluation.intervals import auroc_interval
from dist_ad.evaluation.metrics import PooledPrecision, auroc, dice


@given(seed=st.integers(0, 99), decimals=st.sampled_from([0, 6]))
def test_pooled_precision_and_dice_equal_scikit_learn(seed, decimals):
    rng = np.random.default_rng(seed)
    truth = rng.random((3, 20, 30)) < 0.1
    scores = (rng.exponential(2, truth.shape) + 3 * truth).round(decimals).astype(np.float32)
    pooled = PooledPrecision()
    for own_scores, own_truth in zip(scores, truth, strict=True):
        pooled.add(own_scores.T, own_truth.T)
    assert pooled.value() == pytest.approx(average_precision_score(truth.ravel(), scores.ravel()), abs=1e-3)
    assert dice(scores > 4, truth) == pytest.approx(f1_score(truth.ravel(), scores.ravel() > 4))


def test_the_threshold_from_normal_scans_keeps_its_specificity():
    rng = np.random.default_rng(0)
    # For uniform scores, a threshold is its own specificity.
    assert np.mean([by_specificity(rng.random(19), 0.8) for _ in range(2000)]) == pytest.approx(0.8, abs=0.01)


#: The peak of a normal block. It is of the family that the robust threshold fits.
PEAKS = stats.invweibull(5, loc=-1, scale=2)


def test_the_robust_threshold_is_the_level_that_normal_tissue_passes_once_in_two_scans():
    clean = PEAKS.rvs((40, 300), random_state=0)
    threshold = by_robust_tail(clean)
    assert threshold == pytest.approx(PEAKS.isf(1 / 600), rel=0.1)
    assert by_robust_tail(np.pad(clean, [(0, 0), (0, 400)])) == threshold


@pytest.mark.parametrize(("lesions", "rise"), [(0, 0), (3, 0.14), (5, 0.28), (12, 1.66)])
@pytest.mark.parametrize("brightness", [50, 5000])
def test_lesions_raise_the_robust_threshold_by_their_number_alone_as_theory_says(lesions, rise, brightness):
    """In `lesions` of each scan's 300 blocks. The other peaks are evenly spaced quantiles, so chance has no part."""
    count = 40 * (300 - lesions)
    normal = PEAKS.ppf((np.arange(count) + 0.5) / count).reshape(40, -1)
    threshold = by_robust_tail(np.pad(normal, [(0, 0), (0, lesions)], constant_values=brightness))

    # The lesions lie above both levels, so quantile p of all peaks is quantile p / (1 - fraction) of normal ones.
    levels = np.array([0.75, 0.95])
    quantiles = PEAKS.ppf(levels / (1 - lesions / 300))
    fit = optimize.root(lambda x: stats.invweibull.ppf(levels, x[0], -1, x[1]) - quantiles, [5, 2]).x
    expected = stats.invweibull.isf(1 / 600, fit[0], -1, fit[1])
    assert threshold == pytest.approx(expected, rel=0.005)
    assert expected / PEAKS.isf(1 / 600) - 1 == pytest.approx(rise, abs=0.005)


def test_block_peaks_leave_out_what_is_not_body():
    scores = np.arange(4 * 2 * 2).reshape(4, 2, 2)
    assert block_peaks(scores, scores < 9, [2, 2, 2]).tolist() == [7]


@given(st.integers(0, 10_000))
def test_auroc_youden_and_best_dice_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth = np.arange(40) % 3 == 0
    scores = rng.integers(1, 9, 40) + truth * rng.integers(3, size=40).astype(np.float32)
    assert auroc(scores, truth.tolist()) == pytest.approx(sk.roc_auc_score(truth, scores))
    false_rate, true_rate, _ = sk.roc_curve(truth, scores)
    flagged = scores > by_youden(scores[~truth], scores[truth])
    assert flagged[truth].mean() - flagged[~truth].mean() == pytest.approx((true_rate - false_rate).max())
    (pixels := PooledPrecision()).add(scores, truth)
    best, threshold = pixels.best_dice()
    assert best == pytest.approx(max(sk.f1_score(truth, scores >= level) for level in set(scores)))
    assert best == pytest.approx(sk.f1_score(truth, scores >= threshold))


def test_the_interval_is_scipys_and_copies_of_a_patients_scan_do_not_narrow_it():
    truth = np.arange(60) % 2 == 0
    scores, patients = np.random.default_rng(0).normal(truth), [f"{n:02d}" for n in range(60)]
    ours = auroc_interval(scores, truth.tolist(), patients)
    theirs = stats.bootstrap(
        (truth, scores), sk.roc_auc_score, paired=True, n_resamples=600, method="percentile", rng=0
    )
    assert ours == pytest.approx(list(theirs.confidence_interval), abs=0.025)
    assert auroc_interval(np.tile(scores, 5), truth.tolist() * 5, patients * 5) == pytest.approx(ours)
