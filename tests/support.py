"""What several test files share."""

import csv
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import pytest

from dist_ad.config.load import load_job
from dist_ad.distributed.launchers import free_port
from dist_ad.oct import store as oct_store
from dist_ad.pet import store as pet_store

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


def dist_ad(*arguments, status=0, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def shard_pet(source, store, *options):
    return pet_store.shard(source, pet_store.find_cases(source), store, *options)


def shard_oct(source, store, *options):
    return oct_store.shard(source, oct_store.find_cases(source), store, *options)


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
