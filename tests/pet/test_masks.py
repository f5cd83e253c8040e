"""Outlines of tumours that are large, necrotic or hot, and the two thresholds."""

import math

import numpy as np
import pytest

from dist_ad.evaluation.calibration import LADDER, by_dice
from dist_ad.evaluation.metrics import dice
from dist_ad.imaging.volume import Volume
from dist_ad.pet.calibration import calibrate
from dist_ad.pet.lesions import crossing, segment
from dist_ad.pet.modality import PET, PetPrediction
from dist_ad.pet.scan import Scan
from dist_ad.pet.settings import Calibration, Growing
from tests.support import tiny_job

AFFINE = np.diag([5.0, 5, 5, 1])
X, Y, Z = np.indices((40, 40, 40)) * 5.0 - 100
RADIUS = np.sqrt(X**2 + Y**2 + Z**2)
TUMOUR, HOT_SPOT = RADIUS < 45, np.sqrt((X - 35) ** 2 + Y**2 + Z**2) < 8


def mask_of(excess, score, **growing):
    return segment(score, 8, Volume(1 + excess, AFFINE), np.ones_like(excess), Growing(**growing))


@pytest.mark.parametrize("opening_mm", [0, 18])
def test_a_bulky_tumour_is_outlined_with_its_cold_core_and_beyond_its_hot_spot(opening_mm):
    rim = TUMOUR & (RADIUS > 22) & ~((np.hypot(X, Y) < opening_mm) & (Z > 0))
    excess, score = 5.0 * rim + 40 * HOT_SPOT, np.where(rim, 12, 5.0 * TUMOUR)
    assert dice(mask_of(excess, score), TUMOUR) > 0.98 > 0.1 > dice(mask_of(excess, score, whole_from_mm=None), TUMOUR)


def test_a_small_lesion_is_still_outlined_from_its_peak():
    excess = 10 * np.exp(-(RADIUS**2) / 200)
    np.testing.assert_array_equal(mask_of(excess, 12.0 * (RADIUS < 22), peak="voxel"), excess >= 4)


def test_a_weak_detection_grows_no_further_than_its_evidence():
    score = np.select([RADIUS < 1, RADIUS < 8], [8.1, 5], 1.0)
    np.testing.assert_array_equal(mask_of(1.0 * TUMOUR, score), RADIUS < 8)


@pytest.mark.parametrize(
    ("heights", "peak", "is_followed"),
    [((2, 14), 13, True), ((2, 14), 9, False), ((1, 6), 13, False), ((25, 36), 13, False)],
)
def test_only_a_sure_detection_is_followed_out_of_the_learned_heights_and_only_downwards(heights, peak, is_followed):
    log_odds = np.zeros((9, 9, 40))
    log_odds[4, 4, slice(*heights)] = peak
    followed = crossing(log_odds, slice(10, 30), 8)
    assert followed[log_odds > 0].all() if is_followed else not followed.any()


def example(score, label="normal"):
    scan, blob = Scan(Volume(1 + 4.0 * HOT_SPOT, AFFINE)), score * HOT_SPOT
    return label, scan, PetPrediction(score, blob, np.ones_like(blob), blob >= 0, 0, readings={"assessed": 1})


def test_a_scan_is_flagged_by_a_threshold_of_its_own_and_keeps_its_lesions_either_way():
    settings = tiny_job("method=default").model
    found = calibrate([example(float(score)) for score in range(1, 20)], Calibration(specificity=0.75), settings)
    assert (found["threshold"], found["scan_threshold"], found["calibration"]["specificity"]) == (8, 15, 0.75)
    recipe = found | {"model": {"settings": settings.model_dump()}}
    results = [PET.result(*example(score)[1:], recipe) for score in (7.0, 15.0, 15.1)]
    assert [(len(result.lesions), result.flagged) for result in results] == [(0, False), (1, False), (1, True)]


def test_without_labels_the_thresholds_are_odds():
    found = calibrate([example(30.0, "unknown")], Calibration(), tiny_job("method=default").model)
    assert (found["threshold"], found["scan_threshold"]) == (8, 8 + math.log(20))


@pytest.mark.parametrize(("next_dice", "tolerance", "rung"), [(0.795, 0.01, 21), (0.78, 0.01, 20), (0.795, 0, 20)])
def test_a_higher_threshold_is_taken_where_it_costs_next_to_nothing(next_dice, tolerance, rung):
    curve = np.zeros(len(LADDER))
    curve[19:22] = 0.79, 0.8, next_dice
    assert by_dice(curve, tolerance) == LADDER[rung]
