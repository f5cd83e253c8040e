import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from dist_ad.bench.workloads import task_of
from dist_ad.data.order import Draw
from dist_ad.imaging.volume import Volume
from dist_ad.pet.detectors.baselines.predictor import Moments
from dist_ad.pet.detectors.performer.scoring import refine_edges, surprise, weighed
from dist_ad.pet.lesions import match
from dist_ad.pet.settings import Growing
from dist_ad.pet.space.atlas import Atlas
from tests.support import tiny_job

SHAPE, ORGAN, MUSCLE = (12, 12, 12), (2, 2, 2), (8, 8, 8)


@pytest.fixture
def volumes():
    """The organ is lit in a quarter of the scans, and one scan has a lesion in the muscle."""
    volumes = np.random.default_rng(0).uniform(0.9, 1.1, (41, *SHAPE))
    volumes[::4, *ORGAN], volumes[1, *MUSCLE] = 6, 6
    return volumes


def test_the_atlas_holds_numpys_quantiles_and_the_z_score_its_moments(volumes):
    (atlas := Atlas(SHAPE)).learn(list(volumes))
    median, upper = np.quantile(volumes, [0.5, 0.95], axis=0)
    np.testing.assert_allclose([atlas.median.numpy(), atlas.spread.numpy()], [median, upper - median], atol=5e-3)
    (moments := Moments(SHAPE)).learn(torch.from_numpy(volumes))
    np.testing.assert_allclose(
        [moments.mean.numpy(), moments.deviation.numpy()], [volumes.mean(0), volumes.std(0)], rtol=1e-5
    )


@pytest.mark.parametrize("scale", [0.6, 1, 1.8])
@pytest.mark.parametrize("covered", [12, 9])
def test_uptake_counts_only_where_it_is_rare_whatever_the_scans_level_and_coverage(volumes, scale, covered):
    (atlas := Atlas(SHAPE)).learn(list(volumes))
    scan = torch.ones(SHAPE)
    scan[ORGAN], scan[MUSCLE], scan[covered:], scan[:, covered:] = 6, 6, 0, 0
    excess = atlas(scale * scan)
    assert excess[MUSCLE] > 10 and (excess > 1.2).sum() == 1
    assert not atlas(torch.zeros(SHAPE)).any()


def test_edge_refinement_ranks_a_faint_lesion_above_a_bright_ones_skirt():
    x = torch.arange(40.0)[:, None, None]
    excess = 12 * (-((x - 10) ** 2) / 6).exp() + 2 * (-((x - 30) ** 2) / 6).exp()
    refined = refine_edges(3 * excess, excess, (3, 0, 0), Growing(peak="voxel"))[:, 0, 0]
    assert excess[13] > excess[30] and refined[13] < refined[30] / 2
    assert_close(refined[[10, 30]], torch.tensor([36.0, 6.0]), rtol=1e-3, atol=0)


@pytest.mark.parametrize("stride", [2, 4, 8])
def test_a_voxels_surprise_is_the_highest_within_half_a_token(stride):
    probabilities = torch.rand(3, 7, 5)
    in_voxels = np.kron(-probabilities.log().numpy(), np.ones((stride,) * 3, np.float32))
    np.testing.assert_array_equal(
        surprise(probabilities, stride), ndimage.maximum_filter(in_voxels, stride + 1, mode="nearest")
    )


def test_no_evidence_makes_a_finding_of_uptake_that_is_not_raised():
    impossible = surprise(torch.zeros(1, 1, 1), 2)
    assert not weighed(torch.zeros(2, 2, 2), impossible, 1).any() and impossible.isfinite().all()


def test_suspect_tokens_do_not_reach_the_loss():
    task, (pet, ct) = task_of(tiny_job(), "performer"), torch.randint(16, (2, 1, 96))
    other, suspect = torch.cat([pet[:, :90], (pet[:, 90:] + 1) % 16], 1), (torch.arange(96) >= 90).long()[None]

    def losses(**more):
        return [task({"pet": tokens, "ct": ct, **more}, [Draw(0, 0)])["loss/total"].item() for tokens in (pet, other)]

    assert len(set(losses(suspect=suspect))) == 1 and len(set(losses())) == 2


def test_lesions_are_matched_by_any_overlap():
    truth, mask, suv = np.zeros((3, 20, 1, 1))
    truth[[1, 2, 4, 10]], mask[[2, 3, 4, 14, 15, 18]], suv[[2, 10], 0, 0] = 1, 1, (7, 3)
    lesions, false_positives = match(mask > 0, truth > 0, Volume(suv, np.diag([10, 10, 10, 1.0])))
    assert [tuple(row.values()) for row in lesions] == [(2, 7, 1), (1, 0, 1), (1, 3, 0)] and false_positives == 2
