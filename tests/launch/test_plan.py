"""Sweeps and sbatch scripts, which need no cluster."""

import os
import re
import shlex
import subprocess

import pytest

from dist_ad.errors import UserError
from dist_ad.files import read_json
from dist_ad.launch import queue
from dist_ad.launch.launch import launch
from dist_ad.launch.records import Records
from dist_ad.pet.phantoms import phantom, write_scan
from tests.support import TINY, dist_ad

NASTY = "a b 'c' \"d\" $(touch pwned) `touch pwned` #e;"


@pytest.fixture
def scripts(capsys, monkeypatch, tmp_path):
    """Each stage's script from a dry run on a machine without SLURM."""

    def dry_run(*overrides):
        with monkeypatch.context() as patch:
            patch.setenv("PATH", "")
            launch(*TINY, ["cluster=slurm", f"run_dir={tmp_path / 'run'}", *overrides], dry_run=True)
        parts = re.split(r"\n===== (\w+) =====\n", capsys.readouterr().out)
        assert not list(tmp_path.glob("run*"))
        return dict(zip(parts[1::2], parts[2::2], strict=True))

    return dry_run


def options(script):
    words = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH")]
    return dict(word.removeprefix("--").partition("=")[::2] for [word] in words)


def test_stages_get_their_own_resources_and_the_vqgans_run_side_by_side(scripts):
    found = scripts("runtime.device=auto", "nodes=2", "ranks_per_node=4", "resources.performer.nodes=8")
    pet, ct, performer, shard = (options(found[name]) for name in ("pet_vqgan", "ct_vqgan", "performer", "shard"))
    assert pet["dependency"] == ct["dependency"] == "afterok:resample,afterok:template"
    assert (pet["nodes"], pet["ntasks-per-node"], pet["gres"], pet["mem"]) == ("2", "4", "gpu:4", "8192M")
    assert (performer["nodes"], performer["kill-on-invalid-dep"]) == ("8", "yes")
    assert (shard["nodes"], shard["ntasks-per-node"]) == ("1", "1") and "gres" not in shard


def test_a_site_profile_shapes_the_script(scripts):
    found = scripts("cluster=example", "runtime.device=auto", "site.gpu_type=h100", "site.max_minutes=20")
    training, shard = options(found["performer"]), options(found["shard"])
    expected = {"partition": "gpu", "account": "my-project", "qos": "normal", "constraint": "h100", "time": "20"}
    assert training.items() >= (expected | {"gpus-per-node": "h100:4"}).items() and "mem" not in training
    assert shard["partition"] == "cpu" and "constraint" not in shard
    assert "module load cuda/12.8" in found["performer"]


