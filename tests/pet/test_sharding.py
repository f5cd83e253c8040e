"""Stores under many workers, kills and damage."""

import shutil
import subprocess

import numpy as np
import pytest
import zarr
from PIL import Image

from dist_ad.data.ledger import Part
from dist_ad.distributed import threads
from dist_ad.errors import UserError
from dist_ad.oct import store as oct_store
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom as oct_phantom
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pipeline.shard import verify
from tests import dicom
from tests.support import COMMAND, dist_ad, only, shard_oct, shard_pet, wait_until


def content(store):
    files = (path for path in store.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(store): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    for number in range(12):
        dicom.save(
            root / f"p{number}", dicom.slices(phantom(number, 40, False).suv, "PT", StudyInstanceUID=f"1.{number}")
        )
    write_scan(root / "<b>nifti", phantom(1, 40, True))
    return root


@pytest.fixture(scope="module")
def whole(raw, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    assert shard_pet(raw, store, 1) == {}
    return store


@pytest.mark.slow
def test_processes_and_parts_that_run_together_give_the_same_store(raw, whole, tmp_path):
    assert 2 * threads.CASES_WORTH_A_PROCESS <= 13
    dist_ad("shard", "pet", raw, tmp_path / "processes", "--workers", 2)
    parts = [subprocess.Popen([*COMMAND, "shard", "pet", raw, tmp_path / "parts", "--part", f"{n}/2"]) for n in (1, 2)]
    assert [part.wait(120) for part in parts] == [0, 0]
    assert content(tmp_path / "processes") == content(whole) == content(tmp_path / "parts")


def test_it_carries_on_after_a_kill(raw, whole, tmp_path):
    with subprocess.Popen([*COMMAND, "shard", "pet", raw, tmp_path, "--workers", "1"]) as process:
        wait_until(lambda: list(tmp_path.glob("p*")))
        process.kill()
    (tmp_path / ".draft-0123abcd-p9").mkdir(exist_ok=True)
    finished = {path: path.stat().st_ino for path in tmp_path.glob("p*")}
    shard_pet(raw, tmp_path)
    assert content(tmp_path) == content(whole) and all(path.stat().st_ino == node for path, node in finished.items())
    assert not list(tmp_path.glob(".draft*"))


def test_verify_names_what_is_damaged_or_missing_and_sharding_mends_it(raw, whole, tmp_path):
    store = shutil.copytree(whole, tmp_path / "store")
    assert "All 13 case(s) are whole" in dist_ad("verify", store).stdout
    data = bytearray((chunk := store / "p1/suv/c/0/0/0").read_bytes())
    data[len(data) // 2] ^= 1
    chunk.write_bytes(data)
    (store / "p2/suv/c/0/0/0").unlink()
    (store / "p3/zarr.json").unlink()
    (store / "p4/suv/zarr.json").write_text("{}")
    shutil.rmtree(store / "p5")
    shutil.copyfile(store / "p7/suv/c/0/0/0", store / "p6/suv/c/0/0/0")
    listed = [
        line.split(":")[0].strip()
        for line in dist_ad("verify", store, status=1).stderr.splitlines()
        if line[:2] == "  "
    ]
    assert listed == [f"p{n}" for n in range(1, 7)]
    for name in listed:
        shutil.rmtree(store / name, ignore_errors=True)
    shard_pet(raw, store)
    assert verify(PET, store) == (13, {})


def test_verify_on_b_scans(tmp_path, monkeypatch):
    monkeypatch.setattr(oct_store, "SCANS_PER_TAR", 1)
    (raw := tmp_path / "raw").mkdir()
    for name in "abcd":
        Image.fromarray(oct_phantom(ord(name), False)[0]).save(raw / f"{name}.png")
    (raw / "e.png").write_bytes(b"no picture")
    shard_oct(raw, store := tmp_path / "store")
    a, b, c = map(OCT.store(store).tar_of, "abc")
    a.write_bytes(a.read_bytes()[:9000] + bytes(100) + a.read_bytes()[9100:])
    b.unlink(), c.unlink(), c.with_suffix(".index.json").unlink()
    assert sorted(verify(OCT, store)[1]) == ["a", "b", "c"]
    a.unlink()
    assert list(shard_oct(raw, store)) == ["e"] and verify(OCT, store) == (4, {})
    assert "e.png is not a whole" in (store / "quality.html").read_text()


def test_viewers_and_the_quality_page(whole):
    group = zarr.open_group(whole / "b_nifti", mode="r")
    image = group.attrs["ome"]["multiscales"][0]
    array = group[only(image["datasets"])["path"]]
    assert tuple(axis["name"] for axis in image["axes"]) == array.metadata.dimension_names == ("x", "y", "z")
    assert image["datasets"][0]["coordinateTransformations"] == [{"type": "scale", "scale": [40, 40, 40]}]
    np.testing.assert_array_equal(array[:], PET.store(whole).scan("b_nifti").suv.voxels)
    page = (whole / "quality.html").read_text()
    assert page.count("data:image/jpeg") == 13 and f"to {array[:].max():.1f}" in page and "<b>nifti" not in page


def test_a_changed_manifest_changes_the_split_without_rewriting_voxels(raw, tmp_path):
    nodes = set()
    for split, label in (("train", "normal"), ("test", "")):
        (tmp_path / "list.csv").write_text(f"image,case,split,label\n{raw / 'p1'},one,{split},{label}")
        shard_pet(tmp_path / "list.csv", tmp_path / "store")
        case = PET.store(tmp_path / "store").case("one")
        assert (case.split, case.label) == (split, label or "unknown")
        nodes.add((tmp_path / "store/one/suv").stat().st_ino)
    assert len(nodes) == 1


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "slurm"])
def test_a_wrong_part_is_refused(text):
    with pytest.raises(UserError, match="--part"):
        Part.parse(text)
