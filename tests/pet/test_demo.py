"""The demo's run, and the commands that use its model."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import average_precision_score

from dist_ad import cli
from dist_ad.api import load_model
from dist_ad.data.tar_shards import TarShards
from dist_ad.errors import UserError
from dist_ad.evaluation.metrics import dice
from dist_ad.files import read_json
from dist_ad.imaging.volume import Volume
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pet.scan import Scan
from dist_ad.pipeline.shard import find_cases
from tests.support import board, detect, dist_ad, only, read_csv


def voxels(path):
    return nib.load(path).get_fdata()


@pytest.mark.slow
def test_the_demo_beats_a_suv_threshold_threefold(demo_run):
    run, done = demo_run
    assert str(run / "report.html") in done.stdout and "LPIPS is switched off" in done.stderr
    assert "\x1b" not in done.stderr and "\r" not in done.stderr
    truth, suv, scores, dices = [], [], [], []
    for row in read_csv(run / "detections/scores.csv"):
        truth.append(voxels(row["source"].replace("SUV", "SEG")) > 0)
        suv.append(voxels(row["source"]))
        scores.append(voxels(run / "detections" / row["case"] / "anomaly.nii.gz"))
        if truth[-1].any():
            dices.append(dice(voxels(run / "detections" / row["case"] / "mask.nii.gz") > 0, truth[-1]))
    ours, baseline = (average_precision_score(np.ravel(truth), np.ravel(x)) for x in (scores, suv))
    assert ours >= 3 * baseline and ours > 0.4
    metrics = read_json(run / "metrics.json")
    assert (metrics["auprc"], metrics["suv_threshold_auprc"]) == pytest.approx((ours, baseline), abs=1e-3)
    assert 0.4 < metrics["dice"] == pytest.approx(np.mean(dices))
    assert metrics["best_dice_upper_bound"] >= metrics["dice"]


@pytest.mark.slow
def test_tensorboard_and_the_report_show_the_run(demo_run):
    run, _ = demo_run
    common = {"loss/total", "speed/samples_per_second", "speed/fraction_waiting_for_data", "memory/gib"}
    losses = {f"loss/{name}" for name in ("pixel", "spectral", "commitment", "adversarial", "discriminator")}
    for modality in ("pet", "ct"):
        events = board(only(run.glob(f"tensorboard/{modality}_vqgan-*")))
        assert common | losses | {"codebook/used_fraction"} <= set(events.Tags()["scalars"])
        assert events.Images("validation/picture/reconstruction")
        assert events.Scalars("validation/loss/pixel")[-1].value < 0.015, "the encoder has collapsed"
    assert common | {"tokens/marked_fraction"} <= set(
        board(only(run.glob("tensorboard/performer-*"))).Tags()["scalars"]
    )
    page = (run / "report.html").read_text()
    assert page.count("<article") == 8 < page.count("data:image/jpeg") and "data:image/png" in page
    assert "upper bound" in page and "synthetic phantoms" in page


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["normal", "unlabelled"])
def test_calibration_without_masks_finds_a_useful_threshold(demo_run, tmp_path, rule):
    run = shutil.copytree(demo_run[0], tmp_path / "run", symlinks=True)
    done = dist_ad("demo", f"run_dir={run}", f"calibration.rule={rule}")
    assert "sample: already finished" in done.stderr
    assert read_json(run / "model/model.json")["calibration"]["rule"] == rule
    metrics = read_json(run / "metrics.json")
    if rule == "unlabelled":
        assert metrics["dice"] > 0.7 * read_json(demo_run[0] / "metrics.json")["dice"]
    else:
        # It aims at sorting scans and not at Dice: of two normal scans, it takes the higher score.
        scans = PET.store(only(run.glob("stages/store-*")))
        validation, model = (
            [scans.case(name) for name in scans.names() if name.startswith("val")],
            load_model(run / "model"),
        )
        normal = [model.score(case.read()).score for case in validation if case.label == "normal"]
        assert len(normal) == 2 and metrics["scan_threshold"] == max(normal)
        assert metrics["flagged_share_with_lesions"] > 0.8


@pytest.mark.slow
def test_detect_answers_on_the_inputs_own_grid(demo_run, tmp_path):
    """Another spacing, axis order and origin than the model's, a lesion far above its ceiling, and an awkward name."""
    scan = phantom(7, 5, with_lesions=False)
    centre = np.array([70.0, 20, -220])
    positions = nib.affines.apply_affine(scan.suv.affine, np.moveaxis(np.indices(scan.ct.shape), 0, -1))
    lesion = np.linalg.norm(positions - centre, axis=-1) < 20
    moved = nib.affines.from_matvec(np.eye(3), [300, -40, 900]) @ scan.suv.affine
    suv, ct, truth = (
        nib.Nifti1Image(x, moved).as_reoriented([[2, -1], [0, 1], [1, -1]])
        for x in (scan.suv.voxels + np.float32(30) * lesion, scan.ct, lesion.astype(np.uint8))
    )
    raw, out = tmp_path / "raw <i>é", tmp_path / "out"
    write_scan(raw / "good", Scan(Volume(np.asarray(suv.dataobj), suv.affine), ct.get_fdata(), truth.get_fdata()))
    write_scan(raw / "no_ct", Scan(scan.suv))

    dist_ad("detect", demo_run[0] / "model", raw, out)
    for name in ("anomaly", "mask"):
        written = nib.load(out / "good" / f"{name}.nii.gz")
        assert written.shape == suv.shape and np.allclose(written.affine, suv.affine)
    top, table = read_csv(out / "good/lesions.csv")[0], read_csv(out / "good/lesions.csv")
    np.testing.assert_allclose([float(top[f"{axis}_mm"]) for axis in "xyz"], centre + np.array([300, -40, 900]), atol=3)
    assert float(top["volume_ml"]) == pytest.approx(lesion.sum() * 0.125, rel=0.1)
    assert float(top["suv_max"]) == pytest.approx(suv.get_fdata().max(), abs=1e-3)
    row, without_ct = read_csv(out / "scores.csv")
    assert (without_ct["case"], without_ct["status"]) == ("no_ct", "ok")
    assert (row["case"], row["source"], row["flagged"]) == ("good", str(raw / "good/SUV.nii.gz"), "1")
    assert float(row["score"]) == voxels(out / "good/anomaly.nii.gz").max()
    assert float(row["tumour_volume_ml"]) == pytest.approx(voxels(out / "good/mask.nii.gz").sum() * 0.125)
    assert len(table) == ndimage.label(voxels(out / "good/mask.nii.gz"), np.ones((3, 3, 3)))[1]

    assert "Dice at the calibrated threshold" in dist_ad("evaluate", out, raw).stdout
    dist_ad("report", out)
    assert "raw &lt;i&gt;é" in (out / "report.html").read_text()


