"""Launching on this machine: what is skipped, what is redone, and what is refused."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from dist_ad.files import read_json
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pipeline.registry import DETECTORS
from tests.support import REPOSITORY, TINY, dist_ad, in_a_process, only, read_csv


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "moved run", symlinks=True)


def redone(run, *overrides):
    return re.findall(r"(\w+): finished in", dist_ad("launch", *TINY, f"run_dir={run}", *overrides).stderr)


def test_a_run_folder_explains_itself(tiny_run):
    for name in ("config.yaml", "logs/rank0.log", "tensorboard", "checkpoints", "metrics.json", "report.html"):
        assert (tiny_run / name).exists()
    assert sorted(path.name for path in (tiny_run / "model").iterdir()) == ["model.json", "weights.safetensors"]
    assert only(tiny_run.glob("code/*/dist_ad/pet/modality.py")).is_file()
    assert "to do" not in dist_ad("launch", tiny_run / "config.yaml", "--dry-run").stdout


def test_a_changed_setting_redoes_only_what_it_reaches_and_the_old_work_is_kept(run, tiny_run):
    assert redone(run) == []
    after_training = ["sample", "calibrate", "detect", "evaluate", "report"]
    assert redone(run, "ct_vqgan.training.steps=2") == ["ct_vqgan", "tokenise", "performer", *after_training]
    assert read_json(run / "model/model.json") != read_json(tiny_run / "model/model.json")
    assert redone(run) == []
    assert read_json(run / "model/model.json") == read_json(tiny_run / "model/model.json")


def test_a_pet_only_model_with_exact_attention_trains_on_normal_scans_from_a_store(tmp_path):
    for number in range(8):
        write_scan(tmp_path / "raw" / f"p{number}", phantom(number, 25, with_lesions=number < 2))
        (tmp_path / "raw" / f"p{number}" / "CTres.nii.gz").unlink()
    subprocess.run([sys.executable, REPOSITORY / "shards/pet.py", tmp_path / "raw", tmp_path / "store"], check=True)
    run, source = tmp_path / "run", f"data.source={tmp_path / 'store'}"
    assert "It has no CT" in dist_ad("launch", *TINY, f"run_dir={run}", source, status=1).stderr
    options = "performer.network.use_ct=false", "performer.network.attention=exact", "data.normal_only=true"
    assert "ct_vqgan" not in redone(run, source, *options, "method=paper")
    trained_on = read_json(only(run.glob("stages/shard-*/train.json")))["cases"]
    assert trained_on and not {"p0", "p1"} & set(trained_on)
    assert len(read_csv(run / "detections/scores.csv")) == 1


@pytest.mark.slow
def test_fine_tuning_starts_from_the_given_model(tiny_run, tmp_path):
    still = [f"{name}.training.learning_rate=1e-9" for name in ("pet_vqgan", "ct_vqgan", "performer")]
    redone(tmp_path / "run", f"init_from={tiny_run / 'model'}", "seed=5", *still)
    before, after = (load_file(run / "model/weights.safetensors") for run in (tiny_run, tmp_path / "run"))
    for name in (name for name in before if name.endswith("weight")):
        torch.testing.assert_close(after[name], before[name])


def test_missing_data_is_said_and_nothing_falls_back_to_phantoms(tmp_path):
    done = dist_ad("launch", REPOSITORY / "jobs/pet_performer.yaml", cwd=tmp_path, status=1)
    assert f"there is no folder {tmp_path / 'data/pet'}" in done.stderr and not list(tmp_path.iterdir())


def test_a_folder_that_is_not_a_run_keeps_its_files(tmp_path):
    (tmp_path / "model").mkdir()
    assert "'model' would be lost" in dist_ad("launch", *TINY, f"run_dir={tmp_path}", status=1).stderr


def imported_by(code, names):
    script = f"import sys; {code}; print('loaded:', *[name for name in {names} if name in sys.modules])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return done.stdout.rpartition("loaded:")[2].split()


@pytest.mark.parametrize("job", DETECTORS)
def test_planning_imports_no_torch_and_no_numpy(job):
    launch = f"launch('{job}', ['data.source=phantoms'], dry_run=True)"
    code = f"from dist_ad.launch.launch import launch; {launch}"
    assert imported_by(code, ["torch", "numpy", "yaml"]) == ["yaml"]


def test_work_from_a_store_needs_no_dicom_mpi_or_deepspeed():
    # Blocked, not looked for: nibabel imports pydicom wherever it is installed.
    modules = "dist_ad.pet.space.preparing, dist_ad.pipeline.calibrate, dist_ad.pet.results"
    code = f"sys.modules['pydicom'] = None; import {modules}"
    assert imported_by(code, ["torch", "SimpleITK", "mpi4py", "deepspeed"]) == ["torch"]


def test_ranks_run_the_frozen_code_and_not_the_checkout(run):
    with only(run.glob("code/*/dist_ad/launch/plan.py")).open("a") as frozen:
        frozen.write("print('from the frozen copy')\n")
    assert "from the frozen copy" in in_a_process("launch", *TINY, f"run_dir={run}", cwd=REPOSITORY).stdout
