import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from dist_ad.config.layers import flatten
from dist_ad.errors import UserError
from dist_ad.launch.jobs import load_job
from dist_ad.pipeline.registry import DETECTORS
from tests.support import REPOSITORY


def test_each_layer_overrides_the_one_before(tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(
        "job: pet_performer\nrun_dir: r\nsize: small\nmethod: paper\ndata: {source: s}\n"
        "score: {kind: residual}\nperformer.network.layers: 7\nseed: 1"
    )
    settings = load_job(str(job), ["seed=2", "pet_vqgan.training.learning_rate=1e-5", "pet_vqgan.crop=null"])
    assert settings.sampling.sequences == 60  # the default
    assert settings.field_of_view.shape == (80, 56, 120)  # the size
    assert settings.growing.basis == "suv"  # the method
    assert (settings.score.kind, settings.performer.network.layers) == ("residual", 7)  # the file
    assert (settings.seed, settings.pet_vqgan.training.learning_rate, settings.pet_vqgan.crop) == (2, 1e-5, None)
    assert settings.ct_vqgan.crop == (32, 32, 32)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sorce=x", "Did you mean 'data.source'"),
        ("source=x", "Did you mean 'data.source'"),
        ("performer.layers=2", "Did you mean 'performer.network.layers'"),
        ("Run_Dir=x", "Did you mean 'run_dir'"),
        ("sampling=3", "is a section"),
        ("size=huge", "size: Input should be 'demo', 'small' or 'paper'"),
        ("sampling.sequences=0", "sampling.sequences"),
        ("score.epsilon=nan", "score.epsilon"),
        ("field_of_view.shape=[100,168,216]", "multiple of 8"),
        ("field_of_view.shape=[8000,8000,8000]", "more than"),
        ("pet_vqgan.crop=[16,16,16]", "32 voxels a side"),
        ("seed", "key=value"),
        ("resources.perfomer.nodes=2", "Did you mean 'resources.performer'"),
        ("resources.performer.node=2", r"Did you mean 'resources.\*.nodes'"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_job("pet_performer", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("job: oct_vqgan\nsedd: 1", "job.yaml: unknown key 'sedd'. Did you mean 'seed'"),
        ("a: [", "not valid YAML"),
        ("- a", "key: value"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_job(str(tmp_path / "job.yaml"))


@given(st.sampled_from(["010", "null", "true", "1e3", "[a]", "a: b", "a #b", "${x}", "$(id)", "a=b", "é 'q'"]))
def test_a_path_stays_text(name):
    assert load_job("pet_performer", [f"run_dir={name}"]).run_dir.endswith(f"/{name}")


def test_a_choice_may_be_in_any_letter_case():
    typed, clean = ["size=Small", "score.kernel=GAUSSIAN"], ["size=small", "score.kernel=gaussian"]
    assert load_job("pet_performer", typed) == load_job("pet_performer", clean)


def test_a_users_epochs_outrank_a_presets_steps():
    job = load_job("pet_performer", ["size=small", "performer.training.epochs=3"])
    assert (job.performer.training.total_steps(10), job.pet_vqgan.training.total_steps(10)) == (30, 3000)


@pytest.mark.parametrize("job", DETECTORS)
def test_the_manual_names_every_key(job):
    manual = "".join(
        (REPOSITORY / "docs" / page).read_text()
        for page in ("settings.md", "settings-oct.md", "studies.md", "clusters.md")
    )
    keys = flatten(load_job(job).model_dump())
    assert [key for key in keys if not re.search(rf"[`.]{key.rpartition('.')[2]}`", manual)] == []


def test_a_runs_own_config_takes_epochs_and_refuses_another_size(tmp_path):
    (path := tmp_path / "config.yaml").write_text(
        yaml.safe_dump(load_job("pet_performer", ["size=small"]).model_dump(mode="json"))
    )
    assert load_job(str(path)).performer.training.steps == 4000
    assert load_job(str(path), ["performer.training.epochs=3"]).performer.training.total_steps(10) == 30
    with pytest.raises(UserError, match="spells out every value"):
        load_job(str(path), ["size=paper"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("site:\n  account: 012345", "Quote it"),
        ("seed: !!int x", "not valid YAML"),
        ("run_dir: ${oc.env:NO_SUCH}", "NO_SUCH"),
    ],
)
def test_what_yaml_would_misread_is_named(tmp_path, line, cause):
    (path := tmp_path / "job.yaml").write_text(f"job: pet_performer\n{line}\n")
    with pytest.raises(UserError, match=cause):
        load_job(str(path))
