"""What the pipeline does for every modality."""

import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from dist_ad import __version__
from dist_ad.errors import UserError
from dist_ad.files import read_json, write_json
from dist_ad.oct.modality import OCT
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pipeline.detect import detect
from dist_ad.pipeline.detector import Detector
from dist_ad.pipeline.job import Evaluate
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.predictor import Predictor
from dist_ad.pipeline.shard import find_cases, listed
from tests.support import REPOSITORY, TINY, TINY_OCT, dist_ad, only, read_csv


@pytest.fixture(params=[(PET, TINY, "tiny_run"), (OCT, TINY_OCT, "tiny_oct_run")], ids=["pet", "oct"])
def kind(request, tmp_path):
    """A modality, its tiny job, and a copy of that job's run."""
    modality, job, run = request.param
    return modality, job, shutil.copytree(request.getfixturevalue(run), tmp_path / "run", symlinks=True)


def test_a_scan_that_cannot_be_read_stops_a_job_unless_it_may_be_skipped(kind, tmp_path):
    modality, job, run = kind
    source = shutil.copytree(only(run.glob("stages/phantoms-*/scans")), tmp_path / "scans")
    bad, *others = (case for case in find_cases(modality, source) if case.split == "test")
    Path(bad.source).write_bytes(b"cut")
    launch = "launch", *job, f"run_dir={run}", f"data.source={source}"
    assert re.search(f"{bad.name}: .*\n.*skip_bad_cases", dist_ad(*launch, status=1).stderr)
    assert f"{bad.name} is skipped" in dist_ad(*launch, "data.skip_bad_cases=true").stderr
    failed, *rest = read_csv(run / "detections/scores.csv")
    assert (failed["case"], failed["status"], failed["flagged"]) == (bad.name, "failed", "") and failed["reason"]
    assert [row["case"] for row in rest] == [case.name for case in others]
    assert [read_json(run / "metrics.json")[key] for key in ("scans", "failed_scans")] == [len(others) + 1, 1]


def test_so_does_a_scan_that_cannot_be_scored(kind, monkeypatch):
    modality, job, run = kind
    bad, *others = listed(modality, only(run.glob("stages/shard-*/test.json")))
    pixels, checked = bad.read().image, Predictor.checked

    def refusing(self, scan, *rest):
        if np.array_equal(scan.image, pixels):
            raise UserError("It is odd.")
        return checked(self, scan, *rest)

    monkeypatch.setattr(Predictor, "checked", refusing)
    shutil.rmtree(only(run.glob("stages/detect-*")))
    assert f"{bad.name}: It is odd." in dist_ad("launch", *job, f"run_dir={run}", status=1).stderr
    dist_ad("launch", *job, f"run_dir={run}", "data.skip_bad_cases=true")
    assert [read_json(run / "metrics.json")[key] for key in ("scans", "failed_scans")] == [len(others) + 1, 1]


@pytest.mark.parametrize("step", ["prepared", "infer", "checked"])
def test_a_scan_that_runs_out_of_memory_fails_alone(tiny_oct_run, tmp_path, monkeypatch, step):
    model, cases = Model(tiny_oct_run / "model"), listed(OCT, only(tiny_oct_run.glob("stages/shard-*/test.json")))
    predictor, pixels = model.predictor, cases[1].read().image
    plain, prepared, views = getattr(predictor, step), predictor.prepared, []

    def noting(scan):
        found = prepared(scan)
        views.extend([found[1]] if np.array_equal(scan.image, pixels) else [])
        return found

    def greedy(first, *rest):
        if step == "infer" and any(view is own for view in first for own in views):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        if step != "infer" and np.array_equal(first.image, pixels):
            (torch.empty if step == "checked" else np.empty)(1 << 58)
        return plain(first, *rest)

    monkeypatch.setattr(predictor, "prepared", noting)
    monkeypatch.setattr(predictor, step, greedy)
    failures, _ = detect(model, cases, tmp_path)
    assert list(failures) == [cases[1].name] and "needs more memory" in failures[cases[1].name]
    assert sum(bool(row["score"]) for row in read_csv(tmp_path / "scores.csv")) == len(cases) - 1 > 1


def test_a_raised_version_redoes_its_stage_and_what_that_changes(kind, monkeypatch):
    _, job, run = kind

    def redone():
        return re.findall(r"(\w+): finished in", dist_ad("launch", *job, f"run_dir={run}").stderr)

    monkeypatch.setattr(Evaluate, "version", 2, raising=False)
    assert redone() == ["evaluate"]
    monkeypatch.setattr(Detector, "version", 2)
    assert redone() == ["sample", "calibrate", "detect", "evaluate", "report"]


def test_calibration_carries_on_after_a_stop_and_takes_no_threshold(kind, tmp_path, monkeypatch):
    arguments = "calibrate", kind[2] / "model", only(kind[2].glob("stages/phantoms-*/scans")), tmp_path / "new/model"
    assert "sets the thresholds" in dist_ad(*arguments, "threshold=3", status=1).stderr
    assert "calibration.rule" in dist_ad(*arguments, "calibration.rules=normal", status=1).stderr
    with monkeypatch.context() as patch:
        patch.setattr(kind[0], "calibrate", lambda *_: signal.default_int_handler(0, None))
        dist_ad(*arguments, status=130)
    assert "sample: 0 of" in dist_ad(*arguments).stderr and only((tmp_path / "new").iterdir()).name == "model"


def test_a_recalibrated_model_keeps_the_sampling_that_its_threshold_rests_on(tiny_run, tmp_path):
    dist_ad(
        "calibrate", tiny_run / "model", only(tiny_run.glob("stages/store-*")), tmp_path / "m", "sampling.sequences=2"
    )
    assert Model(tmp_path / "m").predictor.sampling.sequences == 2


def test_another_modalitys_store_and_a_changed_image_are_refused(tiny_run, tiny_oct_run, tmp_path):
    done = dist_ad(
        "detect", tiny_run / "model", only(tiny_oct_run.glob("stages/b-scans-*")), tmp_path / "out", status=1
    )
    assert "is a store of OCT B-scans, and PET/CT scans are needed" in done.stderr
    write_scan(tmp_path / "raw/a", phantom(0, 40, True))
    dist_ad("detect", tiny_run / "model", tmp_path / "raw", tmp_path / "out")
    write_scan(tmp_path / "raw/a", phantom(1, 40, True))
    assert "or it has changed" in dist_ad("evaluate", tmp_path / "out", tmp_path / "raw", status=1).stderr


def test_a_plan_of_a_later_release_is_refused(kind):
    write_json(kind[2] / "plan.json", read_json(kind[2] / "plan.json") | {"format_version": 99})
    for command in (("status", kind[2]), ("launch", *kind[1], f"run_dir={kind[2]}")):
        assert "format version 99" in dist_ad(*command, status=1).stderr


def test_the_generic_layers_name_no_modality_and_no_package_is_crowded():
    package = REPOSITORY / "dist_ad"
    generic = [
        package / "cli.py",
        *(p for name in ("launch", "comparison", "data", "config", "pipeline") for p in (package / name).glob("*.py")),
    ]
    naming = [path.name for path in generic if re.search(r"(?i)(?<![a-z])(pet|oct)(?![a-z])", path.read_text())]
    assert sorted(naming) == ["registry.py", "upgrade.py"]
    assert max(len(list(path.parent.glob("*.py"))) for path in package.rglob("__init__.py")) <= 15


def test_the_version():
    assert dist_ad("--version").stdout == f"dist-ad {__version__}\n"
