import json

import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset

from dist_ad.errors import UserError
from dist_ad.imaging.nifti import read_nifti
from dist_ad.imaging.resample import resample_mask
from dist_ad.pet.sources.suv import PHILIPS_BQML_FACTOR, PHILIPS_SUV_FACTOR, suv_conversion
from tests.support import discover

OBJECTS = "0_0 1_0 2_0 2_1 2_2 2_3 2_4 2_5 3_0 3_1 3_2 3_3 3_4 4_0 4_1 4_2 5_0"
VENDORS = {
    "SIEMENS": 4.2748316e-4,
    "GE_MEDICAL_AND_BQML": 5.3673877e-4,
    "PHILIPS_BQML": 7.463747e-4,
    "PHILIPS_CNTS_AND_BQML_SUV": 5.51e-4,
    "PHILIPS_CNTS_AND_SUV": 7.28e-4,
    "BQML_AC_DT_lessThan_S_DT_SIEMENS": 4.0691569e-4,
    "CPS_AND_BQML_AC_DT_-_S_DT": 2.6503313e-4,
    "RADIOPHARM_DATETIME_UNDEFINED": 3.7210892e-4,
}
ONE_HALF_LIFE_LATER = {
    "Units": "BQML",
    "DecayCorrection": "START",
    "PatientWeight": 70,
    "SeriesDate": "20250102",
    "SeriesTime": "003000",
    "AcquisitionTime": "003000",
    "RadionuclideTotalDose": 350e6,
    "RadionuclideHalfLife": 3600,
    "RadiopharmaceuticalStartTime": "233000",
}


@pytest.fixture(autouse=True)
def _accept_sloppy_values(monkeypatch):
    monkeypatch.setattr(pydicom.config.settings, "writing_validation_mode", pydicom.config.IGNORE)


def header(facts):
    dataset, tracer = Dataset(), Dataset()
    philips = facts.get("PhilipsPETPrivateGroup", {})
    for name, tag in (
        ("SUVScaleFactor", PHILIPS_SUV_FACTOR),
        ("ActivityConcentrationScaleFactor", PHILIPS_BQML_FACTOR),
    ):
        if name in philips:
            dataset.add_new(tag, "UN", philips[name].encode())
    for keyword, value in facts.items():
        if keyword != "PhilipsPETPrivateGroup":
            setattr(tracer if keyword.startswith("Radio") else dataset, keyword, value)
    dataset.RadiopharmaceuticalInformationSequence = [tracer]
    return dataset


def test_a_scan_after_midnight():
    assert suv_conversion([header(ONE_HALF_LIFE_LATER)]).factors == pytest.approx([70_000 / 175e6])


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("PatientWeight", None),
        ("PatientWeight", 0),
        ("PatientWeight", 70_000),
        ("RadionuclideTotalDose", -1),
        ("RadionuclideHalfLife", None),
        ("RadiopharmaceuticalStartTime", ""),
        ("DecayCorrection", ""),
        ("Units", "PROPCNTS"),
    ],
)
def test_a_missing_fact_is_refused_by_name(keyword, value):
    with pytest.raises(UserError, match=keyword):
        suv_conversion([header(ONE_HALF_LIFE_LATER | {keyword: value})])


def test_an_injection_after_the_scan_is_refused():
    with pytest.raises(UserError, match="injection time"):
        suv_conversion([header(ONE_HALF_LIFE_LATER | {"RadiopharmaceuticalStartTime": "003100"})])


@pytest.mark.parametrize("name", OBJECTS.split())
def test_reference_objects(real_dicom, name):
    folder = real_dicom("suv-reference") / f"DRO_{name}"
    [study] = discover(folder)
    suv = study.read().suv
    inside = suv.voxels[resample_mask(read_nifti(folder / "mask" / "DRO_mask.nii.gz"), suv.grid)]
    assert np.percentile(inside, [0, 50, 100]) == pytest.approx([0.2, 1, 4], abs=0.03 if name == "2_3" else 0.005)


@pytest.mark.parametrize("name", VENDORS)
def test_vendor_headers(real_dicom, name):
    instances = json.loads((real_dicom("vendor-headers") / f"{name}-instances.json").read_text())
    assert suv_conversion(list(map(header, instances))).factors[0] == pytest.approx(VENDORS[name], rel=1e-6)
