"""The job on a real two-node cluster. `make test-slurm` starts one with tools/slurm-local."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
from safetensors.torch import load
from torch.testing import assert_close

from dist_ad.files import read_json
from dist_ad.launch.queue import command
from dist_ad.launch.records import Records
from dist_ad.launch.status import cancel, status
from tests.support import (
    COMMAND,
    REPOSITORY,
    TINY,
    TINY_OCT,
    dist_ad,
    maps,
    only,
    read_csv,
    saved_steps,
    wait_until,
    weights,
)

pytestmark = pytest.mark.slurm

TWO_NODES = [*TINY, "cluster=slurm", "nodes=2"]
LONG = ["pet_vqgan.training.steps=1500", "checkpoints.every_steps=50"]


@pytest.fixture
def run(tmp_path):
    run = tmp_path / "my 'run' \"one\" $(touch pwned) #2"
    yield run
    if (run / "plan.json").exists():
        cancel(run)


@pytest.fixture
def prepared(run, tiny_run):
    """A run that has only to train its PET VQ-GAN anew, and do what follows."""
    return shutil.copytree(tiny_run, run, symlinks=True)


def row(run, title):
    return only(row for row in status(run) if row.title == title)


def job_log(run, stage):
    return (run / f"logs/slurm/{row(run, stage).job}_0_log.out").read_text()


def train_on(run):
    """Wait for a new checkpoint, and return the job that wrote it."""
    before = max(saved_steps(run), default=0)
    wait_until(lambda: max(saved_steps(run), default=0) > before, 240)
    return row(run, "pet_vqgan").job


def rank_process(job, rank):
    def matches(process):
        environment = process.info["environ"] or {}
        ours = environment.get("SLURM_CONF") == os.environ["SLURM_CONF"] and environment.get("SLURM_JOB_ID") == job
        return ours and environment.get("SLURM_PROCID") == str(rank) and process.info["cmdline"][0] == sys.executable

    return only(filter(matches, psutil.process_iter(["environ", "cmdline"])))


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_the_whole_job_runs_on_two_nodes(run, tiny_run, engine):
    arguments = *TWO_NODES, f"run_dir={run}", f"engine={engine}", "runtime.device=auto"
    done = subprocess.run([sys.executable, REPOSITORY / "tools/launch.py", *arguments], cwd=run.parent, timeout=120)
    assert done.returncode == 0 and row(run, "report").state == "queued"
    assert "in use by SLURM job" in dist_ad("launch", *arguments, status=1).stderr
    job = command("scontrol", "show", "job", row(run, "performer").job)
    assert "NumNodes=2" in job and "gpu:1" in job and f"JobName={run.name}-performer" in job
    wait_until(lambda: not Records(run).live_jobs(), 600)
    assert {row.state for row in status(run)} == {"finished"}
    assert f"2 rank(s), {engine}" in job_log(run, "performer")
    assert_close(load(weights(run)), load(weights(tiny_run)), atol=1e-4, rtol=1e-3)
    assert len(read_csv(run / "detections/scores.csv")) == 3 and not list(run.parent.rglob("pwned"))
    assert "Report:" in dist_ad("launch", *arguments).stdout and not Records(run).launch()["jobs"]


def test_a_detector_from_another_package_runs_on_two_nodes(run):
    few = (f"data.phantoms.{own}" for own in ("train=4", "val=2", "test=2", "spacing_mm=25"))
    small = "size=demo", "data.source=phantoms", "field_of_view.shape=16,12,32", "training.steps=4", *few
    dist_ad("launch", "pet_example", *small, "cluster=slurm", "nodes=2", "engine=zero2", f"run_dir={run}", "--wait")
    assert "2 rank(s), zero2" in job_log(run, "denoiser") and len(read_csv(run / "detections/scores.csv")) == 2


def test_training_survives_what_the_cluster_does(prepared, tiny_run, tmp_path):
    run, calm = prepared, shutil.copytree(tiny_run, tmp_path / "calm", symlinks=True)
    shutil.rmtree(run / "checkpoints")
    dist_ad("launch", *TINY, *LONG, f"run_dir={calm}", "ranks_per_node=2")
    launch = "launch", *TWO_NODES, *LONG, f"run_dir={run}"

    def disturb(*words):
        """The job must stop, come back by itself, and go on from the very step at which it stopped."""
        job = train_on(run)
        starts = job_log(run, "pet_vqgan").count("resuming")
        command(*(word.format(job) for word in words))
        wait_until(lambda: job_log(run, "pet_vqgan").count("resuming") > starts, 300)
        saved, resumed = re.findall(r"(?:saved|resuming after) step (\d+)", job_log(run, "pet_vqgan"))[-2:]
        assert saved == resumed

    dist_ad(*launch)
    disturb("scancel", "--signal=USR2", "{}")
    disturb("scontrol", "requeue", "{}")

    rank_process(train_on(run), 1).kill()
    wait_until(lambda: not Records(run).live_jobs(), 120)
    assert (row(run, "pet_vqgan").state, row(run, "report").state) == ("failed", "cancelled")
    assert "Killed" in row(run, "pet_vqgan").note

    dist_ad(*launch)
    train_on(run)
    assert "Cancelled" in dist_ad("cancel", run).stdout
    assert f"saved step {saved_steps(run)[-1]}\n" in job_log(run, "pet_vqgan")
    assert row(run, "pet_vqgan").state == "cancelled" and not Records(run).live_jobs()

    dist_ad(*launch, "--wait")
    assert weights(run) == weights(calm)


@pytest.mark.parametrize("warned", [True, False])
def test_a_job_that_reaches_its_time_limit_requeues_itself_and_loses_no_step(prepared, tiny_run, tmp_path, warned):
    run = prepared
    shutil.rmtree(run / "checkpoints")
    endless = "pet_vqgan.training.steps=10000000"
    dist_ad(
        "launch", *TWO_NODES, endless, f"run_dir={run}", "checkpoints.every_steps=50", "resources.pet_vqgan.minutes=2"
    )
    job = train_on(run)
    if not warned:
        # SLURM looks at limits twice a minute, so it nearly always finds this one passed before it has warned.
        command("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    wait_until(lambda: "resuming" in job_log(run, "pet_vqgan"), 400)
    log = job_log(run, "pet_vqgan")
    assert re.search(r"saved step (\d+)", log)[1] == re.search(r"resuming after step (\d+)", log)[1]
    assert not (warned and "DUE TO TIME LIMIT" in log) and row(run, "report").state == "queued"

    # A plain scancel, of which dist_ad knows nothing, must not bring it back.
    command("scancel", job)
    wait_until(lambda: not Records(run).live_jobs(), 120)
    assert row(run, "pet_vqgan").state == "cancelled"

    step, calm = saved_steps(run)[-1], shutil.copytree(tiny_run, tmp_path / "calm", symlinks=True)
    options = endless, f"run_dir={calm}", "ranks_per_node=2", f"checkpoints.every_steps={step}"
    with subprocess.Popen([*COMMAND, "launch", *TINY, *options]) as undisturbed:
        try:
            wait_until(lambda: step in saved_steps(calm), 600)
        finally:
            undisturbed.terminate()
    ours, theirs = (only(folder.glob(f"checkpoints/pet_vqgan-*/step-{step:09d}/state.*")) for folder in (run, calm))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_warning_while_scoring_requeues_and_the_run_finishes(prepared):
    run = prepared
    dist_ad("launch", *TWO_NODES, f"run_dir={run}", "sampling.sequences=300", "sampling.block=2")
    wait_until(lambda: row(run, "detect").step, 300)
    command("scancel", "--signal=USR2", row(run, "detect").job)
    wait_until(lambda: not Records(run).live_jobs(), 600)
    assert "Requeuing job" in job_log(run, "detect") and {row.state for row in status(run)} == {"finished"}
    assert len(read_csv(run / "detections/scores.csv")) == 3


def test_a_sweep_runs_as_arrays_and_a_failed_variant_spares_the_other(prepared):
    run, sweep = prepared, "sweep.performer.training.learning_rate=[2e-3,1e30]"
    done = dist_ad("launch", *TINY, "cluster=slurm", f"run_dir={run}", sweep, "--wait", status=1)
    assert "is not finite" in done.stderr
    jobs = Records(run).launch()["jobs"]
    assert len(jobs) == 12 and all("_" in job for job in jobs.values()) and not any("vqgan" in unit for unit in jobs)
    assert read_json(only(run.glob("sweep/*/metrics.json")))["scans"] == 3


def test_a_studys_last_job_writes_its_comparison(prepared):
    dist_ad("launch", *TINY, "cluster=slurm", f"run_dir={prepared}", "sweep.growing.basis=none,suv")
    wait_until((prepared / "comparison.html").exists, 300)
    assert len(read_csv(prepared / "comparison.csv")) == 2


def test_a_refused_stage_leaves_nothing_in_the_queue(run):
    done = dist_ad("launch", *TWO_NODES, f"run_dir={run}", "resources.detect.memory_gb_per_rank=9999", status=1)
    assert "SLURM refused the stage detect" in done.stderr
    wait_until(lambda: not Records(run).live_jobs(), 60)
    assert not list(run.glob("stages/*"))


@pytest.mark.parametrize("source", [".", "phantom-test001"])
def test_srun_divides_scans_or_one_scans_samples(tiny_run, tmp_path, source):
    scans = only(tiny_run.glob("stages/phantoms-*/scans/test")) / source
    script = REPOSITORY / "tools/kde_sample.py"
    words = sys.executable, script, tiny_run / "model", scans, tmp_path, "runtime.precision=fp32"
    assert command("srun", "--nodes=2", "--ntasks=3", *map(str, words)).count("Scores:") == 1
    assert len(maps(tmp_path)) == (3 if source == "." else 1)
    for case, values in maps(tmp_path).items():
        np.testing.assert_allclose(values, maps(tiny_run / "detections")[f"test_{case}"], atol=1e-5, rtol=0)


def test_the_oct_job_runs_on_two_nodes(run, tiny_oct_run):
    dist_ad("launch", *TINY_OCT, "cluster=slurm", "nodes=2", f"run_dir={run}", "--wait")
    assert "2 rank(s), ddp" in job_log(run, "vqgan")
    assert_close(load(weights(run)), load(weights(tiny_oct_run)), atol=2e-3, rtol=0)
    ours, alone = ([float(row["score"]) for row in read_csv(r / "detections/scores.csv")] for r in (run, tiny_oct_run))
    np.testing.assert_allclose(ours, alone, rtol=0.02)


def test_sharding_as_an_array(tiny_run, tmp_path):
    source, store = only(tiny_run.glob("stages/phantoms-*/scans")), tmp_path / "store"
    line = shlex.join(map(str, [sys.executable, REPOSITORY / "shards/pet.py", source, store, "--part", "slurm"]))
    subprocess.run(
        ["sbatch", "--wait", "--array=2-6:2", "--mem=1G", "--wrap", line], cwd=tmp_path, check=True, timeout=300
    )
    assert all("is done" in log.read_text() for log in tmp_path.glob("slurm-*.out"))
    assert "All 10 case(s) are whole" in dist_ad("verify", store).stdout
