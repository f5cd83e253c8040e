"""One vocabulary of labels and one rule for patients serve folders and manifests."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_ad.oct.modality import OCT
from dist_ad.pipeline.shard import find_cases
from dist_ad.sources.labels import of_cell
from dist_ad.sources.patients import patient_key
from dist_ad.sources.places import places
from tests.oct.test_layouts import fill
from tests.support import dist_ad, read_csv


@pytest.mark.parametrize(
    ("label", "cells"),
    [
        ("normal", "Normal.|Normal eye|healthy control|WNL|No finding|neg|Controls|0|0.0|NO|tumour-free|NEGATIVE"),
        ("normal", "within normal limits|no evidence of disease"),
        ("lesions", "Normal-tension glaucoma|LUNG_CANCER|non-Hodgkin lymphoma|1|wet AMD|abnormal|DME (severe)|Lesions"),
        ("unknown", "?|pending|DME?|ungradable|suspected melanoma"),
        (None, "2|group B|no DME|not normal|DME control|abc|normal fundus, odd OCT"),
        (None, "DME absent|r/o DME|DR grade 0|disease: none|kein Tumor|diagnosis|lymphoma in remission"),
    ],
)
def test_labels(label, cells):
    assert {cell: of_cell(cell) for cell in cells.split("|")} == dict.fromkeys(cells.split("|"), label)


def of_folders(*names):
    return places("scans", [(Path(name).parts, "") for name in names])


@pytest.mark.parametrize(
    "pair",
    [
        "train/P001 test/p001",
        "train/sub-01_ses-1 test/sub-01_ses-2",
        "train/baseline/p1 test/followup/p1",
        "train/alice_baseline test/Alice/visit 2",
        "train/negative/p1/a test/lymphoma/P-01/b",
        "train/PETCT_0011f3deaf/x test/fdg_0011f3deaf_03-23-2003-NA",
        "train/Smith_OD test/Smith_OS",
        "train/FDG/STS_001 test/Essen/STS_001",
        "train/siteA/patient7 test/siteB/patient7_2020-01-31",
    ],
)
def test_one_patient_has_one_key_in_both_splits(pair):
    first, second, other = (
        patient_key(place.patient) for place in of_folders(*re.split(" (?=test)", pair), "train/p11")
    )
    assert first == second != other


@given(
    st.integers(0, 10**6),
    st.integers(0, 10**6),
    st.sampled_from(["{}", "P{:04d}", "sub-{}", "NCT_PRE_{:03d}", "01-L-{}", "1_{}"]),
)
def test_other_numbers_are_other_patients(first, second, form):
    assert (patient_key(form.format(first)) == patient_key(form.format(second).swapcase())) == (first == second)


@pytest.mark.parametrize(
    "expected",
    [
        {"Normal-tension glaucoma/p1": "lesions", "normal/p2": "normal", "Controls/p3": "normal"},
        {"DME/p2/control": "lesions", "DME/p2/first": "lesions", "healthy/p3": "normal"},
        {"FDG-PET-CT-Lesions/p1": "unknown", "FDG-PET-CT-Lesions/p2": "unknown"},
        {"lymphoma/controls/p1": "normal", "lymphoma/p2": "unknown"},
        {"0_normal/a": "normal", "1_dme/b": "lesions"},
        {"HPV/negative/p1": "unknown", "HPV/positive/p2": "unknown"},
        {"0/a": "unknown", "1/b": "unknown", "normal/c": "normal"},
    ],
)
def test_classes_of_folders(expected):
    found = of_folders(*expected)
    assert [place.label for place in found] == list(expected.values()) and not any(p.question for p in found)


def test_patients_inside_a_class_stay_apart():
    assert [place.patient for place in of_folders("negative/a", "negative/b", "healthy/c")] == ["a", "b", "c"]


@pytest.mark.parametrize("odd", ["groupB/2_a.png", "stage 3/2_a.png", "DME/000_normal.png", "DME/p2/normal/a.png"])
def test_an_unknown_word_stops_all_but_detect_until_a_manifest_settles_it(odd, tmp_path, tiny_oct_run):
    source, table = fill(tmp_path / "in", "normal/1_a.png", odd), tmp_path / "list.csv"
    assert odd.split("/")[0].lower() in dist_ad("shard", "oct", source, tmp_path / "store", status=1).stderr
    assert len(find_cases(OCT, source, needs_labels=False)) == 2
    dist_ad("manifest", "oct", source, table)
    row = next(row for row in read_csv(table) if row["unresolved"])
    assert "unresolved" in dist_ad("shard", "oct", table, tmp_path / "store", status=1).stderr
    lines = [line for line in table.read_text().splitlines() if row["case"] not in line]
    for label, status in (("B", 1), ("disease", 0)):
        cells = row | {"label": label, "unresolved": ""}
        table.write_text("\n".join([*lines, ",".join(cells.values()), "Total,2"]))
        assert ("the label 'B'" in dist_ad("shard", "oct", table, tmp_path / "store", status=status).stderr) == status
    assert sorted(case.label for case in find_cases(OCT, tmp_path / "store")) == ["lesions", "normal"]
