"""DICOM as archives hold it, manifests, and `convert`."""

import datetime
import random
import shutil

import nibabel as nib
import numpy as np
import openpyxl
import pydicom
import pytest
from scipy.spatial.transform import Rotation

from dist_ad.errors import UserError
from dist_ad.evaluation.metrics import dice
from dist_ad.files import read_json
from dist_ad.imaging.dicom_masks import read_dicom_mask
from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.resample import resample, resample_mask
from dist_ad.imaging.volume import Volume
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pet.scan import Scan
from dist_ad.pet.sources.convert import convert
from dist_ad.pet.sources.tracers import identify
from dist_ad.pipeline.shard import find_cases
from tests import dicom
from tests.support import detect, discover, dist_ad, only, shard_pet

SCAN = phantom(2, 25, with_lesions=True)
CT = Volume(SCAN.ct, SCAN.suv.affine)


def assert_is_the_phantom(scan, suv=SCAN.suv):
    np.testing.assert_allclose(resample(scan.suv, suv.grid), suv.voxels, atol=2e-3)


def test_an_oblique_feet_first_series_with_files_that_do_not_belong(tmp_path):
    affine = np.diag([1.0, 1, -1, 1]) @ SCAN.suv.affine
    affine[:3] = Rotation.from_euler("xz", [12, 170], degrees=True).as_matrix() @ affine[:3]
    suv = Volume(SCAN.suv.voxels, affine)
    dicom.save(tmp_path, dicom.slices(suv, "PT") + dicom.slices(suv, "PT", CorrectedImage=["DECY"]))
    dicom.save(tmp_path, dicom.slices(suv, "PT", ImageType=["DERIVED", "SECONDARY", "MIP"])[:3])
    (tmp_path / "notes.txt").write_text("stray")
    (tmp_path / "empty").mkdir()
    assert_is_the_phantom(only(discover(tmp_path)).read(), suv)


@pytest.mark.parametrize("syntax", ["RLELossless", "JPEGLSLossless", "JPEG2000Lossless", "JPEGLosslessSV1", "bare"])
def test_transfer_syntaxes(tmp_path, syntax):
    suv = Volume(np.pad(SCAN.suv.voxels[..., 10:14], ((0, 30), (0, 30), (0, 0))), SCAN.suv.affine)
    for number, dataset in enumerate(dicom.slices(suv, "PT")):
        path = tmp_path / str(number)
        if syntax == "bare":
            del dataset.file_meta
            dataset.save_as(path, implicit_vr=True, little_endian=True)
        elif syntax == "JPEGLosslessSV1":
            import gdcm

            dataset.save_as(path, enforce_file_format=True)
            reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
            reader.SetFileName(str(path)), reader.Read()
            change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGLosslessProcess14_1))
            change.SetInput(reader.GetImage()), change.Change()
            writer.SetFileName(str(path)), writer.SetFile(reader.GetFile()), writer.SetImage(change.GetOutput())
            assert writer.Write() and pydicom.dcmread(path).file_meta.TransferSyntaxUID.keyword == syntax
        else:
            dataset.compress(getattr(pydicom.uid, syntax))
            dataset.save_as(path, enforce_file_format=True)
    assert_is_the_phantom(only(discover(tmp_path)).read(), suv)


def test_enhanced_pet(tmp_path):
    dicom.save(tmp_path, [dicom.enhanced(dicom.slices(SCAN.suv, "PT"))])
    assert_is_the_phantom(only(discover(tmp_path)).read())


def test_highdicoms_multi_frame_form_of_a_reference_object(real_dicom, tmp_path):
    from highdicom.legacy import LegacyConvertedEnhancedPETImage

    folder = real_dicom("suv-reference") / "DRO_1_0/PT"
    merged = LegacyConvertedEnhancedPETImage(list(map(pydicom.dcmread, folder.iterdir())), "1.2", 1, "1.3", 1)
    merged.save_as(tmp_path / "one", enforce_file_format=True)
    assert_is_the_phantom(only(discover(tmp_path)).read(), only(discover(folder)).read().suv)


def test_a_segmentation_takes_the_lesions_and_not_the_organs(tmp_path):
    pet = dicom.save(tmp_path / "pet", dicom.slices(SCAN.suv, "PT"))
    dicom.save(tmp_path / "seg", [dicom.segmentation(pet, {"Liver": SCAN.suv.voxels > 2, "Tumour 1": SCAN.mask})])
    scan = only(discover(tmp_path)).read()
    np.testing.assert_array_equal(scan.mask, SCAN.mask)
    assert scan.notes["structures"] == ["Tumour 1"] and "Liver" in scan.notes["warnings"][0]


