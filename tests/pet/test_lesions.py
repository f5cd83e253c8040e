import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import f1_score
from torch.testing import assert_close

from dist_ad.errors import UserError
from dist_ad.evaluation.calibration import LADDER
from dist_ad.imaging.volume import Volume
from dist_ad.networks.runtime import Device
from dist_ad.ops import kde
from dist_ad.pet.cohort import choose_rule
from dist_ad.pet.detectors.performer.scoring import score_samples
from dist_ad.pet.detectors.performer.settings import Score
from dist_ad.pet.lesions import MOST_DETECTIONS, as_peaks, dice_by_threshold, measure, segment
from dist_ad.pet.settings import Growing, Intensity

CPU = Device(torch.device("cpu"))


def test_the_figures_of_a_known_lesion():
    affine = np.array([[0, -2, 0, 100], [2, 0, 0, -50], [0, 0, 2.5, 10], [0, 0, 0, 1.0]])
    suv, mask = np.ones((30, 30, 30), np.float32), np.zeros((30, 30, 30), bool)
    mask[5:16, 10:21, 4:13] = True
    suv[mask] = 20
    suv[10, 15, 8] = 120
    [row] = measure(mask, Volume(suv, affine), suv)
    assert (row["suv_max"], row["x_mm"], row["y_mm"], row["z_mm"]) == (120, 70, -30, 30)
    assert row["volume_ml"] == pytest.approx(11 * 11 * 9 * 0.01)
    assert row["tlg"] == pytest.approx(suv[mask].sum() * 0.01, abs=1e-3)
    assert row["suv_mean"] == pytest.approx(20 + 100 / 1089, abs=1e-3)
    # The hot voxel is a hundredth of the 1 ml sphere.
    assert row["suv_peak"] == pytest.approx(21, abs=0.02)


def test_growing_on_the_excess_stays_out_of_a_hot_neighbour():
    healed = np.ones((40, 1, 1), np.float32)
    healed[13:] = 8
    suv, score = healed.copy(), np.zeros_like(healed)
    suv[8:13, 0, 0] += [1, 3, 6, 3, 2.5]
    score[9:12, 0, 0] = [3, 9, 3]

    def grown(**settings):
        return np.flatnonzero(
            segment(score, 5, Volume(suv, np.diag([5, 5, 5, 1.0])), healed, Growing(peak="voxel", **settings))
        )

    assert grown(basis="none").tolist() == [10]
    assert grown(basis="excess").tolist() == [9, 10, 11]
    assert grown(basis="excess", share_of_threshold=0).tolist() == [9, 10, 11, 12]
    assert grown(basis="suv", share_of_threshold=0, reach_mm=30).tolist() == list(range(9, 17))


@pytest.mark.parametrize("spacing_mm", [(6, 6, 6), (4, 4, 5), (2, 2, 3)])
def test_the_interpolated_peak_outlines_a_gaussians_true_volume_at_any_voxel_size(spacing_mm):
    sigma_mm, rng, volumes = 6.5, np.random.default_rng(0), {"voxel": [], "interpolated": []}
    for _ in range(40):
        edges = [(np.arange(-10, 11) + rng.random()) * side for side in spacing_mm]
        x, y, z = np.ix_(*[np.diff(stats.norm.cdf(along, scale=sigma_mm)) for along in edges])
        suv = Volume(x * y * z, np.diag([*spacing_mm, 1.0]))
        for peak, found in volumes.items():
            growing = Growing(peak=peak, share_of_threshold=0)
            mask = segment(suv.voxels, 0.9 * suv.voxels.max(), suv, 0 * suv.voxels, growing)
            found.append(mask.sum() * suv.grid.voxel_ml)
    true_ml = 4 / 3 * np.pi * (sigma_mm * np.sqrt(-2 * np.log(0.4))) ** 3 / 1000
    error = {peak: abs(np.mean(found) / true_ml - 1) for peak, found in volumes.items()}
    assert error["interpolated"] < min(0.06, error["voxel"] / 2)


@given(st.integers(0, 10**6), st.floats(0.05, 0.95), st.tuples(*[st.integers(1, 6)] * 3))
def test_a_detection_never_grows_into_nothing(seed, share, shape):
    suv, healed, score = np.random.default_rng(seed).exponential(size=(3, *shape)) ** 3
    growing = Growing(peak="interpolated", share_of_peak=share)
    assert segment(score, 0.99 * score.max(), Volume(suv, np.eye(4)), healed, growing).any()
    assert_close(as_peaks(torch.from_numpy(suv), growing).numpy(), as_peaks(suv, growing))


def test_an_ungrown_maps_dice_is_scikit_learns_however_speckled():
    score, truth = np.zeros((30, 30, 10), np.float32), np.zeros((30, 30, 10), bool)
    score[::2, ::2, ::2], score[:10, :10, :5], truth[:10, :10] = 9, 3, True
    assert np.count_nonzero(score == 9) > MOST_DETECTIONS
    found = dice_by_threshold(score, Volume(score, np.eye(4)), score, Growing(basis="none"), truth)
    assert found[::8] == pytest.approx([f1_score(truth.ravel(), score.ravel() > level) for level in LADDER[::8]])


@pytest.mark.parametrize("kind", ["tail", "kde", "residual"])
def test_scoring_in_blocks_changes_nothing_and_only_raised_uptake_counts(kind, monkeypatch):
    torch.manual_seed(0)
    arguments = (0.3 + 0.1 * torch.rand(6, 2, 210)).half(), 5 * torch.rand(5, 6, 7), Score(kind=kind), Intensity(), CPU
    score, healed = score_samples(*arguments)
    monkeypatch.setitem(kde.BLOCK_VALUES, "cpu", 12 * 11)
    assert_close(score_samples(*arguments), (score, healed))
    assert torch.equal(score > 0, arguments[1] > healed)


def test_uptake_above_the_ceiling_counts_in_cold_tissue_but_not_in_a_bladder():
    samples = torch.tensor([0.2, 0.2, 1, 1]).expand(4, 2, 4)
    score, _ = score_samples(samples, torch.tensor([20.0, 40, 20, 40]), Score(), Intensity(), CPU)
    assert score[1] > score[0] > 20 and score[3] < 2


def test_the_calibration_rule_follows_what_is_known():
    assert choose_rule("auto", ["unknown", "normal", "lesions"]) == "masks"
    assert choose_rule("auto", ["unknown", "normal"]) == "normal"
    assert choose_rule("auto", ["unknown"]) == "unlabelled"
    with pytest.raises(UserError, match="known to be normal"):
        choose_rule("normal", ["lesions"])
