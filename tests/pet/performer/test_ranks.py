"""Scoring under torchrun and mpirun. tests/slurm covers srun."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import REPOSITORY, dist_ad, maps, only, read_csv, torchrun

#: Blocks that do not line up with the ranks' shares, and enough samples to need several blocks of voxels.
SAMPLING = ["sampling.sequences=60", "sampling.decodes=4", "sampling.block=16"]


def mpirun(ranks):
    pytest.importorskip("mpi4py")
    return [Path(sys.executable).with_name("mpirun"), "-n", str(ranks), sys.executable]


@pytest.fixture(scope="module")
def alone(tiny_run, tmp_path_factory):
    model = shutil.copytree(tiny_run / "model", tmp_path_factory.mktemp("kde") / "model")
    description = model / "model.json"
    description.write_text(description.read_text().replace('"kind": "tail"', '"kind": "kde"'))
    source = only(tiny_run.glob("stages/phantoms-*/scans/test"))
    dist_ad("detect", model, source, model.with_name("out"), *SAMPLING)
    return model, source, model.with_name("out")


@pytest.mark.parametrize(
    ("launcher", "ranks", "missing"), [(torchrun, 2, 3), (torchrun, 3, 1), (mpirun, 2, 1), (mpirun, 3, 2)]
)
@pytest.mark.slow
def test_maps_do_not_depend_on_the_ranks_and_only_missing_cases_are_done(alone, tmp_path, launcher, ranks, missing):
    model, source, expected = alone
    out = shutil.copytree(expected, tmp_path / "out")
    cases = sorted(maps(out))
    for case in cases[:missing]:
        shutil.rmtree(out / case)
    kept = {case: (out / case).stat().st_ino for case in cases[missing:]}
    command = [*launcher(ranks), REPOSITORY / "tools/kde_sample.py", model, source, out, *SAMPLING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and done.stdout.count("Scores:") == 1, done.stderr
    assert ("ranks share each scan" in done.stderr) == (missing < ranks)
    assert kept == {case: (out / case).stat().st_ino for case in kept}
    for case, values in maps(expected).items():
        assert values.max() > 1
        np.testing.assert_allclose(maps(out)[case], values, atol=1e-5, rtol=0)
    assert read_csv(out / "scores.csv") == read_csv(expected / "scores.csv")
