"""A PET model turns away the scans that it cannot judge, and no others."""

import shutil

import numpy as np
import pytest

from dist_ad.api import load_model
from dist_ad.bench.pet_spoiling import SOUND, SPOILED
from dist_ad.files import read_json, write_json
from dist_ad.imaging.volume import Volume
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pet.scan import Scan
from dist_ad.pet.space.readings import of_images
from tests import dicom
from tests.support import TINY, dist_ad, read_csv

SCAN, OTHER = phantom(101, 10, with_lesions=True), phantom(102, 10, with_lesions=False)
#: The test that must name each fault, by a word of the fault's name.
TESTS = {"uptake": "Uptake:", "bed": "Gap:", "CT": "Fit of PET to CT:", "alone": ":", "": "Orientation:"}


@pytest.fixture(scope="module")
def folder(once):
    """A model of the Performer that has learned its limits, and nothing else."""
    sizes = [f"data.phantoms.{key}" for key in ("train=8", "val=2", "test=2", "spacing_mm=10")]
    return once("competent", lambda run: dist_ad("launch", *TINY, *sizes, f"run_dir={run}")) / "model"


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder, "sampling.sequences=2")


@pytest.mark.parametrize("name", SOUND)
def test_severe_disease_and_another_scanner_get_a_verdict(model, name):
    result = model.score(SOUND[name](SCAN, OTHER, np.random.default_rng(0)))
    assert (result.status, result.reason) == ("ok", "") and result.flagged in (True, False)


# All phantoms have nearly one outline.
@pytest.mark.parametrize("name", sorted(SPOILED.keys() - {"another patient's CT"}))
def test_a_spoiled_scan_gets_no_flag_and_its_test_is_named(model, name):
    result = model.score(SPOILED[name](SCAN, OTHER, np.random.default_rng(0)))
    assert (result.status, result.flagged) == ("unreliable", None) and result.map.any()
    assert next(test for word, test in TESTS.items() if word in name) in result.reason


def test_the_ct_of_a_patient_of_another_build_does_not_fit(model):
    narrow = np.full_like(SCAN.ct, -1000)
    narrow[5:-5] = SCAN.ct[np.linspace(0, len(narrow) - 1, len(narrow) - 10).round().astype(int)]
    assert "Fit of PET to CT:" in model.score(Scan(SCAN.suv, narrow)).reason


def test_noise_in_a_wide_field_of_air_is_not_taken_for_the_body():
    wide = np.pad(SCAN.image, ((30, 30), (30, 30), (0, 0)))
    wide += np.random.default_rng(0).exponential(0.01, wide.shape).astype(np.float32)
    usual, found = (of_images(Scan(Volume(own, SCAN.suv.affine)), False)["uptake"] for own in (SCAN.image, wide))
    assert found == pytest.approx(usual, rel=0.1)


def test_a_model_of_phantoms_does_not_judge_a_real_patient(model, real_dicom):
    assert model.score(real_dicom("cervix-pet-ct")).status == "unreliable"


def test_a_model_without_learned_limits_has_the_fixed_ones(folder, tmp_path):
    description = read_json((old := shutil.copytree(folder, tmp_path / "model")) / "model.json")
    del description["competence"]
    write_json(old / "model.json", description | {"format_version": 4})
    model, rng = load_model(old, "sampling.sequences=2"), np.random.default_rng(0)
    assert model.score(SCAN).status == "ok"
    for name in ("uptake times 3", "upside down", "CT 50 mm along the body", "a bed position empty in both"):
        assert model.score(SPOILED[name](SCAN, OTHER, rng)).status == "unreliable", name


def test_doubtful_files_do_not_read_as_normal_and_are_not_exported(folder, tmp_path):
    raw, out = tmp_path / "scans", tmp_path / "out"
    write_scan(raw / "identity", Scan(Volume(OTHER.image, np.eye(4)), OTHER.ct))
    write_scan(raw / "zero_to_one", Scan(Volume(OTHER.image / OTHER.image.max(), OTHER.suv.affine), OTHER.ct))
    faults = {"sound": {}, "1kg": {"PatientWeight": 1}, "15kg": {"PatientWeight": 15}}
    faults["no_wait"] = {"tracer": {"RadiopharmaceuticalStartTime": "120000"}}
    for number, (name, facts) in enumerate(faults.items()):
        study = {"PatientID": name, "StudyInstanceUID": f"1.2.{number}"}
        dicom.save(raw / name / "pet", dicom.slices(OTHER.suv, "PT", **study | facts))
        dicom.save(raw / name / "ct", dicom.slices(Volume(OTHER.ct, OTHER.suv.affine), "CT", **study))
    done = dist_ad("detect", folder, raw, out, "sampling.sequences=2", status=1)
    assert "(1 ok, 4 unreliable, 1 failed)" in done.stdout
    rows = {row["case"]: row for row in read_csv(out / "scores.csv")}
    assert [name for name, row in rows.items() if row["flagged"] or row["tumour_volume_ml"]] == ["sound"]
    assert "injection time" in rows["no_wait"]["reason"] and "Coverage:" in rows["identity"]["reason"]
    assert all("Uptake:" in rows[name]["reason"] for name in ("1kg", "15kg", "zero_to_one"))
    assert "15kg is unreliable, and is not exported" in dist_ad("export", out, raw, tmp_path / "seg").stderr
    assert [file.name for file in (tmp_path / "seg").iterdir()] == ["sound.dcm"]
