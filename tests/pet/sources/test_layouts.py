"""Roles, masks and facts from all the evidence, with every file accounted for."""

import json
import shutil
import zipfile

import nibabel as nib
import numpy as np
import pytest
import SimpleITK

from dist_ad.errors import UserError
from dist_ad.imaging.dicom_masks import read_dicom_mask
from dist_ad.imaging.dicom_seg import write_seg
from dist_ad.imaging.dicom_volume import planes_of, read_series
from dist_ad.imaging.nifti import write_nifti
from dist_ad.imaging.resample import resample_mask
from dist_ad.imaging.structures import is_lesion
from dist_ad.imaging.volume import Volume
from dist_ad.pet.cohort import other_tracer
from dist_ad.pet.figures.quality import liver_suv
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import PARTS, phantom
from dist_ad.pet.sources import discover as discovery
from dist_ad.pet.sources.tracers import SPELLINGS
from tests import dicom
from tests.support import TINY, discover, dist_ad, only, read_csv

SCAN = phantom(2, 25, with_lesions=True)
VALUES = {"pet": SCAN.image, "ct": SCAN.ct, "mask": SCAN.mask, "organ": SCAN.image > 1.5}


def fill(root, files):
    for name, kind in files.items():
        (path := root / f"{name}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
        write_nifti(path, Volume(VALUES[kind] if isinstance(kind, str) else kind, SCAN.suv.affine))
    return root


def assert_is_whole(scan):
    np.testing.assert_allclose(scan.image, SCAN.image, rtol=1e-3, atol=2e-3)
    assert (scan.ct == SCAN.ct.clip(min=-1024)).all() and (scan.mask == SCAN.mask).all()


@pytest.mark.parametrize(
    "names",
    [
        "{0}/PETAC {0}/CTAC {0}/GTV",
        "{0}/suvbw {0}/ct {0}/tumor",
        "{0}/4_PET_WB {0}/2_CT_WB_3.0 {0}/Segmentation-Segment_1-label",
        "{0}_PET_resampled_to_CT {0}_CT {0}_mask",
        "PET_nifti/{0} CT_nifti/{0} Lesions/{0}",
        "2021-03-0{1}_{0}_PET 2021-03-0{1}_{0}_CT 2021-03-0{1}_{0}_mask",
        "Task_1/CHUM-00{1}/CHUM-00{1}__PT Task_1/CHUM-00{1}/CHUM-00{1}__CT Task_1/CHUM-00{1}/CHUM-00{1}",
        "01-00{1}_PET 01-00{1}_CT 01-00{1}_mask",
        "PET{1} CT{1} mask{1}",
        "pet/{0} ct/{0} masks/{0}",
        "train/PET/{0}_pet train/CT/{0}_ct train/labels/{0}",
        "{0}/PET/image {0}/CT/image {0}/SEG/image",
        "hecktor_nii/{0}/{0}_pt hecktor_nii/{0}/{0}_ct hecktor_nii/{0}/{0}_ct_gtvt",
        "Lung_Dx-A000{1}_PET Lung_Dx-A000{1}_CT Lung_Dx-A000{1}_SEG",
        "wholebody_0{1}_SUV wholebody_0{1}_CT wholebody_0{1}_SEG",
        "imagesTr/case_00{1}_0000 imagesTr/case_00{1}_0001 labelsTr/case_00{1}",
        "sub-{1}/ses-a/pet/sub-{1}_ses-a_trc-FDG_pet sub-{1}/ses-a/anat/sub-{1}_ses-a_ct"
        " derivatives/manual/sub-{1}/ses-a/pet/sub-{1}_ses-a_desc-lesion_mask",
    ],
)
def test_layouts(tmp_path, names):
    for number in (1, 2):
        fill(tmp_path, dict(zip(names.format(f"P{number}", number).split(), VALUES, strict=False)))
    first, second = discover(tmp_path)
    assert first.patient != second.patient and not set(first.inputs.files) & set(second.inputs.files)
    assert_is_whole(second.read())
    assert PET.survey(tmp_path).unused == {}


@pytest.mark.parametrize(
    "names",
    ["Smith_PET Jones_CT Jones_mask", "A_1_PET B_1_CT B_1_mask", "pet/p1 ct/p2 masks/p2", "pet_001 ct_002 seg_002"],
)
def test_another_patients_files_are_listed_and_not_paired(tmp_path, names):
    inputs = only(discover(fill(tmp_path, dict(zip(names.split(), VALUES, strict=False))))).inputs
    assert (inputs.ct, inputs.mask, len(PET.survey(tmp_path).unused)) == ([], None, 2)


def test_masks_find_dicom_series_by_their_patients_names(tmp_path):
    for name in ("p1", "p2"):
        dicom.save(tmp_path / "dicom" / name / "pet", dicom.slices(SCAN.suv, "PT", PatientID=name))
    fill(tmp_path, {"masks/p2": "mask", "masks/p3": "mask", "dicom/p1/prostate_mask": "organ"})
    assert [case.inputs.mask for case in discover(tmp_path)] == [None, tmp_path / "masks/p2.nii.gz"]


def test_every_file_that_is_not_used_is_listed_by_each_command(tmp_path, tiny_run):
    used = {"a/SUV": "pet", "a/CTres": "ct"}
    others = {
        "a/PET": "pet",
        "a/CT": "ct",
        "a/prostate_mask": "organ",
        "a/PET_NAC": "pet",
        "b/T1": "pet",
        "c/ct_2": "ct",
    }
    source = fill(tmp_path / "in", used | others)
    (source / "a/detection.json").write_text('{"mine": 1}')
    for name in ("old.tar.gz", "scan.mgz"):
        (source / name).write_text("x")
    (source / "linked").symlink_to("nowhere")
    dicom.save(source / "d", dicom.slices(SCAN.suv, "PT", Modality="MR")[:1])
    expected = [*(f"{name}.nii.gz" for name in others), "old.tar.gz", "scan.mgz", "linked", "d/"]
    for command in (
        ("shard", "pet", source, tmp_path / "store"),
        ("detect", tiny_run / "model", source, tmp_path / "out"),
        ("launch", *TINY, f"data.source={source}", f"run_dir={tmp_path / 'run'}", "--dry-run"),
        ("manifest", "pet", source, tmp_path / "list.csv"),
    ):
        said = dist_ad(*command).stderr
        assert "1 case(s) of 1 patient(s), 0 with a mask" in said and "10 file(s) are not used" in said
        assert all(f"{source}/{name}" in said for name in expected)
    assert all(row["reason"] for row in read_csv(tmp_path / "list-unused.csv"))


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ({"SEG": np.ones_like(SCAN.mask)}, "anatomy, and not lesions"),
        ({"SEG": (SCAN.ct < -600) & (SCAN.image > 0.2) | SCAN.mask}, "anatomy, and not lesions"),
        ({"zone": "mask"}, "does not say that it is of lesions"),
        ({"Leber_mask": "organ"}, "does not say that it is of lesions"),
        ({"tumor_mask": "mask", "lymph_nodes_mask": "mask"}, "could be its mask"),
        ({"mask_a": "mask", "mask_b": "mask"}, "could be its mask"),
        ({}, "SEG.nii.gz"),
    ],
)
def test_a_doubtful_mask_stops_its_case_and_never_passes_for_none(tmp_path, mask, cause):
    fill(tmp_path / "in/p", {"SUV": "pet", "CT": "ct"} | mask)
    if not mask:
        (tmp_path / "in/p/SEG.nii.gz").symlink_to("nowhere.nii.gz")
    with pytest.raises(UserError, match=cause):
        only(discover(tmp_path / "in")).read()
    assert only(discover(tmp_path / "in")).read(needs_mask=False).mask is None
    (tmp_path / "list.csv").write_text("image,mask\nin/p,none\n")
    assert only(discover(tmp_path / "list.csv")).read().mask is None


