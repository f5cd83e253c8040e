import os
import tarfile

import pytest
import torch
from hypothesis import settings

from dist_ad.errors import UserError
from dist_ad.train.pretrained import lpips_weights
from tests.support import TINY, TINY_OCT, dist_ad, shared

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def real_dicom(tmp_path_factory):
    """Unpacks one of the real data sets, which are not part of the repository."""
    root = tmp_path_factory.mktemp("dicom")

    def unpack(name):
        archive = shared(f"pet-dicom/{name}.tar.xz")
        if not (root / name).exists():
            with tarfile.open(archive) as tar:
                tar.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The demo, as a user runs it."""
    folder = tmp_path_factory.mktemp("demo")
    done = dist_ad("demo", "pet", cwd=folder)
    return folder / "runs" / "demo", done


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A finished run of networks too small to learn anything. Tests copy it before they change it."""
    run = tmp_path_factory.mktemp("tiny") / "run"
    dist_ad("launch", *TINY, f"run_dir={run}")
    return run


@pytest.fixture(scope="session")
def tiny_oct_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("tiny-oct") / "run"
    dist_ad("launch", *TINY_OCT, f"run_dir={run}")
    return run


@pytest.fixture(scope="session")
def vgg_weights():
    try:
        return lpips_weights("vgg", None)
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _same_random_numbers_each_time():
    torch.manual_seed(0)
