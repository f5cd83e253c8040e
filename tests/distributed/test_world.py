"""Leaving the other ranks."""

import subprocess
import sys

import pytest

from tests.support import torchrun

SCRIPT = """
import sys
from pathlib import Path

from dist_ad.distributed.world import joined


def gloo_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


with joined(Path(sys.argv[1]), "cpu") as kept:
    assert kept.gather(kept.rank) == [0, 1] and gloo_threads()
assert not gloo_threads()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_outlives_the_meeting_to_abort_the_exit(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([*torchrun(2), script, tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
