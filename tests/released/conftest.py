import tarfile

import pytest


@pytest.fixture
def old(request, tmp_path):
    """What a release wrote: the test file's ARCHIVE, unpacked."""
    with tarfile.open(request.path.with_name(request.module.ARCHIVE)) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path
