from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image

from dist_ad.errors import UserError
from dist_ad.oct import store
from dist_ad.oct.cohort import OctCohort
from dist_ad.oct.modality import OCT
from dist_ad.oct.settings import OctData
from dist_ad.pipeline.shard import find_cases
from dist_ad.sources.places import places
from tests.support import dist_ad, shard_oct, shared


def fill(root, *names, shape=(24, 32)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(
            np.random.default_rng(list(name.encode())).integers(-120, 120, shape).clip(min=0).astype(np.uint8)
        ).save(root / name)
    return root


@pytest.mark.parametrize(
    "expected",
    [
        {
            "OCT2017/train/CNV/CNV-103-1.jpeg": ("train", "lesions", "103"),
            "OCT2017/test/NORMAL/NORMAL-103-9.jpeg": ("test", "normal", "103"),
        },
        {"NORMAL-7-1.jpeg": (None, "normal", "7"), "DRUSEN-8-1.jpeg": (None, "lesions", "8")},
        {
            "Set/AMD1/TIFFs/8bitTIFFs/01.tif": (None, "lesions", "amd1"),
            "Set/NORMAL12/TIFFs/8bitTIFFs/01.tif": (None, "normal", "normal12"),
        },
        {
            "Train/Normal/12_OD_o_1.jpg": ("train", "normal", "12"),
            "Valid/Hole/13_OI.jpg": ("val", "lesions", "13"),
            "Valid/Normal/14 a.jpg": ("val", "normal", "14"),
        },
        {
            "train/good/p1/left/1.png": ("train", "normal", "p1"),
            "train/unlabelled/p2/1.png": ("train", "unknown", "p2"),
        },
        {"export/images/p1_a.png": (None, "unknown", "p1"), "export/images/p2_a.png": (None, "unknown", "p2")},
        {"train/001.png": ("train", "unknown", None), "test/001.png": ("test", "unknown", None)},
        {
            "TrainingSet-Cirrus/TRAIN001/oct.mhd": (None, "unknown", "train001"),
            "TrainingSet-Topcon/TRAIN049/oct.mhd": (None, "unknown", "train049"),
        },
        {"P1/normal/01.png": (None, "normal", "p1"), "P2/normal/OS/01.png": (None, "normal", "p2")},
        {
            "normal/OD/11_1.png": (None, "normal", "11"),
            "normal_old/OS/11_2.png": (None, "normal", "11"),
            "unsorted/3_a.png": (None, "unknown", "3"),
        },
    ],
)
def test_what_names_say(expected):
    found = places("DME_2015", [(Path(name).parent.parts, Path(name).stem) for name in expected])
    assert [(place.split, place.label, place.patient) for place in found] == list(expected.values())


def test_real_kermany_names():
    entries = find_cases(OCT, shared("oct-formats/kermany"))
    assert (len(entries), len({entry.patient for entry in entries})) == (15, 14)
    assert sum(entry.label == "normal" for entry in entries) == 5


def test_srinivasan_folders_are_volumes_in_numeric_order(tmp_path):
    entries = find_cases(OCT, fill(tmp_path, *(f"DME2/TIFFs/8bitTIFFs/{n}.tif" for n in (1, 2, 10))))
    assert sorted((entry.volume, entry.position) for entry in entries) == [("DME2", n) for n in (1, 2, 10)]


@pytest.mark.parametrize(
    "names",
    [
        ("a.jpg", "a_mask.png"),
        ("images/a.png", "masks/a.png"),
        ("x/img/1.png", "x/Label/1.tif"),
        ("img_1.png", "mask1.png"),
        ("img_001.png", "img_001_mask.png"),
        ("b.png", "b_mask_fluid.png"),
        ("Ungood/img/3.png", "Ungood/anomaly_mask/3.png"),
        ("test/cyst/000.png", "ground_truth/cyst/000_mask.png"),
        ("a.png", "masks/a_gt.png"),
    ],
)
def test_masks_find_their_scans(tmp_path, names):
    [entry] = find_cases(OCT, fill(tmp_path, *names))
    assert entry.source == str(tmp_path / names[0]) and entry.read().label == "lesions"


def test_a_mask_of_another_size_is_refused(tmp_path):
    [entry] = find_cases(OCT, fill(fill(tmp_path, "a.png"), "a_mask.png", shape=(20, 20)))
    with pytest.raises(UserError, match="is 1 x 20 x 20 pixels, and its scan is 1 x 32 x 24"):
        entry.read()


def test_training_has_normal_scans_alone_and_no_held_out_patient_or_image(tmp_path):
    train = "NORMAL/NORMAL-1-1.png", "NORMAL/NORMAL-2-1.png", "CNV/CNV-3-1.png", "NORMAL/NORMAL-5-1.png"
    source = fill(
        tmp_path / "in", *(f"train/{name}" for name in train), "test/DME/DME-2-1.png", "val/NORMAL/NORMAL-4-1.png"
    )
    (source / "train/NORMAL/NORMAL-5-1.png").write_bytes((source / "val/NORMAL/NORMAL-4-1.png").read_bytes())
    shard_oct((source), tmp_path / "store")
    scans = OCT.store(tmp_path / "store")
    splits = OctCohort(OctData(source="x")).divide([scans.case(name) for name in scans.names()])
    assert [case.name for case in splits["train"]] == ["train_NORMAL_NORMAL-1-1"]


def test_an_empty_mask_is_normal_only_if_all_of_the_patients_are(tmp_path):
    fill(tmp_path, "p1_a.png", "p1_a_mask.png", "p1_b.png", "p2_a.png")
    for name in ("p1_b_mask.png", "p2_a_mask.png"):
        Image.new("L", (32, 24)).save(tmp_path / name)
    assert [entry.read().label for entry in find_cases(OCT, tmp_path)] == ["lesions", "unknown", "normal"]


def test_a_name_that_is_not_utf_8_and_a_manifest_of_paths_alone(tmp_path):
    fill(tmp_path / "in", "train/DME/a.png", "val/NORMAL/b.png")
    (tmp_path / "list.txt").write_text("path\nin/train/DME/a.png\nin/val/NORMAL/b.png\n")
    assert [(e.split, e.label) for e in find_cases(OCT, tmp_path / "list.txt")] == [
        ("train", "lesions"),
        ("val", "normal"),
    ]
    odd = (tmp_path / "in/train/DME/a.png").rename(tmp_path / "in/M\udcfcller.png")
    assert shard_oct(tmp_path / "in", tmp_path / "store") == {}
    assert find_cases(OCT, tmp_path / "store")[0].source == str(odd)


def test_a_manifest_stands_in_for_names(tmp_path):
    fill(tmp_path, "scans/a.png", "scans/b.png", "m.png")
    (tmp_path / "list.csv").write_text(
        "Our scans\n\nFile;Patient ID;Split;Diagnosis;Mask;axial mm;lateral mm\n"
        "scans\\a.png;007;Train;Healthy;;0,004;0,01\n;;;;;;\nscans/b.png;7;TEST;;m.png;;\nscans/c.png;8;val;dme;;;\n"
    )
    a, b, c = find_cases(OCT, tmp_path / "list.csv")
    assert a.patient == b.patient != c.patient and (a.split, b.split, c.label) == ("train", "test", "lesions")
    assert (a.read().label, a.read().spacing_mm, b.read().label) == ("normal", (0.004, 0.01, None), "lesions")
    with pytest.raises(UserError, match="row 7: there is no file"):
        c.read()


def content(root):
    return {path.name: path.read_bytes() for path in root.iterdir() if path.is_file() and path.suffix != ".html"}


def test_the_store_is_the_same_at_any_worker_count_and_after_a_kill_and_keeps_unchanged_tars(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SCANS_PER_TAR", 3)
    source = fill(tmp_path / "in", *(f"1.{n}.png" for n in range(8)))
    for workers in (1, 3):
        assert shard_oct((source), tmp_path / f"{workers}", workers) == {}
    whole = content(tmp_path / "1")
    next((tmp_path / "3").glob("*.index.json")).unlink()
    with pytest.raises(UserError, match="unfinished"):
        find_cases(OCT, tmp_path / "3")
    shard_oct((source), tmp_path / "3")
    assert content(tmp_path / "3") == whole

    fill(source, "0.png", "1.4.png", shape=(30, 30))
    shard_oct((source), tmp_path / "1")
    untouched = content(tmp_path / "1").items() & whole.items()
    assert sum(name.endswith(".tar") for name, _ in untouched) == 2
    shapes = {entry.name: entry.read().pixels.shape for entry in find_cases(OCT, tmp_path / "1")}
    assert len(shapes) == 9 and [name for name, shape in shapes.items() if shape == (30, 30)] == ["0", "1.4"]


def test_plain_webdataset_reads_the_store(tmp_path):
    source = fill(tmp_path / "in", "a.1.png", "b.png", "b_mask.png")
    dist_ad("shard", "oct", source, tmp_path / "store")
    tars = [str(path) for path in (tmp_path / "store").glob("*.tar")]
    a, b = webdataset.WebDataset(tars, shardshuffle=False).decode("l8")
    np.testing.assert_array_equal(a["image.png"], np.array(Image.open(source / "a.1.png")))
    assert (a["json"]["name"], b["json"]["label"], b["roi.png"].shape, "mask.png" in b) == (
        "a.1",
        "lesions",
        (24, 32),
        True,
    )