def test_a_users_text_stays_text_when_the_script_runs(scripts, tmp_path):
    run = tmp_path / f"run {NASTY}"
    script = scripts(f"run_dir={run}", f"site.account={NASTY}", "site.modules=['$(touch pwned)']")["shard"]
    assert (options(script)["account"], options(script)["job-name"]) == (NASTY, f"{run.name}-shard")
    stand_ins = 'srun() { printf "%s\\n" "$@" "$PYTHONPATH"; }; module() { echo "$2"; }\n'
    done = subprocess.run(["bash", "-c", stand_ins + script], cwd=tmp_path, capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    assert (lines[0], lines[-2]) == ("$(touch pwned)", str(run / "logs/slurm")) and lines[-1].startswith(f"{run}/code/")
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize("override", ["run_dir=/a\ntouch b", "run_dir=/a%j", "site.qos=a\nb", "site.modules=['a\\n'x]"])
def test_what_cannot_stay_text_is_refused(scripts, override):
    with pytest.raises(UserError):
        scripts(override)


def test_a_sweep_makes_arrays_only_where_its_variants_differ(scripts):
    found = scripts("sweep.pet_vqgan.network.codebook.codes=8,16", "sweep.score.kind=[tail,kde,residual]")
    arrays = {name: options(script).get("array", "").partition("%")[0] for name, script in found.items()}
    assert [arrays[name] for name in ("shard", "ct_vqgan", "pet_vqgan", "performer", "sample")] == [
        "",
        "",
        "0-1",
        "0-1",
        "0-5",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [("sweep.sed=1,2", "Did you mean 'seed'"), ("sweep.nodes=1,2", "cannot be swept"), ("sweep.seed=1,1", "twice")],
)
def test_a_bad_sweep_is_refused(scripts, override, message):
    with pytest.raises(UserError, match=message):
        scripts(override)


@pytest.mark.slow
def test_a_local_sweep_trains_what_is_shared_once_and_outlives_a_failed_variant(tmp_path):
    sweep = "sweep.performer.training.learning_rate=1e30,1e-3", "sweep.score.kind=tail,kde"
    assert "is not finite" in dist_ad("launch", *TINY, f"run_dir={tmp_path}", *sweep, status=1).stderr
    assert [len(list(tmp_path.glob(f"stages/{name}-*"))) for name in ("pet_vqgan", "performer", "sample")] == [1, 2, 2]
    for kind in ("tail", "kde"):
        variant = tmp_path / "sweep" / f"performer.training.learning_rate=1e-3,score.kind={kind}"
        assert read_json(variant / "model/model.json")["settings"]["score"]["kind"] == kind
        assert (variant / "report.html").is_file() and (variant / "tensorboard/performer").is_dir()


def test_data_and_weights_are_checked_before_anything_is_queued(tiny_run, tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\n[ "$1" = --version ] || touch {tmp_path}/queued\n')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    write_scan(tmp_path / "raw/only", phantom(0, 25, with_lesions=False))
    mistakes = {
        "too few": [f"data.source={tmp_path / 'raw'}"],
        "lpips.weights": [
            "pet_vqgan.loss.lpips=1",
            "pet_vqgan.crop=null",
            "field_of_view.shape=32,32,32",
            "lpips.weights=x",
        ],
        "intensity.suv_scale is linear": [f"init_from={tiny_run / 'model'}", "intensity.suv_scale=log"],
        "performer.width is 16": [f"init_from={tiny_run / 'model'}", "performer.network.width=32"],
    }
    for message, overrides in mistakes.items():
        with pytest.raises(UserError, match=message):
            launch(*TINY, ["cluster=slurm", f"run_dir={tmp_path / 'run'}", *overrides])
    assert not (tmp_path / "queued").exists() and not (tmp_path / "run").exists()


def test_a_question_that_the_controller_drops_is_asked_again(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text(
        '#!/bin/sh\n[ -e "$0.asked" ] || { : > "$0.asked"; exit 1; }\necho "7|RUNNING|t|None"'
    )
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(queue, "SECONDS_BETWEEN_TRIES", 0)
    assert queue.entries("t", 0) == {"7": queue.Entry("RUNNING", "None")}


def test_an_array_asks_for_its_largest_variant_and_waits_strictly_only_for_what_all_need(scripts):
    assert (
        options(scripts("sweep.size=demo,paper", "pet_vqgan.loss.lpips=0", "ct_vqgan.loss.lpips=0")["performer"])[
            "time"
        ]
        == "720"
    )
    waits = options(scripts("sweep.performer.network.use_ct=true,false")["tokenise"])["dependency"].split(",")
    assert "afterany:ct-vqgan" in waits


def test_a_job_is_not_sent_to_cpus_unasked_where_there_are_gpus(scripts, monkeypatch):
    monkeypatch.setattr(queue, "is_set_up", lambda: True)
    monkeypatch.setattr(queue, "command", lambda *_: "cpu*|4:00:00|(null)\nfast|10:00|gpu:h100:8\n")
    with pytest.raises(UserError, match=r"no GPUs.*\(fast\)"):
        scripts("runtime.device=auto")
    monkeypatch.setenv("SBATCH_PARTITION", "fast")
    asked = options(scripts("runtime.device=auto")["performer"])
    assert (asked["partition"], asked["gres"], asked["time"]) == ("fast", "gpu:1", "10")


def test_a_queued_run_is_not_taken_for_dead_where_slurm_cannot_be_asked(tmp_path, monkeypatch):
    (tmp_path / "stages").mkdir()
    Records(tmp_path).save_jobs("tag", {"unit": "7"})
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="cannot be seen"):
        launch(*TINY, [f"run_dir={tmp_path}"])
    assert Records(tmp_path).launch()["jobs"] == {"unit": "7"}


def test_slurms_time_limits_are_read():
    assert list(map(queue.minutes_in, ["infinite", "30:00", "4:00:00", "2-01:05:00"])) == [None, 30, 240, 2945]
