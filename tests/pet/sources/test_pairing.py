"""Another patient's CT, a class without a mask, and what `convert` does with a user's edits."""

import os

import numpy as np
import pytest

from dist_ad.errors import UserError
from dist_ad.files import digest, read_json, write_json
from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.pet.calibration import calibrate
from dist_ad.pet.modality import PET, PetPrediction
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pet.scan import Scan
from dist_ad.pet.settings import Calibration
from dist_ad.pet.sources.convert import convert
from dist_ad.pipeline.evaluate import evaluate
from dist_ad.pipeline.shard import find_cases
from tests import dicom
from tests.support import detect, discover, only, shard_pet, tiny_job

SCAN = phantom(2, 40, with_lesions=True)
APART = {"StudyInstanceUID": "1.9", "FrameOfReferenceUID": "1.8"}
NOBODY = {"PatientID": "ANONYMOUS", "PatientName": "Anonymous", "PatientBirthDate": ""}
UNDATED = dict.fromkeys(("StudyDate", "SeriesDate"), "19000101")
LATER = dict.fromkeys(("StudyDate", "SeriesDate"), "20250607")


@pytest.mark.parametrize(
    ("both", "ct", "in_a_folder", "in_a_manifest"),
    [
        ({}, APART, True, True),
        (UNDATED, APART, True, True),
        (NOBODY | UNDATED, {"StudyInstanceUID": "1.9"}, True, True),
        ({}, APART | LATER, False, True),
        ({}, APART | LATER | {"PatientID": "p2"}, False, "different ids"),
        ({}, {"PatientID": "p2"}, False, "different ids"),
        ({}, {"PatientBirthDate": "19620304"}, "different birth dates", "different birth dates"),
        (NOBODY | UNDATED, APART, "may be another patient's", True),
        (NOBODY, APART, "may be another patient's", True),
        ({"PatientID": "SUBJ"} | UNDATED, APART, "may be another patient's", True),
        (NOBODY | UNDATED, APART | {"PatientSex": "M"}, "different sexes", "different sexes"),
        (NOBODY, APART | LATER, False, "different dates"),
    ],
)
def test_a_ct_is_taken_or_left_or_refused_by_its_headers(tmp_path, both, ct, in_a_folder, in_a_manifest):
    dicom.save(tmp_path / "in/pet", dicom.slices(SCAN.suv, "PT", **both)[:1])
    dicom.save(tmp_path / "in/ct", dicom.slices(Volume(SCAN.ct[..., :1], SCAN.suv.affine), "CT", **both | ct))
    (tmp_path / "list.csv").write_text("image,ct\nin/pet,in/ct")
    for source, expected in (("in", in_a_folder), ("list.csv", in_a_manifest)):
        case = only(discover(tmp_path / source))
        if isinstance(expected, str):
            with pytest.raises(UserError, match=expected):
                case.read()
            assert "p2" not in case.problem and "1962" not in case.problem
        else:
            assert (case.problem, case.has_ct) == (None, expected)


def test_a_class_of_disease_is_a_label_through_stores_and_convert(tmp_path):
    folders = {"lymphoma/a": "lesions", "abnormal/b": "lesions", "controls/c": "normal", "d": "unknown"}
    for folder in folders:
        write_scan(tmp_path / "in" / folder, Scan(SCAN.suv))
    convert(tmp_path / "in", tmp_path / "converted", 1)
    for source in ("in", "converted"):
        shard_pet(tmp_path / source, store := tmp_path / f"{source}.store")
        labels = {case.name: case.label for case in find_cases(PET, store)}
        assert labels == {folder.replace("/", "_"): own for folder, own in folders.items()}


@pytest.mark.slow
def test_a_manifests_class_counts_in_the_figures_and_changes_nothing_that_is_trained_on(tiny_run, tmp_path):
    for seed in range(4):
        scan = phantom(seed, 25, with_lesions=seed < 2)
        write_scan(tmp_path / f"p{seed}", Scan(scan.suv, scan.ct))
    manifest, store, contents = tmp_path / "list.csv", tmp_path / "store", []
    for disease in ("unknown", "Non-Hodgkin lymphoma NOS"):
        manifest.write_text(f"image,label\np0,{disease}\np1,{disease}\np2,normal\np3,pending")
        shard_pet(manifest, store)
        contents.append(PET.store(store).content_digest("p0"))
    cases = find_cases(PET, store)
    assert [case.label for case in cases] == ["lesions", "lesions", "normal", "unknown"] and contents[0] == contents[1]
    metrics = evaluate(PET, detect(tiny_run / "model", cases[:3], tmp_path / "out"), cases)
    assert (metrics["scans_with_lesions"], metrics["scans_without_lesions"]) == (2, 1) and metrics["auroc"] is not None


def test_calibration_by_masks_needs_a_mask(tmp_path):
    everywhere = np.ones(SCAN.mask.shape, bool)
    prediction = PetPrediction(1.0, SCAN.suv.voxels, SCAN.suv.voxels, everywhere, 0.0)
    for labels, rule in ((["lesions"], "unlabelled"), (["lesions", "normal"], "normal")):
        examples = [(label, Scan(SCAN.suv), prediction) for label in labels]
        assert calibrate(examples, Calibration(), tiny_job().model)["calibration"]["rule"] == rule
    for seed, split in enumerate(("train", "val")):
        write_scan(tmp_path / f"in/{split}/lymphoma/p{seed}", Scan(phantom(seed, 40, True).suv))
    shard_pet(tmp_path / "in", tmp_path / "store")
    with pytest.raises(UserError, match="with a lesion in its mask"):
        tiny_job("calibration.rule=masks").cohort.divide(find_cases(PET, tmp_path / "store"))


def test_convert_keeps_an_edited_mask_in_force_until_its_scan_changes_and_then_sets_it_aside(tmp_path):
    source, out, drawn = tmp_path / "in", tmp_path / "out", Volume(~SCAN.mask, SCAN.suv.affine)
    write_scan(source / "a", SCAN)
    convert(source, out, 1)
    write_nifti(out / "a/SEG.nii.gz", drawn)
    for _ in range(2):
        os.utime(source / "a/SEG.nii.gz")
        convert(source, out, 1)
        np.testing.assert_array_equal(read_nifti(out / "a/SEG.nii.gz").voxels, drawn.voxels)
    for mask in (SCAN.mask & False, SCAN.mask):
        write_scan(source / "a", Scan(SCAN.suv, SCAN.ct, mask))
        convert(source, out, 1)
        np.testing.assert_array_equal(read_nifti(out / "a/SEG.nii.gz").voxels, mask)
    np.testing.assert_array_equal(read_nifti(only(out.glob(".outdated/*/SEG.nii.gz"))).voxels, drawn.voxels)


def test_convert_writes_no_guessable_key_and_leaves_an_edited_note(tmp_path):
    write_scan(tmp_path / "in/a", SCAN)
    convert(tmp_path / "in", tmp_path / "out", 1)
    note = tmp_path / "out/a/conversion.json"
    assert digest("a") not in note.read_text()
    write_json(note, read_json(note) | {"split": "test"})
    convert(tmp_path / "in", tmp_path / "out", 1)
    assert only(discover(tmp_path / "out")).split == "test"