def test_an_empty_segmentation_marks_a_normal_scan(tmp_path):
    pet = dicom.save(tmp_path, dicom.slices(SCAN.suv, "PT"))
    dicom.save(tmp_path, [dicom.segmentation(pet, {"Segmentation": SCAN.mask & False})])
    assert only(discover(tmp_path)).read().mask.sum() == 0


def test_contours_with_a_hole_on_a_finer_ct_and_filed_under_another_study(tmp_path):
    fine = Volume(
        SCAN.ct.repeat(2, 2), SCAN.suv.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0.5, -0.25], [0, 0, 0, 1]]
    )
    ct = dicom.save(tmp_path, dicom.slices(fine, "CT"))
    boxes = {"BODY": [(0, 9, 0, 9, 3)], "GTV": [box for z in (20, 21) for box in ((3, 9, 2, 7, z), (5, 6, 4, 5, z))]}
    dicom.save(tmp_path, [*dicom.slices(SCAN.suv, "PT"), dicom.structure_set(ct, fine.affine, boxes)])
    expected = np.zeros_like(SCAN.mask)
    expected[3:9, 2:7, 10], expected[5, 4, 10] = True, False
    np.testing.assert_array_equal(only(discover(tmp_path)).read().mask, expected)


@pytest.mark.parametrize("case", ["STS_019", "STS_025"])
def test_real_contours_match_an_independent_conversion(real_dicom, tmp_path, case):
    root = real_dicom("sarcoma-crops")
    convert(root / "dicom", tmp_path, 1)
    for ours, theirs, tolerance in (("SUV", "PET_image", 2e-3), ("CT", "CT_image", 0)):
        expected = read_nifti(root / f"nifti/{case}/{theirs}.nii.gz")
        found = read_nifti(tmp_path / case / f"{ours}.nii.gz")
        np.testing.assert_allclose(resample(found, expected.grid), expected.voxels, atol=tolerance)
    expected = read_nifti(root / f"nifti/{case}/PET_mask.nii.gz")
    assert dice(resample_mask(read_nifti(tmp_path / case / "SEG.nii.gz"), expected.grid), expected.voxels > 0) > 0.99
    assert only(discover(root / "nifti" / case)).read().mask.sum() == np.count_nonzero(expected.voxels)


def test_the_real_sarcoma_under_any_names(real_dicom, tmp_path):
    files = sorted(real_dicom("sarcoma-whole-body").rglob("*.dcm"))
    random.Random(1).shuffle(files)
    for number, file in enumerate(files):
        shutil.copyfile(file, tmp_path / str(number))
    scan = only(discover(tmp_path)).read()
    assert scan.suv.voxels[scan.mask].max() == pytest.approx(7.911, abs=1e-3)
    assert scan.mask.sum() * scan.suv.grid.voxel_ml == pytest.approx(366, rel=0.02)


@pytest.mark.slow
def test_all_reference_objects_in_one_folder_with_their_own_contours(real_dicom):
    scans = [study.read() for study in discover(real_dicom("suv-reference"))]
    figures = [np.percentile(scan.suv.voxels[scan.mask], [0, 50, 100]) for scan in scans]
    np.testing.assert_allclose(figures, [[0.2, 1, 4]] * 17, atol=0.03)
    assert [scan.notes["tracer"] for scan in scans] == ["FDG"] * 16 + ["PSMA"]


def test_a_choice_of_series_is_listed_and_a_manifest_makes_it(tmp_path):
    other = Volume(SCAN.suv.voxels * 2, SCAN.suv.affine)
    series = dicom.slices(SCAN.suv, "PT", SeriesNumber=4) + dicom.slices(other, "PT", SeriesNumber=5)
    elsewhere = dicom.slices(Volume(CT.voxels - 50, CT.affine), "CT", FrameOfReferenceUID="1.9")
    dicom.save(tmp_path / "in", series + dicom.slices(CT, "CT") + elsewhere)
    with pytest.raises(UserError, match=r"(?=.*series 4, 32 files)(?=.*series 5).*manifest's 'series'"):
        only(discover(tmp_path / "in")).read()
    (tmp_path / "list.csv").write_text("pet,series\nin,4\n")
    assert_is_the_phantom(scan := only(discover(tmp_path / "list.csv")).read())
    np.testing.assert_array_equal(scan.ct, SCAN.ct.clip(min=-1024))


