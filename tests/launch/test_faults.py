"""Whatever stops a run, launching it again ends with the weights of an undisturbed one."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from dist_ad.files import digest_path
from tests.support import COMMAND, TINY, board, dist_ad, in_a_process, only, saved_steps, wait_until, weights

STEPS = 400
LONG = [*TINY, "ranks_per_node=2", f"pet_vqgan.training.steps={STEPS}", "checkpoints.every_steps=20"]


@pytest.fixture
def start(tmp_path):
    """Starts a launch, and returns once it has saved a new checkpoint."""
    started = []

    def launch(run, *overrides):
        before = max(saved_steps(run), default=0)
        command = [*COMMAND, "launch", *LONG, f"run_dir={run}", *overrides]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True))
        wait_until(lambda: max(saved_steps(run), default=0) > before or started[-1].poll() is not None)
        return started[-1], psutil.Process(started[-1].pid).children()

    yield launch
    for process in started:
        process.kill()


def ended(process, status):
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == status and "Traceback" not in errors, errors
    return errors


def with_fault(fault, step):
    return {**os.environ, "PYTHONPATH": str(Path(__file__).parent / "faults"), "FAULT": f"{fault} step-{step:09d}"}


@pytest.mark.slow
def test_a_run_survives_one_fault_after_another(start, tmp_path):
    calm, run = tmp_path / "calm", tmp_path / "run"
    in_a_process("launch", *LONG, f"run_dir={calm}")

    # A warning to one rank stops both at one step, and that very step is saved.
    launcher, ranks = start(run)
    ranks[1].send_signal(signal.SIGUSR2)
    stopped_at = int(re.search(r"saved step (\d+)", ended(launcher, 130))[1])
    assert saved_steps(run)[-1] == stopped_at < STEPS

    launcher, ranks = start(run)
    ranks[1].kill()
    errors = ended(launcher, 1)
    assert f"resuming after step {stopped_at}\n" in errors and "Rank 1 was ended by SIGKILL" in errors
    assert re.search(r"pet_vqgan +failed .*SIGKILL", dist_ad("status", run).stdout)

    # Ranks do not outlive their launcher.
    launcher, ranks = start(run)
    launcher.kill()
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks))

    step = saved_steps(run)[-1] + 40
    in_a_process("launch", *LONG, f"run_dir={run}", status=1, env=with_fault("kill", step))
    assert saved_steps(run)[-1] == step - 20 and list(run.glob("checkpoints/*/.draft-*"))

    last_good = only(run.glob(f"checkpoints/pet_vqgan-*/step-{step - 20:09d}"))
    intact = digest_path(last_good)
    done = in_a_process("launch", *LONG, f"run_dir={run}", status=1, env=with_fault("full", step))
    assert done.stderr.count("error:") == 1 and "the disk or quota is full" in done.stderr
    assert digest_path(last_good) == intact and not list(run.glob("checkpoints/*/.draft-*"))

    with (last_good / "state.safetensors").open("r+b") as file:
        file.seek(-50, os.SEEK_END)
        file.write(b"damage")
    errors = in_a_process("launch", *LONG, f"run_dir={run}").stderr
    assert f"{last_good} is damaged" in errors and f"resuming after step {step - 40}\n" in errors

    assert weights(run) == weights(calm)
    # Each step's loss is the undisturbed run's, so it saw the same samples. A kill may lose a line, not a step.
    ours, theirs = (board(only(folder.glob("tensorboard/pet_vqgan-*"))).Scalars("loss/total") for folder in (run, calm))
    assert len(ours) > STEPS / 2 and {(e.step, e.value) for e in ours} <= {(e.step, e.value) for e in theirs}


@pytest.mark.slow
def test_a_live_run_refuses_a_second_launch_and_can_be_watched_and_cancelled(start, tmp_path):
    run = tmp_path / "run"
    launcher, _ = start(run, "pet_vqgan.training.steps=1000000", "ranks_per_node=1")
    assert "in use by another launch" in in_a_process("launch", *LONG, f"run_dir={run}", status=1).stderr
    shown = wait_until(lambda: re.search(r"pet_vqgan +running +\d+/1000000 +\d.*\n", dist_ad("status", run).stdout))
    assert re.search(r"shard +finished", shown.string) and re.search(r"report +queued", shown.string)
    assert "Cancelled" in dist_ad("cancel", run).stdout
    assert f"saved step {saved_steps(run)[-1]}\n" in ended(launcher, 130)
    assert re.search(r"pet_vqgan +cancelled", dist_ad("status", run).stdout)


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_job(start, tmp_path):
    launcher, ranks = start(tmp_path / "run", "pet_vqgan.training.steps=1000000", "rank_timeout_minutes=0.1")
    ranks[1].suspend()
    assert "died or hangs" in ended(launcher, 1)


def test_a_loss_that_is_not_finite_stops_with_good_checkpoints_only(tiny_run, tmp_path):
    from dist_ad.train.checkpoints import intact_checkpoints

    run = shutil.copytree(tiny_run, tmp_path / "run", symlinks=True)
    shutil.rmtree(run / "checkpoints")
    wild = "pet_vqgan.training.learning_rate=1e12", "checkpoints.every_steps=1"
    assert "is not finite at step" in dist_ad("launch", *TINY, f"run_dir={run}", *wild, status=1).stderr
    assert (
        not (run / "model").exists() and weights(tiny_run) == only(run.glob("earlier/*-model/weights.*")).read_bytes()
    )
    states = [state for _, state in intact_checkpoints(only(run.glob("checkpoints/pet_vqgan-*")))]
    assert states and all(tensor.isfinite().all() for state in states for tensor in state.values())
