import random
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest

from dist_ad.errors import UserError
from dist_ad.imaging.nifti import read_nifti
from dist_ad.imaging.resample import resample
from dist_ad.imaging.volume import Volume
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pet.scan import Scan
from dist_ad.pipeline.shard import find_cases
from tests.support import discover, shard_pet

SCAN = phantom(0, 25, with_lesions=True)


def test_autopets_layout_gives_patients_splits_and_labels(tmp_path):
    for folder in ("Train/p1/a", "Train/p1/b", "Train/p2/a", "validation/NORMAL/p3", "test/=é <b>/a"):
        write_scan(tmp_path / folder, SCAN)
    (tmp_path / "Train/p2/a/SUV.nii.gz").rename(tmp_path / "Train/p2/a/suv.nii.gz")
    a, b, other, odd, normal = studies = discover(tmp_path)
    assert [study.split for study in studies] == ["train", "train", "train", "test", "val"]
    assert a.patient == b.patient != other.patient
    assert [study.label == "normal" for study in studies] == [False] * 4 + [True]
    assert (odd.name, normal.source) == ("test__é_b__a", str(tmp_path / "validation/NORMAL/p3/SUV.nii.gz"))
    np.testing.assert_array_equal(other.read().suv.voxels, SCAN.suv.voxels)


def test_a_split_counts_at_any_depth_and_a_patient_keeps_all_visits(tmp_path):
    for folder in ("train/sub-1/ses-1/pet", "train/sub-1/ses-2/pet", "test/sub-2/ses-1/pet"):
        write_scan(tmp_path / "cohort" / folder, SCAN)
    test, first, second = discover(tmp_path)
    assert (test.split, first.split) == ("test", "train") and first.patient == second.patient != test.patient
    [alone] = discover(tmp_path / "cohort/test")
    assert (alone.split, alone.patient) == ("test", test.patient)


def test_a_stored_scan_may_move_but_is_never_replaced_by_another(tmp_path):
    write_scan(tmp_path / "first/case", SCAN)
    shard_pet((tmp_path / "first"), tmp_path / "store")
    assert shard_pet(((tmp_path / "first").rename(tmp_path / "moved")), tmp_path / "store") == {}
    shutil.rmtree(tmp_path / "moved")
    write_scan(tmp_path / "second/case", phantom(1, 25, with_lesions=False))
    assert "another scan of this name" in shard_pet((tmp_path / "second"), tmp_path / "store")["case"]
    np.testing.assert_array_equal(PET.store(tmp_path / "store").scan("case").suv.voxels, SCAN.suv.voxels)


def test_a_store_gives_back_what_went_in_and_rewrites_only_what_changed(tmp_path):
    for name in "ab":
        write_scan(tmp_path / "raw" / name, SCAN)
    assert shard_pet((tmp_path / "raw"), tmp_path / "store") == {}
    inodes = [(tmp_path / "store" / name).stat().st_ino for name in "ab"]
    write_scan(tmp_path / "raw" / "b", Scan(SCAN.suv, SCAN.ct, np.zeros_like(SCAN.mask)))
    shard_pet((tmp_path / "raw"), tmp_path / "store")
    assert (tmp_path / "store/a").stat().st_ino == inodes[0]
    assert [PET.store(tmp_path / "store").case(name).label for name in "ab"] == ["lesions", "normal"]
    stored = find_cases(PET, tmp_path / "store")[0].read()
    for ours, theirs in ((stored.suv.voxels, SCAN.suv.voxels), (stored.ct, SCAN.ct), (stored.mask, SCAN.mask)):
        np.testing.assert_array_equal(ours, theirs)


def test_bad_cases_are_named_and_the_others_finish(tmp_path):
    raw, affine = tmp_path / "raw", SCAN.suv.affine
    for name in ("good", "cut", "no_pet", "four_d"):
        write_scan(raw / name, SCAN)
    write_scan(raw / "nan", Scan(Volume(SCAN.suv.voxels * np.nan, affine)))
    write_scan(raw / "bqml", Scan(Volume(SCAN.suv.voxels * 4000, affine)))
    write_scan(raw / "swapped", Scan(Volume(SCAN.ct, affine), SCAN.suv.voxels))
    (raw / "cut/SUV.nii.gz").write_bytes((raw / "good/SUV.nii.gz").read_bytes()[:900])
    (raw / "no_pet/SUV.nii.gz").unlink()
    nib.save(nib.Nifti1Image(np.ones((3, 3, 3, 2)), affine), raw / "four_d/SUV.nii.gz")
    failures = shard_pet((raw), tmp_path / "store")
    causes = {
        "cut": "whole NIfTI",
        "no_pet": "no SUV",
        "four_d": "3D",
        "nan": "NaN",
        "bqml": "Bq",
        "swapped": "swapped",
    }
    assert {case: cause in failures[case] for case, cause in causes.items()} == dict.fromkeys(failures, True)
    assert PET.store(tmp_path / "store").names() == ["good"]


@pytest.mark.parametrize(
    ("name", "factor", "has_ct"),
    [
        ("cervix-pet-ct", 2.55764e-4, True),
        ("sarcoma-whole-body", 2.42903e-4, False),
        ("nsclc-excerpt", 1.77393e-4, True),
    ],
)
def test_real_studies(real_dicom, name, factor, has_ct):
    [study] = discover(real_dicom(name))
    scan = study.read()
    assert scan.notes["suv_factor"] == pytest.approx(factor, rel=1e-5)
    assert (scan.ct is not None) == has_ct
    if name == "cervix-pet-ct":
        assert scan.suv.voxels.max() == pytest.approx(35.3, abs=0.05)
        assert (scan.ct[scan.suv.voxels > 1] > -300).mean() > 0.9


def test_dicom_lands_where_an_independent_conversion_does(real_dicom, tmp_path):
    root = real_dicom("sarcoma-crops")
    files = sorted((root / "dicom/STS_019").rglob("*.dcm"))
    random.Random(0).shuffle(files)
    for number, file in enumerate(files):
        shutil.copyfile(file, tmp_path / str(number))
    [study] = discover(tmp_path)
    suv, expected = study.read().suv, read_nifti(root / "nifti/STS_019/PET_image.nii.gz")
    np.testing.assert_allclose(resample(suv, expected.grid), expected.voxels, atol=2e-3)


def test_a_missing_slice_is_refused(real_dicom, tmp_path):
    shutil.copytree(real_dicom("suv-reference") / "DRO_0_0/PT", tmp_path / "pet", copy_function=shutil.copyfile)
    sorted((tmp_path / "pet").iterdir(), key=lambda f: pydicom.dcmread(f).ImagePositionPatient[2])[7].unlink()
    with pytest.raises(UserError, match="missing or repeated"):
        discover(tmp_path)[0].read()


def test_no_identity_reaches_the_store(real_dicom, tmp_path):
    (tmp_path / "raw").mkdir()
    for file in (real_dicom("suv-reference") / "DRO_0_0/PT").iterdir():
        header = pydicom.dcmread(file)
        header.PatientName, header.PatientID, header.PatientBirthDate = "Secret^Name", "Secret-ID", "19510203"
        header.save_as(tmp_path / "raw" / file.name)
    assert shard_pet((tmp_path / "raw"), tmp_path / "store") == {}
    everything = b"".join(file.read_bytes() for file in (tmp_path / "store").rglob("*") if file.is_file())
    assert b"suv_factor" in everything and b"Secret" not in everything and b"19510203" not in everything
