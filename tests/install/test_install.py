"""The package in new environments outside the checkout, and the README's commands as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from dist_ad.config.layers import read_yaml
from dist_ad.distributed.launchers import free_port
from dist_ad.imaging.volume import Volume
from dist_ad.oct.phantoms import write_phantoms
from dist_ad.oct.settings import OctPhantoms
from dist_ad.pet.phantoms import phantom
from tests import dicom
from tests.support import REPOSITORY, TINY, only, read_csv, wait_until

pytestmark = pytest.mark.install

#: .ci/run, and the tests of the demo, run these.
RUN_ELSEWHERE = ("make demo", "make test", "make install && source .venv/bin/activate")


def run(command, folder, environment=None):
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """The environment's variables. Both hold what is committed."""
    root, source = tmp_path_factory.mktemp(request.param), f"git+{REPOSITORY.as_uri()}"
    run([sys.executable, "-m", "venv", "env"], root)
    if request.param == "wheel":
        run(["env/bin/pip", "wheel", "--no-deps", source], root)
        source = only(root.glob("*.whl"))
    run(["env/bin/pip", "install", "--no-compile", source], root)
    yield {**os.environ, "PATH": f"{root / 'env/bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    run(["rm", "-r", "env"], root)


def test_the_demo_and_a_job_by_name(installed, tmp_path):
    assert "report.html" in run(["dist-ad", "demo"], tmp_path, installed)
    options = ["size=demo", "data.source=phantoms", "cluster=local", "run_dir=runs/demo", "score.kind=kde"]
    run(["dist-ad", "launch", "pet_performer", *options], tmp_path, installed)
    assert len(read_csv(tmp_path / "runs/demo/detections/scores.csv")) == 8


def prepare(folder):
    """The folders that the README names, and presets that take seconds."""
    for number in range(9):
        scan, study = (
            phantom(number, 25, number % 2),
            folder / ("SCANS" if number else "NEW_SCANS") / f"pätient {number}",
        )
        facts = {"PatientID": str(number), "StudyInstanceUID": f"1.2.3.{number}"}
        dicom.save(study / "pet", dicom.slices(scan.suv, "PT", **facts))
        dicom.save(study / "ct", dicom.slices(Volume(scan.ct, scan.suv.affine), "CT", **facts))
    write_phantoms(folder / "B_SCANS", OctPhantoms(train=8, val=4, test=4))
    (folder / "NEW_B_SCANS").symlink_to("B_SCANS/test")
    tiny = read_yaml(REPOSITORY / "configs/pet_performer/size/demo.yaml") | read_yaml(Path(*TINY))
    presets = {
        "pet_performer": {key: value for key, value in tiny.items() if key not in ("job", "size", "run_dir")},
        "oct_features": {
            "cluster": "local",
            "outline.training.steps": 5,
            "outline.training.batch_size": 2,
            "memory.patches": 64,
        },
    }
    for job, preset in presets.items():
        (path := folder / "configs" / job / "size/small.yaml").parent.mkdir(parents=True)
        path.write_text(yaml.safe_dump(preset))
    (folder / "tools").symlink_to(REPOSITORY / "tools")


def serves(command, folder, environment):
    port, opener = free_port(), build_opener(ProxyHandler({}))

    def runs():
        try:
            return "performer" in opener.open(f"http://127.0.0.1:{port}/data/runs").read().decode()
        except OSError:
            assert server.poll() is None

    with subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], cwd=folder, env=environment) as server:
        try:
            wait_until(runs)
        finally:
            server.terminate()


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_the_readmes_commands(installed, tmp_path):
    prepare(tmp_path)
    run(["dist-ad", "init"], tmp_path, installed)
    blocks = re.findall(r"```\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL)
    for command in (shlex.split(line, comments=True) for block in blocks for line in block.splitlines()):
        if command[0] == "tensorboard":
            serves(command, tmp_path, installed)
        elif " ".join(command) not in RUN_ELSEWHERE:
            run(command, tmp_path, installed)
    assert [len(read_csv(tmp_path / out / "scores.csv")) for out in ("OUT", "OCT_OUT")] == [1, 4]
    assert (tmp_path / "OUT/report.html").is_file() and only((tmp_path / "SEGS").glob("*.dcm"))