def test_an_unclear_mask_stops_its_case_with_the_choices(tmp_path):
    pet = dicom.save(tmp_path / "in", dicom.slices(SCAN.suv, "PT"))
    dicom.save(tmp_path / "in", [dicom.structure_set(pet, CT.affine, {"a": [(1, 3, 1, 3, 5)], "b": [(4, 7, 4, 7, 9)]})])
    with pytest.raises(UserError, match=r"are lesions: a, b\? Name them"):
        only(discover(tmp_path / "in")).read()
    (tmp_path / "list.csv").write_text("image,mask\nin,in\n")
    assert "Which structures" in shard_pet(tmp_path / "list.csv", tmp_path / "store")["in"]
    (tmp_path / "list.csv").write_text("image,roi\nin,B\n")
    assert only(discover(tmp_path / "list.csv")).read().mask.sum() == 9


@pytest.mark.parametrize("kind", ["csv", "utf-16", "xlsx"])
def test_a_manifest_supplies_missing_facts(tmp_path, kind):
    missing = {"RadionuclideTotalDose": None, "RadiopharmaceuticalStartTime": None}
    dicom.save(tmp_path / "é 1", dicom.slices(SCAN.suv, "PT", missing, PatientWeight=None))
    with pytest.raises(UserError, match=r"RadionuclideTotalDose.*manifest's dose_mbq"):
        only(discover(tmp_path)).read()
    header = ["Path", "Weight (kg)", "Dose [MBq]", "Injection time", "Patient name"]
    if kind == "xlsx":
        book = openpyxl.Workbook()
        sheet = book.create_sheet()
        for row in (["Scans"], [], header, ["é 1", 70, 350.0, datetime.time(10, 10), "Secret"]):
            sheet.append(row)
        book.save(path := tmp_path / "list.xlsx")
    else:
        time = "10:10 AM" if kind == "csv" else "2025-01-02 10:10"
        text = f"sep=;\r\n{';'.join(header)}\r\né 1;70,0 kg;350;{time};Secret\r\n;;;;"
        (path := tmp_path / "list.csv").write_text(text, encoding="cp1252" if kind == "csv" else kind)
    assert_is_the_phantom(only(discover(path)).read())


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("image,injection_time\na,01/02/2025 10:10", "row 2: .*day or the month"),
        ("image,dose_mbq\na,350000000", "row 2: the dose_mbq"),
        ("image;dose_mbq\na;1,234", "thousands"),
        ("image,split\na,tset", "'tset' is not train"),
        ("image,path\na,b", "both mean"),
        ("image,weight\na,70,5", "more cells than the header"),
        ("name,age\na,1", "no header"),
        ("image\na\na", "row 3: its case, a, is that of row 2"),
        ("image\n", "lists no scans"),
    ],
)
def test_an_unclear_manifest_is_refused_by_row(tmp_path, table, cause):
    (tmp_path / "list.csv").write_text(table)
    write_scan(tmp_path / "a", SCAN)
    with pytest.raises(UserError, match=cause):
        discover(tmp_path / "list.csv")[0].read()


def test_many_niftis_in_one_folder_and_a_nifti_mask_beside_dicom(tmp_path):
    for name in ("p1_PET.nii.gz", "p2_PET.nii"):
        nib.save(nib.Nifti1Image(SCAN.suv.voxels, CT.affine), tmp_path / name)
    write_nifti(tmp_path / "p2_CT.nii.gz", CT)
    dicom.save(tmp_path / "p3/pet", dicom.slices(SCAN.suv, "PT"))
    write_nifti(tmp_path / "p3/tumour_mask.nii.gz", Volume(SCAN.mask, CT.affine))
    found = {study.name: (study.has_ct, study.read().mask is not None) for study in discover(tmp_path)}
    assert found == {"p1": (False, False), "p2": (True, False), "p3_pet": (False, True)}


@pytest.mark.parametrize(
    ("text", "half_life", "name"),
    [
        ("FDG -- fluorodeoxyglucose", 6588, "FDG"),
        ("Fludeoxyglucose F^18^", None, "FDG"),
        ("Solution", 6586, None),
        ("", 360806, "HALF-LIFE 6013 MIN"),
        ("Flortaucipir F^18^", 6586, "tau"),
        ("FDG", 4057, "GA-68"),
        ("Ga68-PSMA", 4057, "PSMA"),
    ],
)
def test_tracers(text, half_life, name):
    assert identify(text, half_life) == name


