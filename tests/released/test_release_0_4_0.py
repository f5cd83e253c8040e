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
from dist_ad.pipeline.shard import listed, verify
from tests.support import detect, dist_ad, only, read_csv

ARCHIVE = "release-0.4.0.tar.xz"
SCORING = {"sample", "calibrate", "detect", "evaluate", "report"}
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
    assert {key: figures[key] for key in published.keys() - {"data"}} | {"data": published["data"]} == published
    dist_ad("report", earlier.root)

    for case in cases:
        (earlier.root / case.name).rename(old / case.name)
    new = detect(run / "model", cases, earlier.root, ["runtime.precision=fp32"])
    for case, (values, mask) in zip(cases, expected, strict=True):
        # Samples are kept in half precision, where another processor's last bit can become a whole step.
        np.testing.assert_allclose(new.map(case.name), values, atol=1e-3 * max(1, values.max()), rtol=1e-3)
        assert (new.mask(case.name) != mask).mean() < 1e-3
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
        assert redone(dist_ad("launch", f"{name}.yaml", cwd=old)) == expected
    assert {path: path.read_bytes() for path in before} == before
    for new, earlier in zip(read_csv(run / "comparison.csv"), figures, strict=True):
        assert float(new["dice"]) == pytest.approx(float(earlier["dice"]), abs=1e-3)


@pytest.mark.parametrize(("name", "stage", "step"), [("pet", "performer", 41), ("oct", "vqgan", 21)])
def test_a_half_trained_run_carries_on_from_its_checkpoint(old, name, stage, step):
    run = old / f"{name}-stopped"
    dist_ad("aggregate", run / "sweep" / stage, old / "so-far")
    launch = "launch", f"{name}.yaml", f"run_dir={run}"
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


def test_work_of_0_4_0_is_done_again_once_its_stages_version_is_raised(old, monkeypatch):
    monkeypatch.setattr(LearnMoments, "version", 2, raising=False)
    assert re.search(r"baseline +to do", dist_ad("launch", "pet.yaml", "variants=z_score", "--dry-run", cwd=old).stdout)
