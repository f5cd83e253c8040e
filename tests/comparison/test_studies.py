"""Every study's file plans what it says, and a study of each modality runs through to its page."""

import shutil
from collections import Counter

import pytest
import yaml
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score

from dist_ad.comparison.page import compare
from dist_ad.errors import UserError
from dist_ad.files import read_json, write_json
from dist_ad.launch.jobs import bundled, load_variants
from dist_ad.launch.plan import Plan
from dist_ad.pipeline.job import stages
from tests.support import TINY, TINY_OCT, dist_ad, only, read_csv

#: Each study's variants, and how many times it runs some of its stages.
STUDIES = {
    "pet_affected": (2, {"pet_vqgan": 1, "tokenise": 1, "performer": 2}),
    "pet_baselines": (13, {"shard": 2, "baseline": 10, "performer": 2, "unet": 1}),
    "pet_codebooks": (24, {"resample": 1, "pet_vqgan": 24, "ct_vqgan": 0}),
    "pet_ct_codebooks": (4, {"pet_vqgan": 1, "ct_vqgan": 4}),
    "pet_external": (2, {"calibrate": 1, "external": 1, "detect": 2}),
    "pet_kernels": (18, {"performer": 1, "sample": 18}),
    "pet_ladder": (11, {"performer": 3, "unet": 1, "sample": 10}),
    "pet_normal_only": (2, {"shard": 2}),
    "oct_baselines": (7, {"resample": 1, "baseline": 4, "vqgan": 3}),
    "oct_external": (2, {"calibrate": 1, "external": 1, "detect": 2}),
    "oct_ladder": (4, {"resample": 1, "vqgan": 4}),
    "oct_latents": (2, {"embed": 2}),
    "oct_maps": (4, {"vqgan": 1, "calibrate": 4}),
    "oct_triplets": (3, {"vqgan": 3}),
}


@pytest.mark.parametrize("size", ["demo", "small", "paper"])
def test_every_study_shares_the_stages_that_it_can(tmp_path, size):
    found = {}
    for path in bundled("jobs").glob("*.yaml"):
        external = ["data.external=phantoms"] * ("external" in path.stem)
        variants = load_variants(str(path), [f"size={size}", "data.source=phantoms", *external])
        if "" not in variants:
            plan = Plan.of(tmp_path, variants)
            counts = Counter(unit.stage.name for unit in plan.units.values())
            found[path.stem] = len(variants), {name: counts[name] for name in STUDIES[path.stem][1]}
    assert found == STUDIES


def test_external_scans_are_chosen_for_each_model_and_a_variants_key_is_not_swept(tmp_path):
    variants = load_variants(
        "pet_ladder", ["data.source=phantoms", "data.external=phantoms", "variants=transformer,ct"]
    )
    settings = [stages(job)["external"].key({}) for job in variants.values()]
    assert settings[0] != settings[1]
    with pytest.raises(UserError, match="cannot be swept"):
        load_variants("pet_ladder", ["sweep.score.kind=tail,kde"])


def test_a_variant_outranks_the_command_line_and_keys_reach_the_jobs_that_have_them():
    variants = load_variants("pet_ladder", ["sampling.sequences=7", "variants=kde,ct"])
    assert {label: job.sampling.sequences for label, job in variants.items()} == {"ct": 1, "kde": 7}
    mixed = load_variants("pet_baselines", ["baseline.training.steps=3", "sampling.decodes=2"])
    assert (mixed["dense_ae"].baseline.training.steps, mixed["paper"].sampling.decodes) == (3, 2)
    for override, cause in (
        ("sampling.decode=2", "unknown key"),
        ("variants=vae", "dense_vae"),
        ("engine=zero3", "zero2"),
    ):
        with pytest.raises(UserError, match=cause):
            load_variants("pet_baselines", [override])


@pytest.mark.parametrize(
    ("variants", "cause"),
    [
        (["a", "b"], "needs a 'name'"),
        ({"a": {"seed": 1}}, "must be a list"),
        ([{"name": "../a"}], "name of its own"),
        ([{"name": "a"}, {"name": "A"}], "name of its own"),
        ([{"name": "a", "runtime": {"device": "cpu"}}], "same for all"),
        ([{"name": "a", "performer": {"training": {"micro_batch_size": 1}}}], "same for all"),
        ([{"name": "a"}, {"name": "b", "job": "oct_vqgan"}], "PET/CT and Retinal OCT"),
        ([{"name": "a", "sead": 1}], "variant 'a': unknown key 'sead'"),
    ],
)
def test_bad_variants_are_refused(tmp_path, variants, cause):
    with pytest.raises(UserError, match=cause):
        load_variants(study(tmp_path, TINY, variants=variants))


def study(folder, base, **keys):
    with open(base[0]) as file:  # noqa: PTH123
        (path := folder / "study.yaml").write_text(
            yaml.safe_dump(yaml.safe_load(file) | {"run_dir": str(folder / "run")} | keys)
        )
    return str(path)


BASELINE = {"training": {"steps": 5, "batch_size": 2}}


@pytest.fixture(scope="module")
def pet_study(tmp_path_factory):
    variants = [
        {"name": "z", "job": "pet_baseline", "method": "z_score"},
        {"name": "gan", "job": "pet_baseline", "method": "f_anogan", "baseline.use_ct": True},
        {"name": "external", "data.external": "phantoms"},
        {"name": "kde", "score.kind": "kde"},
        {"name": "tail"},
    ]
    folder = tmp_path_factory.mktemp("study")
    return folder / "run", dist_ad("launch", study(folder, TINY, variants=variants, baseline=BASELINE))