@pytest.mark.parametrize(("folder", "mask"), [("tumour", SCAN.mask & False), ("healthy", SCAN.mask)])
def test_a_mask_that_contradicts_its_class_is_refused(tmp_path, folder, mask):
    fill(tmp_path / "in", {f"{folder}/p/SUV": "pet", f"{folder}/p/SEG": mask})
    assert "Its class is" in dist_ad("shard", "pet", tmp_path / "in", tmp_path / "store", status=1).stderr


@pytest.mark.parametrize(
    ("answer", "names"),
    [
        (True, "GTV|GTVp|GTV_Mass|GTV-lung|Lesion 12mm|Lung tumor|liver_lesion_2|Metastasis 1|MTV41"),
        (False, "Lungs-GTV|Lung_L - GTV|Non-tumour liver|tumor background|prostate|liver minus tumor|GTV+5mm|PTV70"),
        (False, "GTV_Edema|peritumoral|LiverMinusGTV|tumour-free liver|Masseter muscle|Lungs_GTV|muscle mass"),
        (None, "ROI-1|Segment_1|Liver-lesion|Brain-GTV"),
    ],
)
def test_structures_by_name(answer, names):
    assert {name: is_lesion(name) for name in names.split("|")} == dict.fromkeys(names.split("|"), answer)


