import os
import re
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import tifffile

from dist_ad.api import UserError, load_model, open_store, pet_scan
from tests.support import REPOSITORY, only, read_csv

FP32 = "runtime.precision=fp32"


def test_a_pet_scan_gets_what_detect_wrote_from_a_store_a_path_or_arrays(tiny_run):
    model, store = load_model(str(tiny_run / "model"), FP32), open_store(only(tiny_run.glob("stages/store-*")))
    row = max(read_csv(tiny_run / "detections/scores.csv"), key=lambda row: int(row["lesions"]))
    scan, folder = store[row["case"]], tiny_run / "detections" / row["case"]
    raw = only(tiny_run.glob(f"stages/phantoms-*/scans/test/{row['case'].removeprefix('test_')}"))
    for given in (scan, raw, pet_scan(scan.suv.voxels.astype(float), scan.suv.affine, scan.ct)):
        result = model.score(given)
        assert (result.score, result.flagged) == (float(row["score"]), True)
        for name, values in (("anomaly", result.map), ("mask", result.mask), ("healed", result.healed)):
            np.testing.assert_array_equal(values, nib.load(folder / f"{name}.nii.gz").get_fdata())
        assert [{k: str(v) for k, v in own.items()} for own in result.lesions] == read_csv(folder / "lesions.csv")
    assert len(store) == 10 and "nobody" not in store
    for mistake, cause in (
        (lambda: model.score(raw.parent), "There are 3 scans"),
        (lambda: model.score(pet_scan(scan.suv.voxels, scan.suv.affine)), "attends to CT"),
        (lambda: pet_scan(scan.ct, scan.suv.affine), "swapped"),
        (lambda: pet_scan(scan.suv.voxels, np.eye(3)), "4x4"),
        (lambda: open_store(raw), "not a store"),
    ):
        with pytest.raises(UserError, match=cause):
            mistake()


def test_a_b_scan_gets_what_detect_wrote(tiny_oct_run):
    model, store = load_model(tiny_oct_run / "model", FP32), open_store(only(tiny_oct_run.glob("stages/b-scans-*")))
    row = read_csv(tiny_oct_run / "detections/scores.csv")[0]
    for given in (store[row["case"]], store[row["case"]].pixels / 255, row["source"]):
        result = model.score(given)
        assert result.score == pytest.approx(float(row["score"]), rel=1e-4) and result.flagged == int(row["flagged"])
        np.testing.assert_allclose(
            result.map, tifffile.imread(tiny_oct_run / "detections" / row["case"] / "anomaly.tif"), atol=1e-4
        )
    with pytest.raises(UserError, match="2D array"):
        model.score(np.zeros((3, 64, 64)))


def test_the_manuals_example_runs(tiny_run, tmp_path, monkeypatch, capsys):
    (tmp_path / "runs").mkdir()
    links = {"runs/pet_performer": ".", "NEW_SCANS": "stages/phantoms-*/scans/test", "STORE": "stages/store-*"}
    for name, pattern in links.items():
        (tmp_path / name).symlink_to(tiny_run if pattern == "." else only(tiny_run.glob(pattern)))
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/api.md").read_text(), re.DOTALL)[1])
    assert capsys.readouterr().out.count("phantom-test") == 3


@pytest.mark.skipif("libgomp" not in Path("/proc/self/maps").read_text(), reason="another OpenMP")
@pytest.mark.parametrize(("own", "spins"), [({}, 10000), ({"OMP_WAIT_POLICY": "passive"}, 0)])
def test_waiting_threads_soon_sleep_unless_the_user_says_otherwise(own, spins):
    inherited = {key: value for key, value in os.environ.items() if "OMP_" not in key}
    environment = inherited | own | {"OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run(
        [sys.executable, "-c", "import dist_ad, torch"], env=environment, capture_output=True, text=True
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in done.stderr