@pytest.mark.slow
def test_a_pet_study_ends_in_paired_tests_of_the_runs_that_saw_the_same_scans(pet_study):
    run, done = pet_study
    rows = {row["run"]: row for row in read_csv(run / "comparison.csv")}
    assert list(rows) == ["z", "gan", "external", "kde", "tail"] and str(run / "comparison.html") in done.stdout
    ours, last = (list(read_json(run / f"sweep/{n}/metrics.json")["dice_by_case"].values()) for n in ("z", "tail"))
    assert float(rows["z"]["dice_minus_last_p"]) == pytest.approx(stats.ttest_rel(ours, last).pvalue)
    assert rows["external"]["dice_minus_last"] == "" and "external" in rows["external"]["data"]
    assert (run / "comparison.html").read_text().count("data:image/png") == 2
    # Two validation scans, three test scans and three external ones, for all three variants of the Performer.
    assert len(list(only((run / "stages/healed").iterdir()).glob("*.safetensors"))) == 8


@pytest.mark.slow
def test_a_baselines_model_scores_new_scans(pet_study, tmp_path):
    run = pet_study[0]
    dist_ad(
        "detect",
        run / "sweep/gan/model",
        only(run.glob("stages/phantoms-*/scans/test")),
        tmp_path,
        "runtime.precision=fp32",
    )
    found, expected = (
        [float(r["score"]) for r in read_csv(f / "scores.csv")] for f in (tmp_path, run / "sweep/gan/detections")
    )
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_an_external_set_may_not_hold_training_scans(pet_study, tmp_path):
    run = shutil.copytree(pet_study[0], tmp_path / "run", symlinks=True)
    scans = only(pet_study[0].glob("stages/phantoms-*/scans"))
    done = dist_ad("launch", *TINY, f"run_dir={run}", f"data.external={scans}", status=1)
    assert "data.external holds 7 training or validation scan(s)" in done.stderr
    assert not (run / "comparison.csv").exists() and only(run.glob("earlier/*-comparison.csv"))


@pytest.mark.slow
def test_names_stay_text_and_a_users_file_is_never_replaced(pet_study, tmp_path):
    names = ["=1+1", "<b>$\\x$"]
    for name in names:
        write_json(tmp_path / name / "metrics.json", read_json(pet_study[0] / "sweep/tail/metrics.json"))
    for _ in range(2):
        compare([tmp_path / name for name in names], tmp_path / "page.html")
    assert "<b>" not in (tmp_path / "page.html").read_text() and read_csv(tmp_path / "page.csv")[0]["run"] == "'=1+1"
    (tmp_path / "mine.csv").write_text("a,b")
    with pytest.raises(UserError, match="would be lost"):
        compare([pet_study[0]], tmp_path / "mine.html")
    with pytest.raises(UserError, match=r"no metrics\.json"):
        compare([tmp_path], tmp_path / "page.html")


@pytest.mark.slow
def test_an_oct_study_ends_in_a_table_with_curves_scores_and_t_sne(tmp_path, pet_study):
    variants = [
        {"name": "vae", "job": "oct_baseline", "side": 32},
        {"name": "external", "data.external": "phantoms", "data.phantoms.test": 20, "embed": True},
        {"name": "mse", "score": {"error": "squared", "ssim_share": 0}},
    ]
    dist_ad("launch", study(tmp_path, TINY_OCT, variants=variants, baseline=BASELINE))
    vae, external, mse = read_csv(tmp_path / "run/comparison.csv")
    assert float(vae["auroc_minus_last"]) == pytest.approx(float(vae["auroc"]) - float(mse["auroc"]))
    assert vae["validation_pooled_dice"] not in ("", mse["validation_pooled_dice"])
    cases = read_json(tmp_path / "run/sweep/vae/metrics.json")["cases"]
    for figure, expected in (("f1", f1_score), ("accuracy", accuracy_score)):
        assert float(vae[figure]) == pytest.approx(expected(*([c[k] for c in cases] for k in ("abnormal", "flagged"))))
    for figure in ("f1", "accuracy", "miou", "pixel_ap"):
        assert float(mse[f"{figure}_low"]) <= float(mse[figure]) <= float(mse[f"{figure}_high"])
    assert external["auroc"] and external["dice"] and not external["auroc_minus_last"]
    assert Counter(p["label"] for p in read_json(tmp_path / "run/sweep/external/embedding.json")) == {
        "normal": 10,
        "lesions": 10,
    }
    assert (tmp_path / "run/comparison.html").read_text().count("data:image/png") == 3
    with pytest.raises(UserError, match="PET/CT and Retinal OCT"):
        compare([tmp_path / "run", pet_study[0]], tmp_path / "page.html")


@pytest.mark.slow
def test_a_sweep_of_two_keys_is_drawn_as_a_grid(pet_study, tmp_path):
    folders = [tmp_path / f"kernel={kernel},epsilon={epsilon}" for kernel in "ab" for epsilon in (1, 2)]
    for folder in folders:
        write_json(folder / "metrics.json", read_json(pet_study[0] / "sweep/tail/metrics.json"))
    compare(folders, tmp_path / "page.html")
    assert "Dice over the sweep" in (tmp_path / "page.html").read_text()
