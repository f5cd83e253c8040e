import numpy as np
import pytest
import webdataset
import zarr

from dist_ad.data.tar_shards import TarShards, write_shard
from dist_ad.data.volume_store import VolumeStore
from dist_ad.errors import UserError
from dist_ad.files import read_json, write_json

VOXELS = np.random.default_rng(0).random((130, 7, 9), np.float32)


@pytest.fixture
def store(tmp_path):
    store = VolumeStore(tmp_path / "store", "tests", create=True)
    store.write("1.2.3", {"suv": VOXELS, "mask": np.zeros((3, 3, 3), np.uint8)}, {"note": "é"})
    return store


def test_plain_zarr_reads_a_store_that_has_one_data_file_an_array(store):
    case = zarr.open_group(store.root, mode="r")["1.2.3"]
    assert case.metadata.zarr_format == 3 and case.attrs["dist_ad"]["note"] == "é"
    np.testing.assert_array_equal(case["suv"][:], VOXELS)
    assert not store.read("1.2.3", "mask").any()
    assert len([path for path in store.root.glob("*/suv/c/**/*") if path.is_file()]) == 1


@pytest.mark.parametrize("damage", [None, lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"xx" + b[101:]])
def test_damage_is_never_read_as_zeros(store, damage):
    file = store.root / "1.2.3/suv/c/0/0/0"
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(UserError, match="damaged"):
        store.read("1.2.3", "suv")


def test_a_newer_format_is_refused(store):
    group = read_json(store.root / "zarr.json")
    group["attributes"]["dist_ad"]["format_version"] += 1
    write_json(store.root / "zarr.json", group)
    with pytest.raises(UserError, match="Upgrade"):
        VolumeStore(store.root, "tests")


def test_a_folder_of_other_files_is_not_taken_over(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="other files"):
        VolumeStore(tmp_path, "tests", create=True)


def test_plain_webdataset_and_the_index_agree_even_for_dotted_keys(tmp_path):
    samples = [(f"1.2.{n}/é{'x' * 120}", {"pet": np.arange(n + 1), "ct": np.full(2, n)}) for n in range(3)]
    write_shard(tmp_path / "a.tar", samples)
    plain = list(webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False).decode())
    indexed = TarShards(tmp_path)
    assert len(plain) == len(indexed) == 3
    for n, (_, arrays) in enumerate(samples):
        for name, values in arrays.items():
            np.testing.assert_array_equal(plain[n][f"{name}.npy"], values)
            np.testing.assert_array_equal(indexed[n][name], values)