def test_a_store_and_its_raw_files_give_the_same_map_and_a_rerun_does_nothing(tiny_run, tmp_path):
    raw = only(tiny_run.glob("stages/phantoms-*/scans/test"))
    detect(tiny_run / "model", find_cases(PET, raw), tmp_path, ["runtime.precision=fp32"])
    path = tmp_path / "phantom-test001/anomaly.nii.gz"
    np.testing.assert_array_equal(voxels(path), voxels(tiny_run / "detections/test_phantom-test001/anomaly.nii.gz"))
    written = path.stat().st_mtime_ns
    shutil.rmtree(tmp_path / "phantom-test000")
    detect(tiny_run / "model", find_cases(PET, raw), tmp_path, ["runtime.precision=fp32"])
    assert path.stat().st_mtime_ns == written and len(read_csv(tmp_path / "scores.csv")) == 3
    with pytest.raises(UserError, match="another model or other settings"):
        detect(tiny_run / "model", find_cases(PET, raw), tmp_path, ["sampling.sequences=2"])


def test_a_case_that_now_fails_loses_its_score(tiny_run, tmp_path):
    write_scan(tmp_path / "raw/case", phantom(0, 25, with_lesions=False))
    detect(tiny_run / "model", find_cases(PET, tmp_path / "raw"), tmp_path / "out")
    (tmp_path / "raw/case/SUV.nii.gz").write_bytes(b"cut")
    with pytest.raises(UserError, match="whole NIfTI"):
        detect(tiny_run / "model", find_cases(PET, tmp_path / "raw"), tmp_path / "out")
    assert [(row["status"], row["score"]) for row in read_csv(tmp_path / "out/scores.csv")] == [("failed", "")]


def test_body_outside_the_field_of_view_is_reported(tiny_run, tmp_path, caplog):
    scan = phantom(0, 25, with_lesions=False)
    suv, ct = (np.concatenate([x, x], axis=2) for x in (scan.suv.voxels, scan.ct))
    write_scan(tmp_path / "raw/long", Scan(Volume(suv, scan.suv.affine), ct))
    [result] = detect(tiny_run / "model", find_cases(PET, tmp_path / "raw"), tmp_path / "out").all()
    assert 0.4 < result["assessed_share"] < 0.6 and "not assessed" in caplog.text
    assert voxels(tmp_path / "out/long/assessed.nii.gz").any((0, 1)).sum() == 32


def test_a_damaged_model_is_refused(tiny_run, tmp_path):
    weights = shutil.copytree(tiny_run / "model", tmp_path / "model") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match="damaged"):
        detect(tmp_path / "model", [], tmp_path / "out")


@pytest.mark.slow
def test_the_demos_suspects_are_in_the_scans_with_lesions_and_follow_their_warps(demo_run):
    shards = TarShards(only(demo_run[0].glob("stages/suspects-*")) / "train")
    masks = np.stack([shards[index]["suspect"] for index in range(len(shards))]).reshape(64, 3, 10, 7, 20)
    counts, affected = masks[:, 0].sum((1, 2, 3)), np.arange(64) % 3 == 0
    assert (counts[affected] > 0).mean() > 0.8 and counts[~affected].mean() < counts[affected].mean() / 4
    near = ndimage.maximum_filter(masks[:, :1], (1, 1, 3, 3, 3))
    assert (masks[:, 1:] != masks[:, :1]).any() and (masks[:, 1:] & near).sum() > 0.9 * masks[:, 1:].sum()


def test_a_renamed_scan_is_counted_once_and_old_figures_are_not_shown_for_new_results(tiny_run, tmp_path, capsys):
    write_scan(tmp_path / "raw/tumour/a", phantom(0, 25, with_lesions=True))
    model, out = tiny_run / "model", tmp_path / "out"
    for folder in ("raw", "raw/tumour"):
        with pytest.raises(UserError, match="holds scans"):
            detect(model, find_cases(PET, tmp_path / "raw"), tmp_path / folder)
        results = detect(model, find_cases(PET, tmp_path / folder), out)
    assert [row["case"] for row in results.all()] == ["a"] and (out / ".outdated/tumour_a/mask.nii.gz").is_file()
    write_scan(tmp_path / "raw/tumour/b", phantom(1, 25, with_lesions=True))
    assert len({study.patient for study in find_cases(PET, tmp_path / "raw")}) == 2
    cli.evaluate(out, tmp_path / "raw")
    cli.report(out)
    assert "1 more have no result" in (out / "report.html").read_text()
    detect(model, find_cases(PET, tmp_path / "raw/tumour"), out)
    cli.report(out)
    assert "AUPRC" not in (out / "report.html").read_text() and "Run it again" in capsys.readouterr().err