def test_convert_keeps_the_patient_and_the_tracer_and_a_model_refuses_another_tracer(tmp_path, tiny_run):
    for visit, tracer in (("a", "FDG"), ("b", "18F-PSMA-1007")):
        study = {"StudyInstanceUID": pydicom.uid.generate_uid()}
        pet = dicom.slices(SCAN.suv, "PT", {"Radiopharmaceutical": tracer}, **study)
        dicom.save(tmp_path / "in" / visit, pet + dicom.slices(CT, "CT", **study))
    dist_ad("convert", tmp_path / "in", tmp_path / "out")
    assert b"Secret" not in b"".join(path.read_bytes() for path in (tmp_path / "out").glob("*/*.json"))
    assert read_json(tmp_path / "out/a/conversion.json")["suv_factor"] == pytest.approx(dicom.SUV_PER_BQML)
    a, b = studies = discover(tmp_path / "out")
    assert a.patient == b.patient
    assert_is_the_phantom(a.read())
    with pytest.raises(UserError, match=r"1 case.*\n  b: Its tracer is PSMA, and the model's is FDG"):
        detect(tiny_run / "model", studies, tmp_path / "found")
    write_scan(tmp_path / "other/a", Scan(SCAN.suv))
    with pytest.raises(UserError, match="is in the way"):
        convert(tmp_path / "in", tmp_path / "other", 1)


def test_an_absurd_header_and_a_cut_file_fail_alone_and_the_inputs_are_untouched(tmp_path):
    raw = tmp_path / "raw"
    for name in ("good", "cut", "absurd"):
        datasets = dicom.slices(SCAN.suv, "PT", StudyInstanceUID=pydicom.uid.generate_uid())
        if name == "absurd":
            datasets[4].Rows = datasets[4].Columns = 65535
        dicom.save(raw / name, datasets)
    cut = min((raw / "cut").iterdir())
    cut.write_bytes(cut.read_bytes()[:-100])
    (raw / "nifti").mkdir()
    header = nib.Nifti1Image(SCAN.suv.voxels, CT.affine).header
    header.set_data_shape((1000, 1000, 1000))
    (raw / "nifti/SUV.nii").write_bytes(header.binaryblock + bytes(900))
    before = {path: path.read_bytes() for path in raw.rglob("*") if path.is_file()}
    failures = shard_pet(raw, tmp_path / "store")
    assert failures.keys() == {"cut", "absurd", "nifti"} and cut.name in failures["cut"]
    assert "claims 65535 x 65535" in failures["absurd"] and "claims 4,000,000,000 bytes" in failures["nifti"]
    assert {path: path.read_bytes() for path in raw.rglob("*") if path.is_file()} == before


def test_a_listed_series_takes_only_its_own_studys_ct_and_mask(tmp_path):
    first = dicom.save(tmp_path, dicom.slices(SCAN.suv, "PT") + dicom.slices(CT, "CT"))
    dicom.save(tmp_path, [dicom.segmentation(first[:32], {"Tumour": SCAN.mask})])
    dicom.save(tmp_path, dicom.slices(SCAN.suv, "PT", PatientID="p2\\b", StudyInstanceUID="1.7", SeriesNumber=4))
    (tmp_path / "list.csv").write_text("image,series,case\n.,1,a\n.,4,b\n")
    assert [(s.has_ct, s.read().mask is not None) for s in discover(tmp_path / "list.csv")] == [
        (True, True),
        (False, False),
    ]


def test_masks_of_other_things_are_not_taken(tmp_path):
    pet = dicom.save(tmp_path, dicom.slices(SCAN.suv, "PT"))
    mr = dicom.slices(CT, "CT", FrameOfReferenceUID="1.8")
    write_nifti(tmp_path / "body_mask.nii.gz", Volume(SCAN.mask, CT.affine))
    write_nifti(tmp_path / "PET_AC.nii.gz", SCAN.suv)
    for other in (dicom.segmentation(mr, {"Tumour": SCAN.mask}), dicom.segmentation(pet, {"Liver": SCAN.mask})):
        dicom.save(tmp_path, [other])
        assert only(discover(tmp_path)).read().mask is None


def test_visits_of_one_patient_stay_together_without_a_patient_column(tmp_path):
    names = [f"train/sub-0{patient}_ses-{visit}_pet.nii.gz" for patient, visit in ((1, 1), (1, 2), (2, 1))]
    (tmp_path / "train").mkdir()
    for name in names:
        write_nifti(tmp_path / name, SCAN.suv)
    write_nifti(tmp_path / "m.nii.gz", Volume(SCAN.mask, CT.affine))
    (tmp_path / "list.csv").write_text("image,label\n" + "".join(f"{name},m.nii.gz\n" for name in names))
    for a, b, c in (discover(tmp_path), listed := discover(tmp_path / "list.csv")):
        assert a.patient == b.patient != c.patient and a.split == "train"
    assert listed[0].read().mask.any()


