import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from dist_ad.evaluation.intervals import auroc_interval, paired_auroc, paired_t_test, precision_interval, ratio_interval
from dist_ad.evaluation.metrics import PooledPrecision

NAMES = [f"{n:02d}" for n in range(40)]


def bootstrap(statistic, count):
    return stats.bootstrap(
        [np.arange(count)], statistic, n_resamples=600, method="percentile", rng=0
    ).confidence_interval


def test_the_t_test_is_scipys_on_each_patients_mean():
    first, second = np.random.default_rng(0).random((2, 40, 2))
    found, test = (
        paired_t_test((first - second).ravel(), np.repeat(NAMES, 2)),
        stats.ttest_rel(first.mean(1), second.mean(1)),
    )
    assert found == pytest.approx(((first - second).mean(), *test.confidence_interval(), test.pvalue))
    assert paired_t_test([0, 0], ["a", "b"]).p == 1 and paired_t_test([1, 2], ["a", "a"]) is None


def test_a_ratios_interval_is_scipys_and_repeated_scans_do_not_narrow_it():
    totals = np.random.default_rng(0).integers(0, 5, 40)
    counts = np.random.default_rng(1).binomial(totals, 0.7)
    found = ratio_interval(counts, totals, NAMES)
    assert found == pytest.approx(bootstrap(lambda i: counts[i].sum() / totals[i].sum(), 40), abs=0.015)
    assert ratio_interval([*counts] * 3, [*totals] * 3, NAMES * 3) == pytest.approx(found)


def test_a_figure_that_rests_on_one_patient_has_no_interval():
    assert ratio_interval([1, 1, 0, 0], [1, 1, 0, 0], list("aabc")) is None
    pooled = PooledPrecision()
    for patient in "abc":
        pooled.add(np.arange(4.0), np.arange(4) == (2 if patient == "a" else 9), patient)
    assert pooled.value() and precision_interval(pooled) is None


def test_the_paired_auroc_keeps_the_pairs():
    rng, abnormal = np.random.default_rng(0), np.arange(40) % 2 == 0
    second = rng.normal(abnormal, 1)
    first = second + 0.3 * abnormal
    found = paired_auroc(first, second, abnormal, NAMES)
    assert found.value == pytest.approx(roc_auc_score(abnormal, first) - roc_auc_score(abnormal, second))
    assert found.low > 0 and found.p < 0.01 and paired_auroc(first, first, abnormal, NAMES) == (0, 0, 0, 1)


def test_average_precisions_interval_and_curve_are_scikit_learns():
    rng, pooled = np.random.default_rng(0), PooledPrecision()
    truth = rng.random((20, 100)) < 0.1
    scores = np.exp(rng.normal(truth * rng.uniform(0, 4, (20, 1)))).astype(np.float32)
    for name, own, labels in zip(NAMES, scores, truth, strict=False):
        pooled.add(own, labels, name)
    expected = bootstrap(lambda i: average_precision_score(truth[i].ravel(), scores[i].ravel()), 20)
    assert precision_interval(pooled) == pytest.approx(expected, abs=0.03)
    precisions, recalls, _ = precision_recall_curve(truth.ravel(), scores.ravel())
    for recall, precision in pooled.curve(10):
        assert precision == pytest.approx(precisions[np.isclose(recalls, recall, atol=1e-4)].max(), abs=0.01)


@pytest.mark.parametrize("hits", [0, 1, 5, 9, 10])
def test_a_proportions_interval_is_exact_and_counts_patients(hits):
    found, patients = (np.arange(10) < hits).astype(int), list("abcdefghij")
    expected = list(stats.binomtest(hits, 10).proportion_ci())
    assert ratio_interval(found, [1] * 10, patients, "proportion") == pytest.approx(expected)
    assert ratio_interval(np.tile(found, 7), [1] * 70, patients * 7, "proportion") == pytest.approx(expected)


def test_no_figure_at_an_end_of_its_range_is_certain():
    patients, all_of_ten = list("abcdefghij"), list(stats.binomtest(10, 10).proportion_ci())
    assert ratio_interval([1] * 10, [1] * 10, patients) == pytest.approx(all_of_ten)
    assert ratio_interval([0] * 10, [1] * 10, patients, "rate") == pytest.approx([0, stats.chi2.ppf(0.975, 2) / 20])
    assert auroc_interval(range(25), [False] * 15 + [True] * 10, list(map(str, range(25)))) == pytest.approx(all_of_ten)
