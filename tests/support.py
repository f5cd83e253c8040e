"""What several test files share."""

import csv
import io
import logging
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import nibabel
import pytest

from dist_ad import cli
from dist_ad.distributed.launchers import free_port
from dist_ad.errors import raise_for_failed_cases
from dist_ad.launch import local, worker
from dist_ad.launch.jobs import load_job
from dist_ad.oct.modality import OCT
from dist_ad.pet.modality import PET
from dist_ad.pipeline import detect as detection
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.shard import find_cases, shard
from dist_ad.progress import Progress

REPOSITORY = Path(__file__).resolve().parents[1]
TINY = [str(REPOSITORY / "tests" / "tiny.yaml")]
TINY_OCT = [str(REPOSITORY / "tests" / "tiny_oct.yaml")]
SHARED = REPOSITORY.parent / "shared" / "data"
COMMAND = [sys.executable, "-m", "dist_ad"]


def shared(name):
    """Real data, which is not part of the repository."""
    if not (SHARED / name).exists():
        pytest.skip(f"{SHARED / name} is absent")
    return SHARED / name


def tiny_job(*overrides):
    return load_job(*TINY, overrides)


def in_a_process(*arguments, status=0, **options):
    """For what a command does to its own process: signals, ranks, imports and the frozen code."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def _one_rank_here(plan, code, records, in_processes=local._run_ranks):
    if plan.execution.ranks_per_node > 1:
        return in_processes(plan, code, records)
    try:
        worker.work(plan.root, None)
    except SystemExit as ending:
        return ending.code
    return 0


def dist_ad(*arguments, status=0, cwd=None):
    """A command in this process, which spares it seconds of imports. So is a launch's worker, if there is only one."""
    out, errors, logger, code = io.StringIO(), io.StringIO(), logging.getLogger("dist_ad"), 0
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(errors):
        patch.chdir(cwd or Path.cwd())
        patch.setattr(sys, "argv", ["dist-ad", *map(str, arguments)])
        patch.setattr(local, "_run_ranks", _one_rank_here)
        patch.setattr(worker, "_exit", sys.exit)
        for owner, name in ((logger, "handlers"), (logger, "propagate"), (Progress, "_report_file")):
            patch.setattr(owner, name, getattr(owner, name))
        try:
            cli.main()
        except SystemExit as ending:
            code = ending.code or 0
    done = subprocess.CompletedProcess(arguments, code, out.getvalue(), errors.getvalue())
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def shard_pet(source, store, *options):
    return shard(PET, source, find_cases(PET, source), store, *options)


def shard_oct(source, store, *options):
    return shard(OCT, source, find_cases(OCT, source), store, *options)


def detect(model, cases, out, overrides=()):
    """As the command does, but of chosen cases. Returns the results."""
    loaded = Model(model, overrides)
    raise_for_failed_cases(detection.detect(loaded, cases, out)[0])
    return loaded.detector.modality.results(out)


def only(paths):
    [path] = paths
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return value


def board(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()


def torchrun(ranks):
    endpoint = f"--master-addr=127.0.0.1 --master-port={free_port()}".split()
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *endpoint]


def weights(run):
    return (run / "model/weights.safetensors").read_bytes()


def saved_steps(run, stage="pet_vqgan"):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob(f"checkpoints/{stage}-*/step-*"))


def maps(folder):
    return {path.parent.name: nibabel.load(path).get_fdata() for path in sorted(folder.glob("*/anomaly.nii.gz"))}


def discover(source):
    return find_cases(PET, source)