def test_only_the_lesions_of_a_map_of_many_labels(tmp_path):
    labels = np.where(SCAN.mask, 2, VALUES["organ"]).astype(np.uint8)
    fill(tmp_path / "a", {"imagesTr/x_1_0000": "pet", "imagesTr/x_1_0001": "ct", "labelsTr/x_1": labels})
    about = {"channel_names": {"0": "SUV", "1": "CT"}, "labels": {"background": 0, "liver": 1, "tumor": 2}}
    (tmp_path / "a/dataset.json").write_text(json.dumps(about))
    assert_is_whole(only(discover(tmp_path / "a")).read())

    for structures, cause in (("3", "other values than 3"), ("GTV", "no names for its values")):
        mask = shutil.copy(tmp_path / "a/labelsTr/x_1.nii.gz", tmp_path)
        (tmp_path / "list.csv").write_text(f"image,mask,structures\na/imagesTr/x_1_0000.nii.gz,{mask},{structures}")
        with pytest.raises(UserError, match=cause):
            only(discover(tmp_path / "list.csv")).read()

    image = SimpleITK.GetImageFromArray(labels.T)
    image.SetSpacing([25] * 3), image.SetDirection(np.diag([-1.0, -1, 1]).ravel())
    image.SetOrigin(SCAN.suv.affine[:3, 3] * [-1, -1, 1])
    for number, name in enumerate(["Liver", "Tumour"]):
        for key, value in (("Name", name), ("Layer", 0), ("LabelValue", number + 1)):
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    SimpleITK.WriteImage(image, fill(tmp_path / "b", {"SUV": "pet", "CT": "ct"}) / "Segmentation.seg.nrrd")
    assert_is_whole(only(discover(tmp_path / "b")).read())


def test_bids_facts_are_inherited_and_its_tracer_counts(tmp_path):
    fill(tmp_path, {"sub-1/pet/sub-1_pet": SCAN.image * np.float32(100 / 70 * 1000)})
    sidecar = {"Units": "Bq/mL", "TracerName": "PSMA-11", "TracerRadionuclide": "68Ga", "ImageDecayCorrectionTime": 0}
    own = {"InjectedRadioactivity": 200e3, "InjectedRadioactivityUnits": "kBq", "InjectionStart": -4062}
    for name, content in (("dataset_description", {}), ("pet", sidecar), ("sub-1/pet/sub-1_pet", own)):
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (tmp_path / "participants.tsv").write_text("participant_id\tweight\nsub-1\t70\nsub-10\t90\n")
    scan = only(discover(tmp_path)).read()
    np.testing.assert_allclose(scan.image, SCAN.image, rtol=1e-5)
    assert (scan.notes["tracer"], scan.notes["uptake_minutes"]) == ("PSMA", 67.7)


def test_a_model_takes_its_own_tracer():
    assert not any(other_tracer(name, own, "tracer") for name in SPELLINGS for own in (name, name.upper()))


@pytest.mark.parametrize(
    ("injection", "dates"),
    [
        ("20250103101000", {}),
        ("19990505101000", {}),
        ("00000000101000", {}),
        ("20250102101000", {"SeriesDate": "", "StudyDate": ""}),
    ],
)
def test_clock_times_serve_where_dates_are_broken(tmp_path, injection, dates):
    tracer = {"RadiopharmaceuticalStartDateTime": injection, "RadiopharmaceuticalStartTime": None}
    dicom.save(tmp_path / "f", dicom.slices(SCAN.suv, "PT", tracer, **dates))
    notes = only(discover(tmp_path / "f")).read().notes
    assert notes["suv_factor"] == pytest.approx(dicom.SUV_PER_BQML) and (
        notes["uptake_minutes"],
        notes["weight_kg"],
    ) == (110, 70)
    assert "clock times" in notes["suv_rule"] or injection[0] == "0"
    dicom.save(tmp_path / "zr", dicom.slices(SCAN.suv, "PT", tracer | {"RadionuclideHalfLife": "282280"}, **dates))
    with pytest.raises(UserError, match="lasts for days"):
        only(discover(tmp_path / "zr")).read()


