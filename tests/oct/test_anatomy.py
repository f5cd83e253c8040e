import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, signal
from skimage.filters import threshold_otsu

from dist_ad.errors import UserError
from dist_ad.evaluation.metrics import dice
from dist_ad.oct.anatomy.retina import ABOVE, DEPTH_ROWS, THICKNESS, best_path, find_retina
from dist_ad.oct.anatomy.roi import gabor_roi, resize, white_border, without_border
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.synthesis.perturb import perturb
from dist_ad.oct.synthesis.scanners import degrade, reframe
from dist_ad.pipeline.shard import find_cases
from tests.support import shared


def retina_of(pixels):
    retina = find_retina(pixels)
    return retina.to_scan(retina.inside.astype(np.float32), pixels.shape) > 0.5


@given(st.integers(0, 10_000))
def test_the_best_path_is_the_best_of_all(seed):
    reward = np.random.default_rng(seed).random((4, 5), np.float32)
    paths = np.stack(np.meshgrid(*[range(4)] * 5), -1).reshape(-1, 5)
    paths = paths[abs(np.diff(paths)).max(1) <= 2]
    totals = reward[paths, range(5)].sum(1) - 0.1 * (np.diff(paths) ** 2).sum(1)
    assert best_path(reward, 2, 0.1).tolist() == paths[totals.argmax()].tolist()


def test_a_border_is_filled_and_a_saturated_layer_that_reaches_the_edge_is_not():
    pixels = np.full((200, 300), 20, np.uint8)
    pixels[:15], pixels[100:103], pixels[150:170, 50:90] = 255, 255, 255
    image, border = without_border(pixels)
    assert border[:15].all() and not border[20:].any()
    np.testing.assert_allclose(image[:20], 20 / 255)


@given(st.integers(0, 10_000))
def test_the_roi_and_the_retina_hold_dark_fluid_and_little_background(seed):
    pixels, lesions = phantom(seed, True)
    fluid = lesions & (pixels < 40)
    for region, most in ((gabor_roi(without_border(pixels)[0]), 0.4), (retina_of(pixels), 0.25)):
        assert region[fluid].sum() >= 0.95 * fluid.sum() and region.mean() < most and not region[:40].any()


@given(st.integers(0, 10_000), st.floats(0.8, 2.5), st.floats(0.7, 2), st.floats(-8, 8))
def test_the_same_retina_is_found_at_another_size_tilt_and_contrast(seed, taller, wider, angle):
    pixels, _ = phantom(seed, False)
    shape = round(256 * taller), round(384 * wider)

    def changed(values, fill):
        return np.array(Image.fromarray(resize(values, shape).astype(np.uint8)).rotate(angle, fillcolor=fill))

    other = changed(np.where(white_border(pixels), 255, 30 + 0.6 * pixels), 255)
    assert dice(retina_of(other), changed(255.0 * retina_of(pixels), 0) > 127) > 0.85


@pytest.mark.parametrize("rows", [slice(70, 210), slice(None)])
def test_a_cropped_or_a_deep_scan_is_brought_to_the_usual_thickness(rows):
    pixels = phantom(3, False)[0]
    other = pixels[rows] if rows.start else np.pad(pixels, ((0, 300), (0, 0)), constant_values=20)
    thicknesses = [np.median(find_retina(x).inside.sum(0)) for x in (pixels, other)]
    assert 0.75 < thicknesses[1] / thicknesses[0] < 1.3


def first_tissue_rows(pixels):
    """Where each column first passes Otsu's threshold, on two scales of grey.

    A dim inner retina misleads the first, and a hazy vitreous the second.
    """
    smooth = ndimage.gaussian_filter(without_border(pixels)[0], (1.5 * len(pixels) / DEPTH_ROWS, 4))
    return np.array([(grey > threshold_otsu(grey)).argmax(0) for grey in (smooth, np.sqrt(smooth))])


def test_real_retinas_reach_from_the_first_tissue_to_the_brightest_band_which_comes_out_flat():
    normal = [e for name in ("oct-formats/kermany/NORMAL", "oct-dme/val/NORMAL") for e in find_cases(OCT, shared(name))]
    for entry in normal:
        retina = find_retina(pixels := entry.read().pixels)
        # Any of the outer bands may be the brightest. At half its height they are one band, the epithelium included.
        profile = np.median(retina.image, 1)
        _, _, [top], [bottom] = signal.peak_widths(profile, [profile.argmax()])
        assert top < ABOVE < bottom and bottom - top < THICKNESS / 2, entry.name
        # Three of the frame's rows are two standard deviations of the smoothing.
        surface = (retina.to_scan(retina.inside.astype(np.float32), pixels.shape) > 0.5).argmax(0)
        assert np.median(abs(surface - first_tissue_rows(pixels)), 1).min() <= 3 * retina.scale, entry.name
        assert retina.scale == len(pixels) / DEPTH_ROWS, f"{entry.name} is healthy, and was rescaled"


@pytest.mark.parametrize("grey", [0, 90, 255])
def test_a_blank_image_is_refused(grey):
    with pytest.raises(UserError, match="no retina"):
        find_retina(np.full((64, 64), grey, np.uint8))


@pytest.fixture(scope="module")
def frames():
    retinas = [find_retina(phantom(seed, False)[0]) for seed in range(6)]
    return [torch.from_numpy(np.stack([getattr(r, name) for r in retinas]))[:, None] for name in ("image", "inside")]


@given(first=st.integers(0, 10_000))
def test_a_negative_depends_on_its_seed_alone_and_its_fluid_is_dark_and_inside(frames, first):
    def negatives(part):
        seeds = list(range(first, first + 6))[part]
        normal, inside = reframe(frames[0][part], frames[1][part], seeds, 160)
        negative = perturb(normal, inside, seeds, 0.95, deposits=True)
        return normal, negative, degrade(negative.image, negative.retina, seeds)

    (normal, negative, degraded), (*_, alone) = negatives(slice(6)), negatives(slice(4, 5))
    assert (degraded[4:5] - alone).abs().mean() < 1e-4
    assert negative.image.isfinite().all() and (negative.fluid <= negative.retina).all()
    assert (negative.image != normal).flatten(1).any(1).sum() >= 5
    if (fluid := negative.fluid > 0.9).sum() > 50:
        assert negative.image[fluid].mean() < 0.8 * negative.image[negative.retina > 0].mean()


def test_spared_scans_and_scans_without_a_retina_stay_as_they_are(frames):
    for inside, spare in ((frames[1], 1), (frames[1] & False, 0)):
        negative = perturb(frames[0], inside, range(6), 0.95, deposits=True, spare=spare)
        assert torch.equal(negative.image, frames[0]) and not (negative.fluid + negative.altered).any()
