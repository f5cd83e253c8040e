"""Every case that is offered has a status, and one without a verdict counts as such everywhere."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

from dist_ad.api import load_model
from dist_ad.evaluation.calibration import by_specificity, odd_ones
from dist_ad.evaluation.competence import Check, learn, reason
from dist_ad.files import read_json, write_json
from dist_ad.imaging.nifti import read_nifti, write_nifti
from dist_ad.imaging.volume import Volume
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.settings import OctPhantoms
from dist_ad.pet.modality import PET
from dist_ad.pet.settings import PetPhantoms
from dist_ad.pipeline.shard import find_cases
from tests.support import dist_ad, only, read_csv


def turn_over(case):
    if (path := Path(case.source)).suffix == ".png":
        Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(path)
    else:
        write_nifti(path, Volume(read_nifti(path).voxels[..., ::-1], read_nifti(path).affine))


@pytest.fixture(params=[(PET, "tiny_run"), (OCT, "tiny_oct_run")], ids=["pet", "oct"])
def given_scans(request, tmp_path):
    """A modality, its model, and phantoms."""
    modality, run = request.param[0], request.getfixturevalue(request.param[1])
    phantoms = (
        PetPhantoms(train=3, val=4, test=8, spacing_mm=25) if modality is PET else OctPhantoms(train=3, val=2, test=6)
    )
    modality.write_phantoms(tmp_path / "scans", phantoms, external=False)
    return modality, run / "model", tmp_path / "scans"


def test_each_status_in_the_table_the_figures_the_report_and_the_api(given_scans, tmp_path):
    modality, model, scans = given_scans
    source, out = tmp_path / "new", tmp_path / "out"
    shutil.copytree(scans / "test", source)
    cases = find_cases(modality, source)
    abnormal = {case.name: case.label_of(case.read()) == "lesions" for case in cases}
    turned, cut = (next(case for case in cases if abnormal[case.name] == ill) for ill in (True, False))
    turn_over(turned)
    assert f"({len(cases) - 1} ok, 1 unreliable)" in dist_ad("detect", model, source, out).stdout
    result = load_model(model).score(turned.read())
    whole = Path(cut.source).read_bytes()
    Path(cut.source).write_bytes(b"cut")
    dist_ad("detect", model, source, out, status=1)

    rows = {row["case"]: row for row in read_csv(out / "scores.csv")}
    assert rows.keys() == abnormal.keys() and not (out / cut.name).exists()
    assert [rows[turned.name][key] for key in ("status", "flagged", "reason")] == ["unreliable", "", result.reason]
    assert result.flagged is None and float(rows[turned.name]["score"]) == pytest.approx(result.score, rel=0.01)
    assert [rows[cut.name][key] for key in ("status", "score", "flagged")] == ["failed", "", ""]
    assert cut.source in rows[cut.name]["reason"] and modality.results(out).map(turned.name).any()

    assert "count as wrong answers" in dist_ad("evaluate", out, source).stdout
    metrics = read_json(out / "metrics.json")
    assert [metrics[key] for key in ("scans", "unreliable_scans", "failed_scans")] == [len(cases), 1, 1]
    scores = {name: float(row["score"] or np.inf) for name, row in rows.items()} | {cut.name: 1e9}
    # Only a mask says that a PET phantom is normal, and that of an unreadable one has no grid.
    labelled = [name for name in rows if modality is OCT or name != cut.name]
    assert metrics["auroc"] == pytest.approx(roc_auc_score(*([own[n] for n in labelled] for own in (abnormal, scores))))
    assert metrics["dice_by_case"][turned.name] == 0

    dist_ad("report", out)
    top = (out / "report.html").read_text().partition("<h2>Accuracy")[0]
    assert f"2 of {len(cases)} cases have no verdict" in top and turned.name in top and cut.source in top
    Path(cut.source).write_bytes(whole)
    assert "failed" not in dist_ad("detect", model, source, out).stdout and not (out / "failures.json").exists()


def test_results_from_before_the_checks_are_inspected_and_kept(given_scans, tmp_path):
    modality, model, scans = given_scans
    turn_over(case := find_cases(modality, scans / "test")[0])
    dist_ad("detect", model, scans / "test", out := tmp_path / "out")
    record = read_json(file := out / case.name / "result.json")
    write_json(file, {k: v for k, v in record.items() if k not in ("status", "reason", "files")} | {"flagged": 1})
    done = dist_ad("detect", model, scans / "test", out)
    assert "0 of" in done.stderr and "1 unreliable" in done.stdout and read_csv(out / "scores.csv")[0]["flagged"] == ""


def test_a_spoiled_scan_is_named_and_moves_no_threshold(given_scans, tmp_path):
    modality, model, scans = given_scans
    dist_ad("calibrate", model, scans / "test", tmp_path / "before", "calibration.rule=normal")
    normal = next(case for case in find_cases(modality, scans / "val") if case.label_of(case.read()) == "normal")
    turn_over(normal)
    path = Path(normal.source) if modality is OCT else Path(normal.source).parent
    path.rename(scans / "test" / path.relative_to(scans / "val"))
    done = dist_ad("calibrate", model, scans / "test", tmp_path / "after", "calibration.rule=normal")
    before, after = (read_json(tmp_path / name / "model.json") for name in ("before", "after"))
    assert f"{path.stem} is left out of calibration" in done.stderr
    assert after["calibration"]["left_out"] == before["calibration"]["left_out"] + 1
    assert after["threshold"] == pytest.approx(before["threshold"], rel=1e-4)
    for case in find_cases(modality, scans / "train"):
        turn_over(case)
    assert "cannot judge" in dist_ad("calibrate", model, scans / "train", tmp_path / "none", status=1).stderr


@given(st.integers(0, 999), st.integers(8, 200), st.floats(0.05, 1), st.floats(1, 1e4))
def test_one_scan_of_any_score_cannot_move_a_threshold_far(seed, count, spread, factor):
    sound = np.random.default_rng(seed).lognormal(0, spread, count).tolist()
    scores = dict(enumerate([*sound, factor * max(sound)]))
    kept = [score for name, score in scores.items() if name not in odd_ones(scores)]
    assert by_specificity(kept, 1) <= 2.5 * max(sound) and len(kept) >= 0.88 * len(scores)


def test_sound_scans_are_seldom_odd():
    rng = np.random.default_rng(0)
    assert sum(len(odd_ones(dict(enumerate(rng.lognormal(0, 0.5, 30))))) for _ in range(300)) < 10


def test_limits_are_learned_in_spite_of_spoiled_scans():
    check = Check(
        reading="x", complaint="{value:g} is past {limit:.3g}.", low=0, high=1, below=2, above=2, by_ratio=True
    )
    limits = learn([check], [{"x": x} for x in (9, 10, 10, 10, 10, 10, 11, 1e6, 1e-6)] + [{}])
    assert limits == {"x": pytest.approx((5, 20))} and learn([check], [{"x": 10}]) == {"x": (0, 1)}
    assert [reason([check], own, limits) for own in ({"x": 19}, {"x": 21}, {})] == ["", "21 is past 20.", ""]


def test_an_image_counts_once_and_a_manifest_finds_the_folders_that_were_scored(given_scans, tmp_path):
    modality, model, scans = given_scans
    source, out = scans / "test", tmp_path / "out"
    cases = find_cases(modality, source)
    path = Path(cases[-1].source) if modality is OCT else Path(cases[-1].source).parent
    dist_ad("detect", model, source, out)
    dist_ad("evaluate", out, source)
    once = read_json(out / "metrics.json")
    listed = [Path(case.source).parent if modality is PET else case.source for case in cases]
    rows = [f"{own},scan{number},{case.label}" for number, (own, case) in enumerate(zip(listed, cases, strict=True))]
    (tmp_path / "list.csv").write_text("\n".join(["image,case,label", *rows]))
    dist_ad("evaluate", out, tmp_path / "list.csv")
    assert read_json(out / "metrics.json")["auroc"] == once["auroc"]

    (shutil.copy if modality is OCT else shutil.copytree)(path, path.with_stem("twin"))
    dist_ad("detect", model, source, out)
    assert "counts once" in dist_ad("evaluate", out, source).stderr
    twice = read_json(out / "metrics.json")
    assert (twice["scans"], twice["repeated_scans"], twice["auroc"]) == (len(cases), 1, once["auroc"])


@pytest.mark.parametrize(("lost", "status"), [([2], "ok"), ([2, 3], "unreliable")])
def test_a_volume_has_a_verdict_if_its_lost_b_scans_could_not_change_it(tiny_oct_run, tmp_path, lost, status):
    pages = [Image.fromarray(phantom(n, False)[0][:: -1 if n in lost else 1]) for n in range(6)]
    (source := tmp_path / "scans").mkdir()
    pages[0].save(source / "eye.tif", save_all=True, append_images=pages[1:])
    dist_ad("detect", tiny_oct_run / "model", source, tmp_path / "out", "threshold=1e6")
    row = only(read_csv(tmp_path / "out/volumes.csv"))
    assert (row["status"], row["flagged"], row["b_scans"]) == (status, "0" if status == "ok" else "", "6")
    pages[0].save(source / "eye.tif", save_all=True, append_images=pages[1:2])
    assert "(2 ok)" in dist_ad("detect", tiny_oct_run / "model", source, tmp_path / "out", "threshold=1e6").stdout