def test_a_copy_in_a_held_out_split_is_the_one_that_is_kept(tmp_path):
    dicom.save(tmp_path / "val/p", dicom.save(tmp_path / "train/p", dicom.slices(SCAN.suv, "PT")))
    assert only(discover(tmp_path)).split == "val"


@pytest.mark.parametrize("injection", ["20250102091000+0000", "20250102"])
def test_an_injection_in_another_time_zone_or_with_a_date_alone(tmp_path, injection):
    dicom.save(
        tmp_path,
        dicom.slices(SCAN.suv, "PT", {"RadiopharmaceuticalStartDateTime": injection}, TimezoneOffsetFromUTC="+0100"),
    )
    assert_is_the_phantom(only(discover(tmp_path)).read())


def test_enhanced_frames_without_decay_correction_each_have_their_own_time(tmp_path):
    dataset = dicom.enhanced(dicom.slices(SCAN.suv, "PT"))
    dataset.DecayCorrected = "NO"
    for number, frame in enumerate(dataset.PerFrameFunctionalGroupsSequence[::-1]):
        time = "20250102135000" if number >= 16 else "20250102120000"
        frame.FrameContentSequence = [dicom.item(FrameAcquisitionDateTime=time, FrameAcquisitionDuration=10.0)]
    dicom.save(tmp_path, [dataset])
    later = SCAN.suv.voxels * np.where(np.arange(32) >= 16, 2, 1)
    assert_is_the_phantom(only(discover(tmp_path)).read(), Volume(later, CT.affine))


def test_a_refused_change_is_not_served_from_the_store_in_its_old_form(tmp_path):
    write_scan(tmp_path / "in/a", SCAN)
    shard_pet(tmp_path / "in", tmp_path / "store")
    write_scan(tmp_path / "in/a", Scan(Volume(SCAN.suv.voxels * np.nan, CT.affine)))
    shard_pet(tmp_path / "in", tmp_path / "store")
    assert "NaN" in only(find_cases(PET, tmp_path / "store")).problem


@pytest.mark.parametrize(
    ("boxes", "voxels"),
    [
        ([(2.5, 5.5, 2.5, 5.5)], 16),
        ([(5.5, 2.5, 2.5, 5.5)], 16),
        ([(1, 6, 1, 6), (3, 8, 3, 8)], 41),
        ([(1, 6, 1, 6), (1, 6, 1, 6)], 25),
        ([(3, 6, 3, 6), (1, 8, 1, 8)], 40),
    ],
    ids=["through centres", "the other way round", "overlapping", "twice", "a hole"],
)
def test_contours_include_their_path_and_add_up(tmp_path, boxes, voxels):
    pet = dicom.slices(SCAN.suv, "PT")
    dicom.save(tmp_path, [dicom.structure_set(pet, SCAN.suv.affine, {"GTV": [(*box, 5) for box in boxes]})])
    assert read_dicom_mask(next(tmp_path.iterdir()), SCAN.suv.grid)[0].voxels.sum() == voxels


def test_a_seg_that_states_no_slice_spacing_keeps_its_size(tmp_path):
    mask = np.zeros(SCAN.mask.shape, bool)
    mask[2:4, 2:4, [5, 15]] = True
    seg = dicom.segmentation(dicom.slices(SCAN.suv, "PT"), {"Tumour": mask})
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].pop("SpacingBetweenSlices", None)
    dicom.save(tmp_path, [seg])
    found = read_dicom_mask(next(tmp_path.iterdir()), SCAN.suv.grid)[0]
    assert found.voxels.sum() * found.grid.voxel_ml == pytest.approx(8 * SCAN.suv.grid.voxel_ml)


def test_a_reprojection_is_no_second_pet_and_visits_keep_their_names(tmp_path):
    for study in ("1.2.3", "1.2.5"):
        dicom.save(tmp_path / "p", dicom.slices(SCAN.suv, "PT", StudyInstanceUID=study))
    dicom.save(tmp_path / "p", dicom.slices(SCAN.suv, "PT", SeriesType=["WHOLE BODY", "REPROJECTION"]))
    before = [(study.name, study.problem) for study in find_cases(PET, tmp_path)]
    for file in (tmp_path / "p").iterdir():
        file.touch()
    assert [(study.name, None) for study in find_cases(PET, tmp_path)] == before and len(set(before)) == 2
