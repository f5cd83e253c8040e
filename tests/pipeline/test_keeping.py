"""No command loses what a user has saved among the results."""

import shutil
import threading

import highdicom
import numpy as np
import pydicom
import pytest
from PIL import Image

from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.oct.modality import OCT
from dist_ad.pet.lesions import as_edited, measure, numbered
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.results import claimed
from dist_ad.pipeline.shard import find_cases
from tests import dicom
from tests.support import dist_ad, only, read_csv


@pytest.fixture(params=[(PET, "tiny_run"), (OCT, "tiny_oct_run")], ids=["pet", "oct"])
def scored(request, tmp_path):
    """The arguments of a `detect` that has been run, and its cases."""
    modality, run = request.param[0], request.getfixturevalue(request.param[1])
    source = shutil.copytree(only(run.glob("stages/phantoms-*/scans/val")), tmp_path / "scans")
    dist_ad("detect", *(arguments := (run / "model", source, tmp_path / "out")))
    return arguments, find_cases(modality, source)


def change(case):
    if case.source.endswith(".png"):
        Image.open(case.source).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(case.source)
    else:
        scan = case.read().suv
        write_nifti(case.inputs.pet[0], Volume(scan.voxels * 1.01, scan.affine))


def texts(folder):
    return sorted(
        file.read_bytes() for file in folder.rglob("*") if file.is_file() and b"mine" in file.read_bytes()[:9]
    )


def test_a_case_that_is_scored_anew_loses_no_file_and_leaves_no_litter(scored):
    (*_, out), (first, second, *_) = scored
    change(second)
    dist_ad("detect", *scored[0])
    assert not (out / ".outdated").exists()
    for note in ("mine 1", "mine 2"):
        (out / first.name / "notes.txt").write_text(note)
        change(first)
        assert "is kept as" in dist_ad("detect", *scored[0]).stderr
    assert texts(out / ".outdated") == [b"mine 1", b"mine 2"]


def test_edited_tables_and_pages_are_kept(scored):
    _, source, out = arguments = scored[0]
    commands = [("detect", *arguments), ("evaluate", out, source), ("report", out)]
    assert not any("is kept as" in dist_ad(*command).stderr for command in commands * 2)
    for command, name in zip(commands, ("scores.csv", "metrics.json", "report.html"), strict=True):
        (out / name).write_text(f"mine {name}")
        dist_ad(*command)
    assert len(texts(out / ".outdated")) == len(texts(out)) == 3


def test_a_second_command_on_a_folder_waits_for_the_first(scored):
    (model, _, out), cases = scored
    recipe, order = Model(model).recipe, []

    def second():
        with claimed(out, recipe, cases):
            order.append("second")

    with claimed(out, recipe, cases):
        (draft := out / f".draft-12345678-{cases[0].name}").mkdir()
        (thread := threading.Thread(target=second)).start()
        thread.join(0.3)
        order.append(draft.exists())
    thread.join()
    assert order == [True, "second"] and not draft.exists()


def test_edited_lesions_keep_their_numbers():
    mask, score = np.zeros((30, 8, 8), bool), np.zeros((30, 8, 8))
    mask[1:3, :2, :2] = mask[8:12, :4, :4] = mask[16:18, :2, :2] = True
    score[1:3], score[8:12], score[16:18] = 3, 2, 1
    table = measure(mask, Volume(score + 1, affine := np.diag([4.0, 4, 4, 1])), score)
    voxels, rows = as_edited(Volume(mask, affine), table)
    assert rows == table and (voxels == numbered(mask, score)).all()
    mask[1:3], mask[8], mask[26, 6, 6] = False, False, True
    voxels, rows = as_edited(Volume(mask, affine), table)
    assert [(row["lesion"], row["volume_ml"], row["tlg"]) for row in rows] == [
        (2, 3.072, None),
        (3, 0.512, 1.024),
        (4, 0.064, None),
    ]
    assert (voxels[9, 0, 0], voxels[16, 0, 0], voxels[26, 6, 6]) == (1, 2, 3)


@pytest.mark.filterwarnings("ignore::UserWarning:highdicom")
def test_an_edited_mask_reaches_the_report_the_table_and_the_export(tiny_run, tmp_path):
    scan, raw, out, seg = phantom(3, 25, with_lesions=True), tmp_path / "scans", tmp_path / "out", tmp_path / "seg"
    dicom.save(raw / "p/pet", dicom.slices(scan.suv, "PT"))
    dicom.save(raw / "p/ct", dicom.slices(Volume(scan.ct, scan.suv.affine), "CT"))
    dist_ad(*(command := ("detect", tiny_run / "model", raw, out, "threshold=1")))
    dist_ad("export", out, raw, seg)
    mask, table = read_nifti(file := out / "p/mask.nii.gz"), read_csv(out / "p/lesions.csv")
    kept = numbered(mask.voxels > 0, read_nifti(out / "p/anomaly.nii.gz").voxels) > 1
    # As a viewer saves it, with other axes.
    write_nifti(file, Volume(kept, mask.affine).aligned_with(-np.eye(3)))
    volume = sum(float(row["volume_ml"]) for row in table[1:])

    dist_ad("report", out)
    assert f"Volume: {volume:.1f} ml" in (text := (out / "report.html").read_text()) and "mask was edited" in text
    assert float((row := only(read_csv(out / "scores.csv")))["tumour_volume_ml"]) == pytest.approx(volume)
    assert "0 of 1" in dist_ad(*command).stderr and only(read_csv(out / "scores.csv")) == row and row["edited"] == "1"
    dist_ad("export", out, raw, seg)
    segments = highdicom.seg.segread(seg / "p.dcm").SegmentSequence
    assert [own.SegmentLabel for own in segments] == [f"Lesion {row['lesion']}" for row in table[1:]]
    assert {own.SegmentAlgorithmType for own in segments} == {"SEMIAUTOMATIC"} and only(seg.iterdir())

    (theirs := pydicom.dcmread(seg / "p.dcm")).SeriesDescription = "mine"
    theirs.save_as(seg / "p.dcm")
    dist_ad("export", out, raw, seg)
    assert pydicom.dcmread(seg / ".outdated/p.dcm").SeriesDescription == "mine"
