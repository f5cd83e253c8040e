"""Both OCT jobs, and the commands on their models, as a user runs them."""

import shutil
import subprocess

import numpy as np
import pytest
import tifffile
from PIL import Image
from sklearn import metrics as sk

from dist_ad.config.networks import Backbone
from dist_ad.errors import UserError
from dist_ad.files import read_json
from dist_ad.oct.anatomy.roi import white_border
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.pipeline.calibrate import recalibrate
from dist_ad.pipeline.shard import find_cases
from dist_ad.train.pretrained import backbone_weights
from tests.oct.test_formats import write_meta_image
from tests.support import board, detect, dist_ad, only, read_csv, shared, torchrun, weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    try:
        backbone_weights(Backbone())
    except UserError as error:
        pytest.skip(str(error))
    run = tmp_path_factory.mktemp("features") / "run"
    smaller = "outline.training.steps=200", "data.phantoms.train=48"
    dist_ad("launch", "oct_features", "size=demo", "data.source=phantoms", "cluster=local", f"run_dir={run}", *smaller)
    return run


@pytest.mark.slow
def test_the_demo_needs_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = dist_ad("demo", "oct", "vqgan.training.steps=10", "data.phantoms.train=8", cwd=tmp_path)
    run = tmp_path / "runs/demo-oct"
    assert str(run / "report.html") in done.stdout and "synthetic phantoms" in (run / "report.html").read_text()
    assert board(only(run.glob("tensorboard/vqgan-*"))).Tags()["images"]


@pytest.mark.slow
def test_the_feature_detector_finds_lesions_and_its_figures_are_scikit_learns(run):
    metrics, rows = read_json(run / "metrics.json"), read_csv(run / "detections/scores.csv")
    assert metrics["auroc"] > 0.9 and metrics["pixel_ap"] > 0.4
    scans = {entry.name: entry.read() for entry in find_cases(OCT, only(run.glob("stages/phantoms-*/scans")))}
    labels, flags = [scans[row["case"]].label == "lesions" for row in rows], [row["flagged"] == "1" for row in rows]
    truths = np.array(
        [
            scans[row["case"]].mask if label else np.zeros((256, 384), bool)
            for row, label in zip(rows, labels, strict=True)
        ]
    )
    maps = np.array([tifffile.imread(run / "detections" / row["case"] / "anomaly.tif") for row in rows])
    masks = np.array([np.array(Image.open(run / "detections" / row["case"] / "mask.png")) == 255 for row in rows])
    pairs = [(truth.ravel(), mask.ravel()) for truth, mask in zip(truths, masks, strict=True) if truth.any()]
    expected = {
        "auroc": sk.roc_auc_score(labels, [float(row["score"]) for row in rows]),
        "f1": sk.f1_score(labels, flags),
        "accuracy": sk.accuracy_score(labels, flags),
        "dice": np.mean([sk.f1_score(*pair) for pair in pairs]),
        "miou": np.mean([sk.jaccard_score(*pair) for pair in pairs]),
        "pooled_dice": sk.f1_score(truths.ravel(), masks.ravel()),
        "pixel_ap": sk.average_precision_score(truths.ravel(), maps.ravel()),
    }
    assert maps.dtype == np.float32 and {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_volume_gets_a_score_an_en_face_map_and_areas(run, tmp_path):
    (source := tmp_path / "in").mkdir()
    frames = [phantom(seed, seed in (2, 3)) for seed in range(5)]
    write_meta_image(source / "oct.mhd", np.stack([pixels for pixels, _ in frames]))
    Image.fromarray(np.zeros((64, 64), np.uint8)).save(source / "blank.png")
    assert "blank: It shows no retina" in dist_ad("detect", run / "model", source, tmp_path / "out", status=1).stderr
    [blank, *rows], [volume] = read_csv(tmp_path / "out/scores.csv"), read_csv(tmp_path / "out/volumes.csv")
    assert (blank["status"], blank["flagged"]) == ("failed", "")
    area = int(rows[2]["area_pixels"])
    assert area > 0 and float(rows[2]["area_mm2"]) == pytest.approx(area * 0.004 * 0.012, abs=1e-6)
    assert (volume["score"], volume["flagged"], volume["b_scans"]) == (
        min(rows[2]["score"], rows[3]["score"], key=float),
        "1",
        "5",
    )
    assert float(volume["volume_mm3"]) == pytest.approx(sum(float(row["area_mm2"]) for row in rows) * 0.05, abs=1e-6)
    en_face = tifffile.imread(tmp_path / "out/_volumes/oct/en_face.tif")
    row, column = np.unravel_index(en_face.argmax(), en_face.shape)
    assert en_face.shape == (5, 384) and frames[row][1][:, column].any()


@pytest.mark.slow
def test_normal_scans_of_a_new_site_give_the_chosen_specificities(run, tmp_path):
    (source := tmp_path / "site").mkdir()
    for seed in range(19):
        pixels = phantom(seed, False)[0]
        # An export's border is white at any site. As a grey bar, it would make the scan unreliable.
        Image.fromarray(np.where(white_border(pixels), pixels, pixels // 2 + 30)).save(source / f"{seed}.png")
    options = "calibration.specificity=0.75", "calibration.pixel_specificity=0.99"
    dist_ad("calibrate", run / "model", source, tmp_path / "model", *options)
    assert weights(tmp_path) == weights(run)
    results = detect(tmp_path / "model", find_cases(OCT, source), tmp_path / "out").all()
    assert sum(not result["flagged"] for result in results) == 15
    assert 0.0095 < sum(result["area_pixels"] for result in results) / (19 * 256 * 384) <= 0.01
    with pytest.raises(UserError, match="already holds a model"):
        recalibrate(run / "model", source, run / "model", [])


@pytest.mark.slow
def test_an_external_set_is_scored_on_its_own_grids_evaluated_and_reported(run, tmp_path):
    source = shared("oct-formats/kermany")
    detect(run / "model", find_cases(OCT, source), tmp_path)
    for row in read_csv(tmp_path / "scores.csv"):
        assert Image.open(row["source"]).size == Image.open(tmp_path / row["case"] / "anomaly.tif").size
    assert "95% over patients" in dist_ad("evaluate", tmp_path, source).stdout
    dist_ad("report", tmp_path)
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 15


@pytest.mark.slow
def test_ranks_give_the_same_scores_and_a_rerun_does_nothing(tiny_oct_run, tmp_path):
    source = only(tiny_oct_run.glob("stages/phantoms-*/scans")) / "test"
    command = "detect", tiny_oct_run / "model", source, tmp_path, "runtime.precision=fp32", "runtime.device=CPU"
    subprocess.run([*torchrun(2), "-m", "dist_ad", *command], check=True, timeout=200)
    ours, alone = (
        [float(row["score"]) for row in read_csv(out / "scores.csv")] for out in (tmp_path, tiny_oct_run / "detections")
    )
    assert ours == pytest.approx(alone, rel=1e-5) and len(ours) == 20
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    detect(command[1], find_cases(OCT, source), tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")} == written


@pytest.mark.slow
def test_aggregate_averages_the_outline_network_and_calibrates_it(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", symlinks=True)
    dist_ad("aggregate", copy, tmp_path / "model", "--average", "2")
    ours, last = (read_json(folder / "model/model.json") for folder in (tmp_path, run))
    assert ours["weights_digest"] != last["weights_digest"] and ours["threshold"] != last["threshold"]
