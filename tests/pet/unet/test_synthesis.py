"""Made-up lesions, and the network that learns from them."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dist_ad.pet.detectors.unet.features import INPUTS
from dist_ad.pet.detectors.unet.network import Unet
from dist_ad.pet.detectors.unet.predictor import healed
from dist_ad.pet.detectors.unet.settings import UnetNetwork
from dist_ad.pet.detectors.unet.synthesis import add_lesions, make_lesion, smooth_noise
from dist_ad.pet.phantoms import phantom


@given(st.integers(0, 1000), st.sampled_from([10, 16, 25]), st.booleans())
def test_lesions_follow_their_seed_stay_in_the_body_and_raise_its_uptake(seed, spacing_mm, with_ct):
    scan, drawn = phantom(0, spacing_mm, with_lesions=False), []
    for _ in range(2):
        suv, ct = scan.image.copy(), scan.ct.astype(np.float32) if with_ct else None
        drawn.append((suv, add_lesions(np.random.default_rng(seed), suv, ct, np.full(3, spacing_mm), 8)))
    np.testing.assert_array_equal(*drawn)
    (suv, outlines), air = drawn[0], scan.image < 0.05
    assert outlines.any() and not outlines[air].any() and np.array_equal(suv[air], scan.image[air])
    assert np.isfinite(suv).all() and suv.min() >= 0 and suv[outlines].mean() > scan.image[outlines].mean()


def test_a_crop_of_air_gets_none():
    assert not add_lesions(np.random.default_rng(0), np.zeros((8, 8, 8), np.float32), None, np.full(3, 6), 5).any()


def test_they_range_from_under_a_millilitre_to_bulky_and_some_are_cold_inside():
    rng = np.random.default_rng(0)
    lesions = [make_lesion(rng, np.full(3, 6.0), 7) for _ in range(300)]
    volumes_ml = [lesion.outline.sum() * 0.216 for lesion in lesions]
    assert min(volumes_ml) < 1 and 3 < np.median(volumes_ml) < 15 and max(volumes_ml) > 400
    cores = ((own.suv, ndimage.binary_erosion(own.outline, iterations=3)) for own in lesions)
    assert sum(core.any() and suv[core].min() < 0.2 * suv.max() for suv, core in cores) > 3


def test_smooth_noise_has_unit_variance():
    assert abs(smooth_noise(np.random.default_rng(0), [np.arange(60) * 5.0] * 3, 12).std() - 1) < 0.05


@torch.no_grad()
def test_a_voxels_answer_does_not_depend_on_the_size_of_the_scan():
    network, features = Unet(UnetNetwork(widths=(4, 8), residual_blocks=1)), torch.randn(1, 41, 9, 7, INPUTS)
    whole, part = torch.stack(network(features)), torch.stack(network(features[:, :30]))
    assert whole.shape == (2, 1, 41, 9, 7)
    torch.testing.assert_close(whole[:, :, :12], part[:, :, :12])


def test_only_what_lies_near_a_likely_lesion_is_healed():
    suv, logits = torch.full((9, 1, 1), 5.0), torch.full((9, 1, 1), -9.0)
    logits[4] = 0
    found = healed(suv, logits, torch.ones_like(suv).log1p(), (6, 6, 6))
    torch.testing.assert_close(found.flatten(), torch.tensor([5.0, 5, 1, 1, 1, 1, 1, 5, 5]))
