"""What a launch takes over from a model, and what it leaves of a user's files."""

import shutil

import pytest

from dist_ad.bench import run as bench
from dist_ad.config.layers import flatten
from dist_ad.files import read_json, write_json
from dist_ad.launch.jobs import load_job
from dist_ad.launch.plan import Plan
from dist_ad.pipeline.job import Shard
from dist_ad.train import pretrained
from dist_ad.train.checkpoints import _saved
from tests.support import TINY, dist_ad, only, tiny_job


def kept(folder):
    return sum(file.read_bytes().endswith(b"mine") for file in folder.rglob("*") if file.is_file())


def edit(*files):
    for file in files:
        with file.open("a") as stream:
            stream.write("\n# mine")


@pytest.fixture
def run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run", symlinks=True)


def test_init_from_takes_over_the_models_size_and_scales_and_refuses_others(run, tiny_oct_run):
    description = read_json(run / "model/model.json")
    description["settings"]["intensity"] |= {"suv_ceiling": 7, "hu_limit": 500}
    write_json(run / "model/model.json", description)
    job = load_job("pet_performer", [f"init_from={run / 'model'}", "pet_vqgan.crop=null", "ct_vqgan.crop=null"])
    assert (job.size, job.intensity.suv_ceiling, job.intensity.hu_limit) == ("demo", 7, 500)
    assert (job.field_of_view.shape, job.performer.network.width) == ((16, 12, 32), 16)
    for key in ("intensity.suv_ceiling", "intensity.hu_limit"):
        done = dist_ad("launch", *TINY, f"init_from={run / 'model'}", f"{key}=15", "--dry-run", status=1)
        assert f"the model's {key} is" in done.stderr
    theirs = flatten(read_json(tiny_oct_run / "model/model.json")["settings"])
    assert (
        list(load_job("oct_vqgan", [f"init_from={tiny_oct_run / 'model'}"]).vqgan.network.widths)
        == theirs["vqgan.widths"]
    )


def test_a_plan_of_version_99_is_refused_by_every_command(run, tmp_path):
    write_json(run / "plan.json", read_json(run / "plan.json") | {"format_version": 99})
    shutil.rmtree(run / "stages")
    commands = [(name, run) for name in ("status", "cancel", "compare", "report")]
    for command in (*commands, ("aggregate", run, "model"), ("launch", *TINY, f"run_dir={run}", "--dry-run")):
        assert "format version 99" in dist_ad(*command, status=1, cwd=tmp_path).stderr


def test_a_raised_version_gives_a_stage_another_folder(run, monkeypatch):
    def to_do():
        return Plan.of(run, {"": tiny_job()}).to_do().keys()

    assert not to_do()
    monkeypatch.setattr(Shard, "version", 2, raising=False)
    assert "shard" in to_do() and "phantoms" not in to_do()


@pytest.mark.slow
def test_a_relaunch_loses_nothing_that_a_user_made_or_edited(run):
    shutil.copytree(link := run / "detections", run / "copy"), link.unlink(), (run / "copy").rename(link)
    stage = only(run.glob("stages/shard-*"))
    files = [run / name for name in ("config.yaml", "report.html", "model/notes", "status/notes", "detections/notes")]
    edit(*files, stage / "dropped.csv")
    (stage / "store").unlink()
    dist_ad("launch", *TINY, f"run_dir={run}")
    assert kept(run) == 6
    # The edit that made it is repeated, and the first copy of that has been edited further.
    edit(only(run.glob("earlier/*report.html")), run / "report.html")
    dist_ad("launch", *TINY, f"run_dir={run}")
    assert kept(run) == 7 and len(list(run.glob(".outdated/*"))) == 1


def test_a_users_copy_of_a_checkpoint_is_not_one_to_prune(tmp_path):
    for name in ("step-000000005", "step-000000005-best"):
        (tmp_path / name).mkdir()
    assert _saved(tmp_path) == [tmp_path / "step-000000005"]


def test_compare_bench_and_fetch_replace_their_own_files_and_keep_an_edited_one(tiny_run, tmp_path, monkeypatch):
    (tmp_path / "download").write_text("weights")
    monkeypatch.setattr(pretrained, "_download", lambda _: tmp_path / "download")
    monkeypatch.setattr(bench, "bench", lambda *_: [{"first": 1}, {"second": 2}])
    monkeypatch.setattr(bench, "print_table", lambda _: None)
    (out := tmp_path / "out").mkdir()
    for round_number in range(2):
        for command in (("compare", tiny_run), ("bench", "--json", "b.json"), ("fetch", pretrained.VGG, "--to", ".")):
            dist_ad(*command, cwd=out)
        edit(*() if round_number else out.glob("[!.]*"))
    assert kept(out / ".outdated") == len(list(out.glob(".outdated/*"))) == 4
