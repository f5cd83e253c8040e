"""What commit ad1a117 wrote, from the two tiny jobs on phantoms, still opens and gives the same results."""

import json

import numpy as np
import pytest

from dist_ad.launch.plan import Plan
from dist_ad.oct.detectors.features.predictor import FeaturesPredictor
from dist_ad.oct.detectors.features.settings import FeaturesSettings
from dist_ad.oct.modality import OCT
from dist_ad.pet.modality import PET
from dist_ad.pipeline.shard import find_cases, verify
from tests.support import detect, maps

ARCHIVE = "release-0.2.0.tar.xz"


def test_the_registered_pet_model_gives_its_maps_again(old):
    # The archive keeps one of this store's four scans, which makes it an unfinished one.
    store = PET.store(old / "pet/store")
    detect(old / "pet/model", list(map(store.case, store.names())), old / "new", ["runtime.precision=fp32"])
    [found], [expected] = (maps(old / name).values() for name in ("new", "pet/detections"))
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=1e-3)


def test_the_oct_store_is_whole_and_the_vqgan_gives_its_maps_again(old):
    assert verify(OCT, old / "oct/store") == (6, {})
    tested = [entry for entry in find_cases(OCT, old / "oct/store") if entry.split == "test"]
    new = detect(old / "oct/model", tested, old / "new", ["runtime.precision=fp32"])
    earlier = OCT.results(old / "oct/detections")
    assert [row["score"] for row in new.all()] == pytest.approx([row["score"] for row in earlier.all()], rel=1e-4)
    for entry in tested:
        np.testing.assert_allclose(new.map(entry.name), earlier.map(entry.name), atol=1e-4)


def test_the_feature_detector_has_the_same_tensors(old):
    """Its weights are too large to keep here."""
    description = json.loads((old / "features.json").read_text())
    model = FeaturesPredictor(FeaturesSettings(**description["settings"]))
    assert {name: list(tensor.shape) for name, tensor in model.state_dict().items()} == description["shapes"]


@pytest.mark.parametrize("modality", ["pet", "oct"])
def test_the_plans_open(old, modality):
    assert "calibrate" in Plan.thaw(old / modality).runs[""].stages
