"""DICOM SEG, read back by highdicom's own reader and by ours."""

import highdicom
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from dist_ad.errors import UserError
from dist_ad.imaging.dicom_masks import read_dicom_mask
from dist_ad.imaging.dicom_seg import write_seg
from dist_ad.imaging.dicom_volume import read_series
from dist_ad.imaging.nifti import read_nifti
from dist_ad.imaging.resample import resample_mask
from dist_ad.imaging.volume import Volume
from dist_ad.pet.export import export
from dist_ad.pet.lesions import numbered
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom
from dist_ad.pipeline.shard import find_cases
from tests import dicom
from tests.support import dist_ad, only, read_csv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:highdicom")


def reads_back(path, lesions):
    seg = highdicom.seg.segread(path)
    names = [segment.SegmentLabel for segment in seg.SegmentSequence]
    for number, name in enumerate(names, 1):
        mask = read_dicom_mask(path, lesions.grid, [name])[0]
        np.testing.assert_array_equal(resample_mask(mask, lesions.grid), lesions.voxels == number)
    return seg


@pytest.mark.parametrize("kind", ["classic", "enhanced", "anonymised", "empty"])
def test_segments_lie_on_their_source_slices_of_an_oblique_series(tmp_path, kind):
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_euler("xyz", [10, 170, 30], degrees=True).as_matrix() * [2, 3, -5], [7, -8, 90]]
    classic = dicom.slices(Volume(np.random.default_rng(0).random((9, 7, 6)), affine), "PT")
    for one in classic if kind == "anonymised" else ():
        del one.PatientBirthDate, one.AccessionNumber, one.StudyID, one.SliceThickness
        one.PatientSex, one.SpacingBetweenSlices, one.SpecificCharacterSet = "U", -7, ["", "ISO 2022 IR 87"]
    dicom.save(tmp_path / "pet", [dicom.enhanced(classic)] if kind == "enhanced" else classic)
    files = sorted((tmp_path / "pet").iterdir())
    volume, headers = read_series(files)
    labels = np.zeros(volume.voxels.shape, int)
    if kind != "empty":
        labels[1:3, 4:, 0], labels[7, 0, 3:5] = 2, 1
    segments = {f"Lesion {number}": "AUTOMATIC" for number in range(max(1, labels.max()))}
    write_seg(tmp_path / "seg.dcm", lesions := Volume(labels, volume.affine), segments, files, "digest")
    seg = reads_back(tmp_path / "seg.dcm", lesions)
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == headers[0].SeriesInstanceUID
    assert (seg.PatientName, seg.StudyInstanceUID, seg.FrameOfReferenceUID) == ("Secret^Name", "1.2.3", "1.2.4")
    assert len(seg.SegmentSequence) == max(1, labels.max())
    if kind != "enhanced":
        uids = [header.SOPInstanceUID for header in headers]
        found = seg.get_pixels_by_source_instance(uids, combine_segments=True, assert_missing_frames_are_empty=True)
        np.testing.assert_array_equal(found, labels.T)


@pytest.mark.parametrize("name", ["cervix-pet-ct", "sarcoma-whole-body", "nsclc-excerpt"])
def test_real_series_take_a_seg(real_dicom, tmp_path, name):
    files = only(find_cases(PET, real_dicom(name))).inputs.pet
    suv = read_series(files)[0]
    lesions = Volume((suv.voxels > 0.7 * suv.voxels.max()).astype(int), suv.affine)
    write_seg(tmp_path / "seg.dcm", lesions, {"Lesion 1": "MANUAL"}, files, "digest")
    assert len(reads_back(tmp_path / "seg.dcm", lesions).SegmentSequence) == 1


def test_only_the_export_carries_the_identity_and_it_is_never_taken_for_the_truth(tiny_run, tmp_path):
    scan, raw, out = phantom(3, 25, with_lesions=True), tmp_path / "scans é", tmp_path / "out"
    dicom.save(raw / "p/pet", dicom.slices(scan.suv, "PT", PatientName="Secret"))
    dicom.save(raw / "p/ct", dicom.slices(Volume(scan.ct, scan.suv.affine), "CT"))
    dist_ad("detect", tiny_run / "model", raw, out, "threshold=1")
    assert not any(b"Secret" in file.read_bytes() for file in out.rglob("*.*"))
    assert "Secret" not in dist_ad("export", out, raw, raw / "p/seg").stderr
    mask, score = (read_nifti(out / f"p/{name}.nii.gz") for name in ("mask", "anomaly"))
    lesions = Volume(numbered(mask.voxels > 0, score.voxels), mask.affine)
    table = read_csv(out / "p/lesions.csv")
    assert len(reads_back(raw / "p/seg/p.dcm", lesions).SegmentSequence) == len(table) > 1
    volumes = np.bincount(lesions.voxels.ravel())[1:] * mask.grid.voxel_ml
    assert [float(row["volume_ml"]) for row in table] == pytest.approx(volumes)
    assert only(find_cases(PET, raw)).inputs.mask is None

    assert export(PET.results(out), raw, raw / "p/seg") == 1
    with pytest.raises(UserError, match="identity"):
        export(PET.results(out), raw, out / "seg")
    (tmp_path / "p.dcm").write_bytes(next((raw / "p/ct").iterdir()).read_bytes())
    with pytest.raises(UserError, match="in the way"):
        export(PET.results(out), raw, tmp_path)
