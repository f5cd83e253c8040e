"""What commit ad1a117 wrote, from the two tiny jobs on phantoms, still opens and gives the same results."""

import json

import numpy as np
import pytest

from dist_ad.config.layers import build
from dist_ad.launch.plan import Plan
from dist_ad.oct import detect as oct_detect
from dist_ad.oct import store as oct_store
from dist_ad.oct.detector import FeatureDetector
from dist_ad.oct.results import Results
from dist_ad.pet import detect as pet_detect
from dist_ad.pet import store as pet_store
from tests.support import maps

ARCHIVE = "release-0.2.0.tar.xz"


def test_the_registered_pet_model_gives_its_maps_again(old):
    pet_detect.detect(
        old / "pet/model", pet_store.find_cases(old / "pet/store"), old / "new", ["runtime.precision=fp32"]
    )
    [found], [expected] = (maps(old / name).values() for name in ("new", "pet/detections"))
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=1e-3)


def test_the_oct_store_is_whole_and_the_vqgan_gives_its_maps_again(old):
    assert oct_store.verify(old / "oct/store") == (6, {})
    tested = [entry for entry in oct_store.find_cases(old / "oct/store") if entry.split == "test"]
    new = oct_detect.detect(old / "oct/model", tested, old / "new", ["runtime.precision=fp32"])
    earlier = Results(old / "oct/detections")
    assert [row["score"] for row in new.all()] == pytest.approx([row["score"] for row in earlier.all()], rel=1e-4)
    for entry in tested:
        np.testing.assert_allclose(new.map(entry.name), earlier.map(entry.name), atol=1e-4)


def test_the_feature_detector_has_the_same_tensors(old):
    """Its weights are too large to keep here."""
    description = json.loads((old / "features.json").read_text())
    model = FeatureDetector(build(FeatureDetector.SETTINGS, FeatureDetector.settings_of(description)))
    assert {name: list(tensor.shape) for name, tensor in model.state_dict().items()} == description["shapes"]


@pytest.mark.parametrize("modality", ["pet", "oct"])
def test_the_plans_open(old, modality):
    assert "calibrate" in Plan.thaw(old / modality).runs[""].stages