def test_whole_series_are_called_what_they_are(tmp_path):
    dicom.save(tmp_path / "a", [one for _ in range(3) for one in dicom.slices(SCAN.suv, "PT", SeriesInstanceUID="1.5")])
    dicom.save(tmp_path / "b", dicom.slices(SCAN.suv, "PT", Units="PROPCNTS"))
    for name, cause in (("a", "dynamic or gated, with 3 images"), ("b", "'PROPCNTS', which are not calibrated")):
        with pytest.raises(UserError, match=cause):
            only(discover(tmp_path / name)).read()


def test_contours_on_an_uneven_ct_in_a_zip(tmp_path):
    fine = Volume(
        SCAN.ct.repeat(4, 2), SCAN.suv.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0.25, -0.375], [0, 0, 0, 1]]
    )
    every = dicom.slices(fine, "CT")
    drawn = dicom.structure_set(every, fine.affine, {"GTV": [(3, 9, 2, 7, z) for z in (80, 82)]})
    dicom.save(tmp_path / "p", [*every[:40], *every[40::2], *dicom.slices(SCAN.suv, "PT"), drawn])
    with zipfile.ZipFile(tmp_path / "p.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in (tmp_path / "p").iterdir():
            archive.write(file, f"DICOM/{file.name}")
    shutil.rmtree(tmp_path / "p")
    dist_ad("manifest", "pet", tmp_path, tmp_path / "list.csv")
    for source in (tmp_path, tmp_path / "list.csv"):
        images = only(discover(source)).inputs.read()
        assert images.mask.voxels.sum() == 6 * 5 * 4 and (images.ct.voxels[..., :41] == fine.voxels[..., :41]).all()


@pytest.mark.filterwarnings("ignore::UserWarning:highdicom")
def test_a_seg_on_the_real_uneven_pet_goes_out_and_in(real_dicom, tmp_path):
    suv, headers = read_series(files := only(discover(real_dicom("cervix-pet-ct"))).inputs.pet)
    labels = np.zeros(suv.voxels.shape, int)
    labels[60:64, 50:53, 20:27], labels[70:72, 50:59, 190:193] = 1, 2
    write_seg(
        path := tmp_path / "seg.dcm",
        Volume(labels, suv.affine),
        dict.fromkeys(["Lesion 1", "Lesion 2"], "MANUAL"),
        files,
        "",
    )
    mask = read_dicom_mask(path, suv.grid, (), planes_of(suv, headers))[0]
    np.testing.assert_array_equal(resample_mask(mask, suv.grid), labels > 0)


def test_a_registered_sform_stands_where_nothing_shares_the_qform(tmp_path):
    image = nib.Nifti1Image(SCAN.image, SCAN.suv.affine)
    image.set_qform(SCAN.suv.affine + np.outer([40, 0, 0, 0], [0, 0, 0, 1]), "scanner")
    nib.save(image, fill(tmp_path, {"CT": "ct", "SEG": "mask"}) / "SUV.nii.gz")
    assert_is_whole(scan := only(discover(tmp_path)).read())
    assert "Its sform is used" in scan.notes["warnings"][0]


def test_the_livers_estimate_and_the_quality_page(tmp_path):
    scan, (low, high) = phantom(5, 10, with_lesions=True), PARTS["liver"][3]
    assert 0.9 * low < liver_suv(scan.suv) < high
    dicom.save(tmp_path / "in", dicom.slices(scan.suv, "PT", Manufacturer="Acme"))
    dist_ad("shard", "pet", tmp_path / "in", tmp_path / "store")
    page = (tmp_path / "store/quality.html").read_text()
    assert all(text in page for text in ("70 kg", "350 MBq", "110 min", "Acme", "Liver SUV"))


def test_the_tasks_of_an_array_search_once(tmp_path, monkeypatch):
    source, searches, search = fill(tmp_path / "in", {f"p{n}/SUV": "pet" for n in range(3)}), [], discovery.survey_of
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(discovery, "survey_of", lambda source: searches.append(source) or search(source))
    for part in (1, 2, 3):
        dist_ad("shard", "pet", source, tmp_path / "store", "--part", f"{part}/3")
    assert len(searches) == 1 and len(discover(tmp_path / "store")) == 3
    dist_ad("shard", "pet", fill(source, {"p4/SUV": "pet"}), tmp_path / "store", "--part", "1/3")
    assert len(searches) == 2
