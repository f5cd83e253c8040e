"""What commit 8f445e8 wrote still opens and gives the same results, and its runs carry on.

For each modality, the archive holds a finished study with a model of each kind. It also holds that run after a later
launch with a longer training, which was stopped on the way, and the model that the same launch gave undisturbed.
"""

import re

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from dist_ad.files import read_json
from dist_ad.launch.status import status
from dist_ad.pet.detectors.baselines import LearnMoments
from dist_ad.pipeline import registry
from dist_ad.pipeline.evaluate import evaluate
from dist_ad.pipeline.shard import find_cases, listed, verify
from tests.support import detect, dist_ad, only, read_csv

ARCHIVE = "release-0.4.0.tar.xz"
SCORING = {"sample", "calibrate", "detect", "evaluate", "report"}
#: The changelog's step for a run that is to score as it did.
AS_BEFORE = {
    "pet": [
        "score.unet=false",
        "score.surprise_weight=0.5",
        "score.atlas_weight=0.33",
    ],
    "oct": [],
}
MODELS = [
    ("pet", "performer"),
    ("pet", "z_score"),
    ("pet", "vae"),
    ("oct", "vqgan"),
    ("oct", "vae"),
    ("oct", "features"),
]


def redone(done):
    return set(re.findall(r"^(\w+)[^:]*: finished in", done.stderr, re.MULTILINE))


@pytest.mark.parametrize(("name", "variant"), MODELS)
def test_a_model_gives_its_results_again_and_their_folder_takes_more(old, name, variant):
    modality, run = registry.modality(name), old / name / "sweep" / variant
    cases, earlier = (
        listed(modality, min((old / name).glob("stages/shard-*/test.json"))),
        modality.results(run / "detections"),
    )
    published, expected = read_json(run / "metrics.json"), [(earlier.map(c.name), earlier.mask(c.name)) for c in cases]
    figures = evaluate(modality, earlier, cases)
    # Its intervals were too narrow at 0 and 1.
    kept = [key for key in published if key != "data" and not key.endswith("_interval")]
    assert {key: figures[key] for key in kept} == {key: published[key] for key in kept}
    dist_ad("report", earlier.root)

    for case in cases:
        (earlier.root / case.name).rename(old / case.name)
    new = detect(run / "model", cases, earlier.root, ["runtime.precision=fp32"])
    for case, (values, mask) in zip(cases, expected, strict=True):
        # Samples are kept in half precision, where another processor's last bit can become a whole step.
        np.testing.assert_allclose(new.map(case.name), values, atol=1e-3 * max(1, values.max()), rtol=1e-3)
        assert (new.mask(case.name) != mask).mean() < 1e-3
    assert {row["status"] for row in new.all()} == {"ok"}
    assert [row["score"] for row in new.all()] == pytest.approx([row["score"] for row in published["cases"]], rel=1e-3)


@pytest.mark.parametrize(("name", "store", "count"), [("pet", "store-*", 7), ("oct", "b-scans-*", 6)])
def test_a_finished_study_opens_and_is_not_trained_again(old, name, store, count):
    run, before = old / name, {path: path.read_bytes() for path in old.glob(f"{name}/sweep/*/model/weights.*")}
    assert verify(registry.modality(name), only(run.glob(f"stages/{store}"))) == (count, {})
    assert {row.state for row in status(run)} == {"finished"} and "vae" in dist_ad("compare", run, cwd=old).stdout
    planned = dist_ad("launch", run / "sweep/vae/config.yaml", f"run_dir={run}", "--dry-run").stdout
    assert set(re.findall(r"(\w+) +to do", planned)) == SCORING
    figures = read_csv(run / "comparison.csv")
    for expected in (SCORING, set()):
        assert redone(dist_ad("launch", f"{name}.yaml", *AS_BEFORE[name], cwd=old)) == expected
    assert {path: path.read_bytes() for path in before} == before
    for new, earlier in zip(read_csv(run / "comparison.csv"), figures, strict=True):
        assert float(new["dice"]) == pytest.approx(float(earlier["dice"]), abs=1e-3)


@pytest.mark.parametrize(("name", "stage", "step"), [("pet", "performer", 41), ("oct", "vqgan", 21)])
@pytest.mark.slow
def test_a_half_trained_run_carries_on_from_its_checkpoint(old, name, stage, step):
    run = old / f"{name}-stopped"
    dist_ad("aggregate", run / "sweep" / stage, old / "so-far")
    launch = "launch", f"{name}.yaml", f"run_dir={run}", *AS_BEFORE[name]
    done = dist_ad(*launch, f"variants={stage}", f"{stage}.training.steps=60", cwd=old)
    assert f"resuming after step {step}\n" in done.stderr and redone(done) == {stage, *SCORING}
    ours, theirs = (
        load_file(folder / "weights.safetensors")
        for folder in (run / "sweep" / stage / "model", old / f"{name}-undisturbed-model")
    )
    # Another processor rounds otherwise.
    assert_close(ours, theirs, atol=2e-3, rtol=0)
    # The work of the launch before that is found too.
    assert redone(dist_ad(*launch, f"variants={stage},vae", cwd=old)) == SCORING


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pet", "oct"])
def test_a_users_scans_are_listed_anew_and_not_trained_on_again(old, name):
    run, scans = old / name, only((old / name).glob("stages/phantoms-*/scans"))
    done = dist_ad("launch", f"{name}.yaml", "variants=vae", f"data.source={scans}", cwd=old)
    assert redone(done) == {"shard", *SCORING} and len(list(run.glob("stages/shard-*"))) > 1


def test_todays_default_adds_a_unet_to_the_networks_of_0_4_0(old):
    done = dist_ad("launch", "pet.yaml", "variants=performer", "unet.training.steps=2", cwd=old)
    assert redone(done) == {"unet", *SCORING}


def test_work_of_0_4_0_is_done_again_once_its_stages_version_is_raised(old, monkeypatch):
    monkeypatch.setattr(LearnMoments, "version", 2, raising=False)
    assert re.search(r"baseline +to do", dist_ad("launch", "pet.yaml", "variants=z_score", "--dry-run", cwd=old).stdout)


@pytest.mark.parametrize(("name", "store"), [("pet", "store-*"), ("oct", "b-scans-*")])
def test_a_store_loses_its_guessable_keys_when_it_is_sharded_into_and_its_runs_still_read_it(old, name, store):
    modality, root = registry.modality(name), only((old / name).glob(f"stages/{store}"))
    records = list(map(modality.store(root).record, modality.store(root).names()))
    guessable = {record[key] for record in records for key in ("patient", "annotation_stamp") if key in record}
    scans = only((old / name).glob("stages/phantoms-*/scans"))
    # Only the validation scans are at hand, and under other names.
    dist_ad("shard", name, scans / "val", root)
    everything = b"".join(file.read_bytes() for file in root.rglob("*") if file.is_file())
    assert not [key for key in guessable if key.encode() in everything] and not verify(modality, root)[1]
    after = [modality.store(root).case(case.name) for case in find_cases(modality, root) if case.split == "train"]
    listing = min((old / name).glob("stages/shard-*/train.json"))
    assert listed(modality, listing) == after and len({case.patient for case in after}) == len(after) > 1
