"""What every detector must do, whether it is built in or comes from an installed package."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel
from safetensors.torch import load

from dist_ad.api import load_model
from dist_ad.config.execution import Execution
from dist_ad.config.layers import leaves
from dist_ad.errors import UserError
from dist_ad.files import read_json
from dist_ad.launch.jobs import load_job
from dist_ad.pipeline import registry
from dist_ad.pipeline.job import stages
from dist_ad.pipeline.shard import find_cases
from tests.support import dist_ad, only, read_csv, weights

FP32 = "runtime.precision=fp32"
#: Each detector takes those that it has.
SMALL = {
    "field_of_view.shape": "16,12,32",
    "data.phantoms.spacing_mm": 25,
    **{"data.phantoms.train": 5, "data.phantoms.val": 4, "data.phantoms.test": 4},
    **{
        "pet_vqgan.crop": "null",
        "ct_vqgan.crop": "null",
        "sampling.sequences": 3,
        "vqgan.side": 32,
        "memory.patches": 64,
    },
}
TRAINING = {"steps": 4, "batch_size": 2, "warmup_steps": 0, "learning_rate": 1e-3}


@pytest.fixture(scope="module", params=registry.detector_names())
def name(request):
    return request.param


def launch(name, run, *more, **options):
    keys = dict(leaves(registry.detector(name).Job))
    trainings = {
        key: TRAINING[last] for key in keys if "training." in key and (last := key.rpartition(".")[2]) in TRAINING
    }
    own = [f"{key}={value}" for key, value in (SMALL | trainings).items() if key in keys]
    common = ["size=demo", "data.source=phantoms", "cluster=local", "runtime.device=cpu", FP32, *own]
    try:
        for stage in stages(load_job(name, common)).values():
            stage.check()
    except UserError as error:
        pytest.skip(str(error))
    saving = "checkpoints.every_steps=2", "logging.validations=1"
    return dist_ad("launch", name, *common, *saving, f"run_dir={run}", *more, **options)


@pytest.fixture(scope="module")
def run(name, once):
    return once(f"contract-{name}", lambda run: launch(name, run))


@pytest.fixture
def scans(run):
    return only(run.glob("stages/phantoms-*/scans"))


OTHER_VALUE = {
    bool: lambda value: not value,
    int: lambda value: value + 8,
    float: lambda value: value / 2 or 0.1,
    tuple: lambda value: tuple(2 * item for item in value),
}


def changed(settings):
    """Each key, and the settings with another value there."""
    for key, value in settings:
        if isinstance(value, BaseModel):
            yield from ((f"{key}.{inner}", settings.model_copy(update={key: own})) for inner, own in changed(value))
        elif other := OTHER_VALUE.get(type(value)):
            yield key, settings.model_copy(update={key: other(value)})


def test_a_number_changes_some_stages_key_unless_it_only_says_how_to_run(name):
    def keys(job):
        return json.dumps([stage.key({}) for stage in stages(job).values()])

    job = load_job(name, ["data.source=phantoms"])
    wrong = [
        key
        for key, other in changed(job)
        if (keys(other) == keys(job)) != (key.split(".")[0] in Execution.model_fields)
    ]
    assert wrong == []


def test_a_run_ends_in_a_model_figures_and_a_report_and_is_not_done_twice(name, run, tmp_path):
    assert read_json(run / "model/model.json")["kind"] == name and read_json(run / "metrics.json")["scans"] == 4
    assert (run / "report.html").read_text().count("<article") == 4
    assert "Validation" in dist_ad("compare", run, "--out", tmp_path / "page.html").stdout
    assert "to do" not in launch(name, run, "--dry-run").stdout


def test_training_carries_on_from_a_checkpoint_to_the_same_weights(name, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", symlinks=True)
    trainings = [folder.name for folder in copy.glob("checkpoints/*")]
    for folder in (copy / path for own in trainings for path in (f"checkpoints/{own}/step-000000004", f"stages/{own}")):
        shutil.rmtree(folder)
    done = launch(name, copy)
    assert done.stderr.count("resuming after step 2") == len(trainings) and weights(copy) == weights(run)


def test_the_commands_and_python_agree_with_the_run_and_follow_moved_files(name, run, scans, tmp_path):
    modality, source, out = (
        registry.detector(name).modality,
        shutil.copytree(scans / "test", tmp_path / "new"),
        tmp_path / "out",
    )
    dist_ad("detect", run / "model", source, out, FP32)
    model, results, expected = (
        load_model(run / "model", FP32),
        modality.results(out),
        modality.results(run / "detections"),
    )
    for (case, scan), record in zip(model.read(source).items(), expected.all(), strict=True):
        result = model.score(scan)
        assert result.map.shape == result.mask.shape == scan.image.shape and result.map.min() >= 0
        assert (result.score, result.flagged) == (pytest.approx(record["score"], rel=1e-3), record["flagged"])
        np.testing.assert_array_equal(results.map(case), expected.map(record["case"]))
        np.testing.assert_allclose(result.map, results.map(case), atol=1e-3)
    dist_ad("evaluate", out, source.rename(tmp_path / "moved"))
    assert read_json(out / "metrics.json")["dice"] == read_json(run / "metrics.json")["dice"]
    dist_ad("report", out)
    assert "Dice" in (out / "report.html").read_text()


def test_calibrating_on_the_validation_scans_gives_the_runs_thresholds_and_normal_scans_alone_will_do(
    run, scans, tmp_path
):
    dist_ad("calibrate", run / "model", scans, tmp_path / "model", FP32)
    ours, theirs = (read_json(folder / "model/model.json") for folder in (tmp_path, run))
    assert ours["calibration"].pop("on") == f"the val split of {scans}" != theirs["calibration"].pop("on")
    assert (
        ours == theirs and weights(tmp_path) == weights(run) and [path.name for path in tmp_path.iterdir()] == ["model"]
    )
    dist_ad("calibrate", run / "model", scans / "val", tmp_path / "normal", "calibration.rule=normal", FP32)
    model = load_model(tmp_path / "normal", FP32)
    cases = find_cases(model.modality, scans / "val")
    normal = [model.score(scan).score for case in cases if case.label_of(scan := case.read()) == "normal"]
    assert model.description.get("scan_threshold", model.description["threshold"]) == pytest.approx(max(normal), 1e-3)


def test_a_bad_case_is_named_and_the_others_finish(name, run, scans, tmp_path):
    source = shutil.copytree(scans / "test", tmp_path / "new")
    bad = find_cases(registry.detector(name).modality, source)[1]
    Path(bad.source).write_bytes(b"cut")
    assert f"  {bad.name}: " in dist_ad("detect", run / "model", source, tmp_path / "out", status=1).stderr
    assert [row["status"] for row in read_csv(tmp_path / "out/scores.csv")] == ["ok", "failed", "ok", "ok"]


def test_aggregate_and_fine_tuning_start_from_the_runs_weights(name, run, tmp_path):
    dist_ad("aggregate", shutil.copytree(run, tmp_path / "run", symlinks=True), tmp_path / "model")
    assert weights(tmp_path) == weights(run)
    planned = launch(name, run, f"init_from={tmp_path / 'model'}", "--dry-run").stdout
    assert all(re.search(rf"{folder.name.split('-')[0]} +to do", planned) for folder in run.glob("checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_two_ranks_train_the_same_weights(name, run, tmp_path, engine):
    # The last network alone: in an earlier one, rounding can tip a token, and so change what the next one learns.
    shutil.copytree(run, tmp_path, symlinks=True, dirs_exist_ok=True)
    last = [stage.name for stage in stages(load_job(name)).values() if stage.batch_size][-1]
    for folder in (*tmp_path.glob(f"checkpoints/{last}-*"), *tmp_path.glob(f"stages/{last}-*")):
        shutil.rmtree(folder)
    launch(name, tmp_path, "ranks_per_node=2", f"engine={engine}")
    assert f"2 rank(s), {engine}" in (tmp_path / "logs/rank0.log").read_text()
    # Adam moves a weight by 1e-3 a step, however small its gradient, so rounding can turn a few of them round.
    ours, theirs = load(weights(tmp_path)), load(weights(run))
    own = [key for key in theirs if key.startswith(f"{last}.") and "weight" in key]
    differences = np.concatenate([(ours[key] - theirs[key]).abs().float().ravel() for key in own])
    assert np.mean(differences > 1e-4) < 1e-3
    assert len(read_csv(tmp_path / "detections/scores.csv")) == 4
