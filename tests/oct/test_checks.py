"""Only one upright B-scan with a visible retina passes the checks."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from dist_ad.bench.oct_pictures import CAPTION, SPOILED, other_pictures
from dist_ad.evaluation.competence import learn, reason
from dist_ad.oct.anatomy.cutout import cut_out
from dist_ad.oct.anatomy.roi import shrink
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.scan import BScan
from dist_ad.pipeline.shard import find_cases
from tests.support import shared

PHANTOMS = [phantom(seed, seed % 2 == 1)[0] for seed in range(12)]

#: A white border that is dimmed with its scan would be no scanner's.
BORDERLESS = [pixels for pixels in PHANTOMS if pixels[0].max() < 255]


def readings(pixels):
    return cut_out(BScan(np.array(pixels))).readings()


def learned_from(scans):
    return learn(OCT.checks, [readings(pixels) for pixels in scans])


def doubts(pixels, limits):
    return reason(OCT.checks, readings(pixels), limits)


@pytest.fixture(scope="module", params=["fixed", "learned"])
def limits(request):
    return learned_from(PHANTOMS[:8:2] * 2) if request.param == "learned" else {}


def noisy(pixels):
    rng = np.random.default_rng(0)
    return (0.6 * pixels * rng.gamma(3, 1 / 3, pixels.shape) + rng.normal(30, 12, pixels.shape)).clip(0, 240)


def with_disc(pixels):
    """No layers, and a cup, over a sixth of the width."""
    tissue = np.arange(256)[:, None] - 130 - 50 * np.sin(np.linspace(0, np.pi, 64))
    disc = (20 + 130 * (tissue > 0) * np.exp(-abs(tissue) / 20)) * np.random.default_rng(0).gamma(40, 1 / 40, (256, 64))
    return np.hstack([pixels[:, :290], disc, pixels[:, 354:]])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(noisy, id="noisy"),
        pytest.param(lambda pixels: shrink(pixels, (96, 128)), id="small"),
        pytest.param(lambda pixels: pixels[:, 128:256], id="narrow"),
        pytest.param(lambda pixels: pixels[70:215], id="cropped"),
        pytest.param(lambda pixels: pixels // 4, id="dim"),
        pytest.param(with_disc, id="optic disc"),
    ],
)
def test_healthy_and_diseased_phantoms_pass(limits, change):
    scans = PHANTOMS + [change(pixels).astype(np.uint8) for pixels in BORDERLESS]
    assert [doubts(pixels, limits) for pixels in scans] == [""] * len(scans)


def test_a_site_of_faint_scans_teaches_its_own_limits():
    faint = [pixels // 14 for pixels in BORDERLESS * 2]
    limits = learned_from(faint)
    assert all(doubts(pixels, {}).startswith("Contrast:") and not doubts(pixels, limits) for pixels in faint)


def test_upside_down_scans_cannot_teach_that_they_are_right():
    turned = [pixels[::-1] for pixels in PHANTOMS]
    limits = learned_from(turned)
    assert all("Orientation:" in doubts(pixels, limits) for pixels in turned)


@pytest.mark.parametrize("form", ["upside down", "on its side", "several B-scans"])
def test_spoiled_scans_fail(limits, form):
    rng = np.random.default_rng(0)
    assert all(doubts(SPOILED[form](Image.fromarray(pixels), rng), limits) for pixels in PHANTOMS[:6])


def test_scans_side_by_side_are_counted():
    assert doubts(np.hstack(PHANTOMS[:3]), {}).startswith("Number: the picture holds 3 B-scans")


@pytest.mark.parametrize("variants", [2, pytest.param(24, marks=pytest.mark.slow)])
def test_pictures_of_other_things_fail(variants):
    both = {}, learned_from(PHANTOMS)
    found = [(name, readings(picture)) for name, picture in other_pictures(variants, np.random.default_rng(1))]
    assert [name for name, own in found for limits in both if not reason(OCT.checks, own, limits)] == []


def test_a_drawing_of_layers_has_no_grain():
    layers = np.repeat(np.array([0, 190, 110, 50, 220, 90, 60, 30, 0], np.uint8), [110, 5, 15, 12, 5, 12, 12, 12, 73])
    assert doubts(np.stack([np.roll(layers, column // 40) for column in range(384)], 1), {}).startswith("Texture:")


def test_writing_shows_its_paper():
    ImageDraw.Draw(page := Image.new("L", (400, 300))).text((0, 120), f"{CAPTION}\n{CAPTION[9:]}", 255, font_size=24)
    assert "as in writing" in doubts(page, {})


@pytest.mark.slow
def test_other_scanners_and_severe_disease_pass_under_limits_from_one_site():
    limits = learned_from(case.read().pixels for case in find_cases(OCT, shared("oct-dme/train"))[::6])
    cases = find_cases(OCT, shared("oct-cirrus/scans")) + find_cases(OCT, shared("oct-formats/kermany"))
    assert np.mean([bool(doubts(case.read().pixels, limits)) for case in cases]) <= 0.02
