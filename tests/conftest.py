import os
import tarfile

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from dist_ad.config.training import Lpips
from dist_ad.errors import UserError
from dist_ad.train.pretrained import lpips_weights
from tests.support import TINY, TINY_OCT, dist_ad, in_a_process, shared

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["DIST_AD_SECRET"] = "of the tests"


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Builds a folder once for all of pytest's workers. Tests copy it before they change it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def built(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                build(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return built


@pytest.fixture(scope="session")
def real_dicom(once):
    """Unpacks one of the real data sets, which are not part of the repository."""

    def unpack(name):
        with tarfile.open(shared(f"pet-dicom/{name}.tar.xz")) as tar:
            return once(f"dicom-{name}", lambda folder: tar.extractall(folder, filter="data")) / name

    return unpack


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The demo, as a user runs it."""
    folder = tmp_path_factory.mktemp("demo")
    done = in_a_process("demo", "pet", cwd=folder)
    return folder / "runs" / "demo", done


@pytest.fixture(scope="session")
def tiny_run(once):
    """A finished run of networks too small to learn anything."""
    return once("tiny", lambda run: dist_ad("launch", *TINY, f"run_dir={run}"))


@pytest.fixture(scope="session")
def tiny_oct_run(once):
    return once("tiny-oct", lambda run: dist_ad("launch", *TINY_OCT, f"run_dir={run}"))


@pytest.fixture(scope="session")
def vgg_weights():
    try:
        return lpips_weights(Lpips(network="vgg"))
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _same_random_numbers_each_time():
    torch.manual_seed(0)
