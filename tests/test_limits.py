"""Small files that stand for far more than there is memory for."""

import resource
import subprocess
import threading
import zipfile

import nibabel as nib
import numpy as np
import openpyxl
import pytest
from isal import igzip

from dist_ad.config.layers import parse_list, read_yaml
from dist_ad.distributed.threads import for_each
from dist_ad.errors import UserError
from dist_ad.imaging import volume
from dist_ad.imaging.nifti import read_nifti
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.sources.manifest import read_manifest
from tests.support import COMMAND

CAP = 3_000_000_000


def write_zeros(path, shape, dtype, whole=True):
    """Unless it is `whole`, only its size on disk fits its header."""
    header = nib.Nifti1Image(np.zeros((1, 1, 1), dtype), np.eye(4)).header
    header.set_data_shape(shape), header.set_data_offset(352)
    plane = bytes(shape[0] * shape[1] * np.dtype(dtype).itemsize)
    rest = igzip.compress(plane) * shape[2] if whole else bytes(len(plane) * shape[2] // 1000)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(igzip.compress(header.binaryblock + bytes(4)) + rest)
    return path


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
@pytest.mark.parametrize("as_stored", [False, True])
def test_a_volume_that_cannot_fit_is_refused_by_its_header(tmp_path, monkeypatch, dtype, as_stored):
    monkeypatch.setattr(volume, "memory_limit", lambda: CAP)
    with pytest.raises(UserError, match=r"1024 x 1024 x 1000 voxels, which need .* may use 3\.0"):
        read_nifti(write_zeros(tmp_path / "a.nii.gz", (1024, 1024, 1000), dtype, whole=False), as_stored)


@pytest.mark.slow
def test_under_a_real_cap_the_other_cases_finish_and_without_one_a_total_body_ct_goes_in(tmp_path):
    write_zeros(tmp_path / "in/huge/SUV.nii.gz", (1024, 1024, 1000), "f4")
    write_scan(tmp_path / "in/sound", phantom(0, 40, True))
    done = subprocess.run(
        [*COMMAND, "shard", "pet", tmp_path / "in", tmp_path / "store"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
    )
    assert done.returncode == 1 and "this process may use 3.0" in done.stderr and "Traceback" not in done.stderr
    assert PET.store(tmp_path / "store").names() == ["sound"]
    ct = read_nifti(write_zeros(tmp_path / "ct.nii.gz", (512, 512, 2000), "i2"), as_stored=True)
    assert ct.voxels.shape == (512, 512, 2000)


def test_a_case_that_runs_out_of_memory_fails_alone_and_one_that_was_crowded_out_gets_a_second_try():
    def crowded():
        if threading.current_thread() is not threading.main_thread():
            raise MemoryError

    work = {"huge": lambda: np.empty(1 << 60, np.uint8), "crowded": crowded, "sound": list}
    failures = for_each("test", work, 2, may_repeat=True)
    assert list(failures) == ["huge"] and "needs more memory" in failures["huge"]


@pytest.mark.parametrize(("megabytes", "cause"), [(300, "unpacks to over 256 MiB"), (1, "row of over 131,072")])
def test_a_workbook_with_one_huge_cell(tmp_path, megabytes, cause):
    book = openpyxl.Workbook()
    book.active.append(["image"]), book.active.append(["HUGE"])
    book.save(tmp_path / "small.xlsx")
    big = zipfile.ZipFile(tmp_path / "big.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with zipfile.ZipFile(tmp_path / "small.xlsx") as small, big:
        for name in small.namelist():
            before, found, after = small.read(name).partition(b"HUGE")
            with big.open(name, "w") as member:
                member.writelines([before, *[b"x" * (1 << 20)] * (megabytes if found else 0), after])
    with pytest.raises(UserError, match=cause):
        read_manifest(tmp_path / "big.xlsx", PET.columns)


def test_a_table_with_one_endless_row(tmp_path):
    (tmp_path / "list.csv").write_text("image\na" + "," * 200_000)
    with pytest.raises(UserError, match="row of over"):
        read_manifest(tmp_path / "list.csv", PET.columns)


def levels(first, following):
    return "\n".join([first, *(following.replace("N", str(n)).replace("M", str(n - 1)) for n in range(1, 40))])


@pytest.mark.parametrize(
    "text",
    [
        levels(f"a0: {'x' * 100_000}", "aN: ${aM}${aM}"),
        pytest.param(levels("a0: [1]", "aN: ['${aM}', '${oc.select:aM,0}']"), marks=pytest.mark.slow),
        levels("a0: &a0 [1]", "aN: &aN [*aM, *aM]"),
        levels("a0: &a0 {b: 1}", "aN: &aN {<<: [*aM, *aM]}"),
        "a: &a [*a]",
    ],
    ids=["text", "lists", "aliases", "merges", "a loop"],
)
def test_settings_that_multiply_are_refused(tmp_path, text):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=r"grow too large|aliases are written out|recursion"):
        read_yaml(tmp_path / "job.yaml")


def test_ordinary_references_work_and_a_list_on_the_command_line_has_the_same_limit(tmp_path):
    (tmp_path / "job.yaml").write_text("size: &s demo\nagain: *s\nrun_dir: runs/${size}-${again}")
    assert read_yaml(tmp_path / "job.yaml")["run_dir"] == "runs/demo-demo"
    with pytest.raises(UserError, match="aliases"):
        parse_list(f"[{levels('&a0 [1],', '&aN [*aM, *aM],')}]")
