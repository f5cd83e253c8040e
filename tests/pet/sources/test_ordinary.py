"""Archives as people have them, with right answers that do not come from dist_ad."""

import runpy
from functools import cache

import numpy as np
import pytest

from dist_ad.errors import UserError
from dist_ad.oct.modality import OCT
from dist_ad.pet.modality import PET
from dist_ad.pipeline.shard import find_cases
from tests.support import dist_ad, only, shared

PET_CASES = """autopet3 hecktor_2022 hecktor_2025 bids_kbq autopet_mha seg_nrrd zipped_series lungs_minus_gtv
qform_and_sform ct_of_two_spacings ct_with_one_coronal_image ct_beside_its_reformat injection_date_not_shifted"""
OCT_CASES = "img_and_mat jpeg_mask_of_two_classes octdl exif_rotation fundus_panel e2e_of_many_series e2e_patient"
FIGURES = {
    "suv_max": lambda scan: scan.image.max(),
    "suv_factor": lambda scan: scan.notes["suv_factor"],
    "suv_mean_in_mask": lambda scan: scan.image[scan.mask].mean(),
    "has_ct": lambda scan: scan.ct is not None,
    "mask_voxels": lambda scan: scan.mask.sum(),
    "mask_pixels": lambda scan: scan.mask.sum(),
    "shape": lambda scan: list(scan.image.shape),
}


@cache
def builders():
    return runpy.run_path(str(shared("../tools/make_ordinary_inputs.py")))["CASES"]


def identities(cases):
    patients = [case.patient for case in cases]
    return [(case.name, case.split, case.label, patients.index(case.patient)) for case in cases]


@pytest.mark.parametrize("name", [*(f"pet_{n}" for n in PET_CASES.split()), *(f"oct_{n}" for n in OCT_CASES.split())])
def test_each_gives_its_right_answer_from_its_folder_and_from_its_manifest(name, tmp_path):
    expected, modality = builders()[name](shared("."), source := tmp_path / "in"), PET if "pet_" in name else OCT
    dist_ad("manifest", modality.name, source, table := tmp_path / "list.csv")
    cases, listed = find_cases(modality, source), find_cases(modality, table)
    assert identities(cases) == identities(listed)
    counts = {"cases": len(cases), "patients": len({case.patient for case in cases})}
    counts |= {label: sum(case.label == label for case in cases) for label in ("normal", "lesions")}
    counts["volumes"] = len({case.volume for case in cases}) if modality is OCT else None
    assert {key: counts[key] for key in expected.keys() & counts.keys()}.items() <= expected.items()
    scan, again = cases[-1].read(), listed[-1].read()
    for key in expected.keys() & FIGURES.keys():
        assert FIGURES[key](scan) == FIGURES[key](again) == pytest.approx(expected[key], rel=1e-3), key
    if "ct_" in name[4:]:
        builders()["pet_lungs_minus_gtv"](shared("."), tmp_path / "even")
        # Above these planes, every other slice of one of them is missing.
        assert np.abs(scan.ct - only(find_cases(PET, tmp_path / "even")).read().ct)[..., :22].max() <= 1
    if name == "pet_autopet3":
        assert [case.split for case in cases] == ["train", "train", "val"] and scan.notes["tracer"] == "FDG"


def test_dcm2niix_needs_the_weight_that_its_sidecar_lacks(tmp_path):
    builders()["pet_dcm2niix_names"](shared("."), tmp_path)
    case = only(find_cases(PET, tmp_path))
    assert case.has_ct
    with pytest.raises(UserError, match=r"Bq/ml.*weight_kg"):
        case.read()
