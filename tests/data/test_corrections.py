"""A store follows its source, loses nothing by it, and is refused while it is unfinished."""

import io
import os
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK
import tifffile
from PIL import Image

from dist_ad import api
from dist_ad.data import corrections
from dist_ad.data.ledger import Part
from dist_ad.data.listings import Earlier, Listings
from dist_ad.data.pseudonyms import VARIABLE, secret_file
from dist_ad.data.splits import Cohort, assign_splits
from dist_ad.errors import UserError
from dist_ad.files import array_digest, digest, files_under, read_json
from dist_ad.imaging.volume import Volume
from dist_ad.oct import store as oct_store
from dist_ad.oct.cohort import OctCohort
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.settings import OctData
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import write_scan
from dist_ad.pet.scan import Scan
from dist_ad.pipeline.job import Source
from dist_ad.pipeline.shard import find_cases, shard, stored, verify
from tests.support import dist_ad, only, read_csv


def noise(seed, shape=(24, 32)):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(np.uint8)


def write_pet(folder, seed):
    write_scan(folder, Scan(Volume(noise(seed, (6, 6, 6)) / np.float32(60), np.diag([9.0, 9, 9, 1]))))
    # Unpacked, all are of one size.
    file = folder / "SUV.nii.gz"
    SimpleITK.WriteImage(SimpleITK.ReadImage(file), folder / "SUV.nii")
    file.unlink()


def write_oct(folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise(seed)).save(folder / "x.bmp")


@pytest.fixture(params=[(PET, write_pet, ""), (OCT, write_oct, "_x")], ids=["pet", "oct"])
def site(request, tmp_path, monkeypatch):
    """A source with three normal patients, and a store."""
    monkeypatch.setattr(oct_store, "SCANS_PER_TAR", 2)
    (modality, write, ending), source, store = request.param, tmp_path / "source", tmp_path / "store"
    for number in (1, 2, 3):
        write(source / f"normal/p{number}", number)

    def run(source=source, part="1/1", store=store):
        return shard(modality, source, find_cases(modality, source), store, 1, Part.parse(part))

    def cases(root=store):
        return {case.name.removesuffix(ending): case for case in find_cases(modality, root)}

    return SimpleNamespace(modality=modality, write=write, source=source, store=store, shard=run, cases=cases)


def everything(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_a_store_is_refused_until_every_part_has_seen_the_source_as_it_is(site):
    site.shard(part="2/2")
    for read in (site.cases, lambda: api.open_store(site.store), lambda: stored(site.modality, site.store, site.store)):
        with pytest.raises(UserError, match=r"unfinished.*--part 1 of 2 has not ended"):
            read()
    site.shard(part="1/2"), site.shard(part="2/2")
    assert len(site.cases()) == 3
    site.write(site.source / "normal/p1", 9)
    site.shard(part="2/2")
    assert "unfinished" in dist_ad("verify", site.store, status=1).stderr
    site.shard()
    assert verify(site.modality, site.store) == (3, {})


def test_every_command_refuses_an_unfinished_store_and_its_advice_works(tiny_run, tmp_path):
    for number in (1, 2):
        write_pet(tmp_path / f"source/p{number}", number)
    dist_ad("shard", "pet", tmp_path / "source", store := tmp_path / "store", "--part", "1/2")
    model, out = tiny_run / "model", tmp_path / "out"
    commands = [("detect", model, store, out), ("calibrate", model, store, out), ("convert", store, out)]
    commands += [("evaluate", tiny_run / "detections", store), ("shard", "pet", store, out)]
    commands += [("launch", tiny_run / "config.yaml", f"data.source={store}", f"run_dir={out}")]
    messages = [dist_ad(*command, status=1).stderr for command in commands]
    assert all("is unfinished" in message for message in messages)
    for file in store.glob(f".ledger/{messages[0].strip().rpartition('/')[2]}"):
        file.unlink()
    assert only(find_cases(PET, store)).name == "p1"


@pytest.mark.parametrize("parts", [["1/1"], ["2/2", "1/2"]])
def test_a_store_follows_a_move_and_a_removal_and_keeps_the_removed_scan_beside_it(site, tmp_path, parts):
    site.shard()
    image = site.cases()["normal_p2"].read().image
    (site.source / "abnormal").mkdir()
    (site.source / "normal/p1").rename(site.source / "abnormal/p1")
    shutil.rmtree(site.source / "normal/p2")
    for part in parts:
        site.shard(part=part)
    assert {name: case.label for name, case in site.cases().items()} == {
        "abnormal_p1": "lesions",
        "normal_p3": "normal",
    }
    assert b"normal_p2" not in everything(site.store) and verify(site.modality, site.store) == (2, {})
    np.testing.assert_array_equal(
        only(site.cases(aside := tmp_path / "store.removed/scans").values()).read().image, image
    )
    site.shard(aside), site.shard()
    assert sorted(site.cases()) == ["abnormal_p1", "normal_p2", "normal_p3"]


def test_an_emptied_source_takes_nothing_away_even_when_it_is_filled_again(site):
    site.shard()
    shutil.rmtree(site.source / "normal")
    with pytest.raises(UserError, match="holds no"):
        site.shard()
    for number in (4, 5):
        site.write(site.source / f"normal/p{number}", number)
        site.shard(part="1/2"), site.shard(part="2/2")
    assert len(site.cases()) == 5


def test_a_source_that_is_mostly_emptied_or_partly_unmounted_takes_nothing_away(site, tmp_path, monkeypatch):
    site.write(tmp_path / "disk/p4", 4)
    (site.source / "normal/mounted").symlink_to(tmp_path / "disk")
    site.shard()
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    monkeypatch.setattr(corrections, "MOST_CORRECTIONS", 1)
    shutil.rmtree(site.source / "normal/p1"), shutil.rmtree(site.source / "normal/p2")
    site.shard()
    assert len(site.cases()) == 4


def test_a_manifests_missing_file_keeps_its_stored_form_and_a_removed_row_does_not(site, tmp_path):
    rows = ["image", *map(str, files_under(site.source))]
    (manifest := tmp_path / "list.csv").write_text("\n".join(rows))
    site.shard(manifest)
    shutil.rmtree(site.source / "normal/p1")
    manifest.write_text("\n".join(rows[:-1]))
    assert "there is no" in only(site.shard(manifest).values())
    assert [(name[-2:], case.problem) for name, case in site.cases().items()] == [("p1", None), ("p2", None)]


def test_one_source_leaves_anothers_cases_alone_and_a_moved_source_is_still_followed(site, tmp_path):
    site.write(tmp_path / "other/normal/p7", 7)
    site.shard(), site.shard(tmp_path / "other")
    shutil.rmtree(tmp_path / "other")
    site.shard(moved := site.source.rename(tmp_path / "moved"))
    shutil.rmtree(moved / "normal/p2")
    site.shard(moved)
    assert sorted(site.cases()) == ["normal_p1", "normal_p3", "normal_p7"]


def pixels_in_tars(store):
    found = []
    for path in store.rglob("*.tar"):
        with tarfile.open(path) as tar:
            images = (tar.extractfile(member).read() for member in tar if member.name.endswith("image.png"))
            found += [array_digest(np.array(Image.open(io.BytesIO(image)))) for image in images]
    return sorted(found)


def test_no_tar_keeps_a_lost_frame_an_earlier_form_or_the_old_form_of_a_refused_scan(tmp_path):
    source, store = tmp_path / "source", tmp_path / "store"
    write_oct(source / "a", 1), write_oct(source / "b", 2), write_oct(source / "c", 3)
    tifffile.imwrite(source / "volume.tif", frames := noise(4, (5, 24, 32)))
    dist_ad("shard", "oct", source, store)
    opened = api.open_store(store)
    tifffile.imwrite(source / "volume.tif", frames[:2])
    write_oct(source / "a", 5)
    (source / "b/x.bmp").write_bytes(b"no picture")
    dist_ad("shard", "oct", source, store, status=1)
    assert pixels_in_tars(store) == sorted(map(array_digest, (noise(5), noise(3), *frames[:2])))
    assert [case.name for case in find_cases(OCT, store) if case.problem] == ["b_x"]
    assert len(find_cases(OCT, tmp_path / "store.removed/scans")) == 4
    np.testing.assert_array_equal(opened["c_x"].image, noise(3))


def swap(first, second):
    spare = first.rename(first.with_name("spare"))
    second.rename(first), spare.rename(second)


def at_one_time(folder):
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (1e9, 1e9))


def source_key(modality, path):
    return Source("data.source", path, modality).as_key({})


def test_a_swap_of_equal_sizes_and_times_is_noticed_and_a_restored_copy_costs_nothing(site, tmp_path):
    at_one_time(site.source)
    site.shard()
    before, key = site.cases(), source_key(site.modality, site.source)
    assert key == source_key(site.modality, site.source)
    held = {path: path.stat().st_ino for path in site.store.glob("[!.q]*")}
    shutil.copytree(site.source.rename(tmp_path / "backup"), site.source)
    site.shard()
    assert {path: path.stat().st_ino for path in site.store.glob("[!.q]*")} == held
    key = source_key(site.modality, site.source)
    swap(site.source / "normal/p1", site.source / "normal/p2")
    at_one_time(site.source)
    assert source_key(site.modality, site.source) != key
    site.shard()
    for cases in (site.cases(site.source), site.cases()):
        assert [case.has_stamp(before[name].stamp) for name, case in cases.items()] == [False, False, True]
    assert site.cases()["normal_p1"].image_digest == before["normal_p2"].image_digest


def test_results_notice_a_swap_too(tiny_oct_run, tmp_path):
    for number in (1, 2):
        (tmp_path / f"in/p{number}").mkdir(parents=True)
        Image.fromarray(phantom(number, False)[0]).save(tmp_path / f"in/p{number}/x.bmp")
    at_one_time(tmp_path / "in")
    scores = []
    for _ in range(2):
        dist_ad("detect", tiny_oct_run / "model", tmp_path / "in", tmp_path / "out")
        scores.append([float(row["score"]) for row in read_csv(tmp_path / "out/scores.csv")])
        swap(tmp_path / "in/p1", tmp_path / "in/p2")
    assert scores[1] == pytest.approx(scores[0][::-1]) != scores[0]


def test_a_swap_of_masks_alone_is_noticed(tmp_path):
    for number in (1, 2):
        write_oct(tmp_path / f"in/p{number}", number)
        Image.fromarray(np.eye(24, 32, number, np.uint8)).save(tmp_path / f"in/p{number}/x_mask.bmp")
    at_one_time(tmp_path / "in")
    dist_ad("shard", "oct", tmp_path / "in", tmp_path / "store")
    swap(tmp_path / "in/p1/x_mask.bmp", tmp_path / "in/p2/x_mask.bmp")
    dist_ad("shard", "oct", tmp_path / "in", tmp_path / "store")
    np.testing.assert_array_equal(api.open_store(tmp_path / "store")["p1_x"].mask, np.eye(24, 32, 2))


@pytest.mark.parametrize("entry", ["../far away/b1.dat", "LIST\n../far away/b1.dat", "../far/b%d.dat 1 1 1"])
def test_a_changed_data_file_behind_a_meta_image_is_noticed(tmp_path, entry):
    (source := tmp_path / "in").mkdir()
    (data := tmp_path / ("far" if "%" in entry else "far away") / "b1.dat").parent.mkdir()
    header = "ObjectType = Image\nNDims = 3\nDimSize = 32 24 1\nElementType = MET_UCHAR\n"
    (source / "a.mhd").write_text(f"{header}ElementDataFile = {entry}\n")
    (tmp_path / "list.csv").write_text("image\nin/a.mhd")
    keys = set()
    for seed in (1, 2):
        data.write_bytes(noise(seed).tobytes())
        os.utime(data, (seed, seed))
        dist_ad("shard", "oct", source, tmp_path / "store")
        np.testing.assert_array_equal(api.open_store(tmp_path / "store")["a"].image, noise(seed))
        keys |= {source_key(OCT, source), source_key(OCT, tmp_path / "list.csv")}
    assert len(keys) == 4


def manifest_of(path, files, patients):
    rows = (f"{file},{patient},left" for file, patient in zip(files, patients, strict=True))
    path.write_text("\n".join(["image,patient,volume", *rows]))
    return path


def test_a_patient_has_one_key_across_sources_and_nothing_else_that_is_written_depends_on_the_id(site, tmp_path):
    files = files_under(site.source)
    site.shard(manifest_of(tmp_path / "a.csv", files[:2], [1234567, 7654321]))
    site.shard(manifest_of(tmp_path / "b.csv", files[2:], [1234567]))
    first, second, third = site.cases().values()
    assert first.patient == third.patient != second.patient
    plain = only(find_cases(site.modality, tmp_path / "b.csv"))
    guessable = {digest("1234567")[:6], getattr(plain, "annotation_stamp", "1234567"), os.environ[VARIABLE]}
    assert plain.patient == digest("1234567")
    assert not [text for text in guessable if text.encode() in everything(site.store)]
    assert digest("1234567")[:6] not in str(getattr(plain, "volume", ""))


def test_another_secret_gives_other_keys_and_the_same_splits_and_cannot_add_to_the_store(site, tmp_path, monkeypatch):
    for number in range(4, 9):
        site.write(site.source / f"normal/p{number}", number)
    site.shard()
    monkeypatch.delenv(VARIABLE), monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    site.shard(store=tmp_path / "theirs")
    assert secret_file() == tmp_path / "config/dist_ad/secret" and secret_file().stat().st_mode & 0o077 == 0
    ours, theirs = (list(site.cases(root).values()) for root in (site.store, tmp_path / "theirs"))
    assert not {case.patient for case in ours} & {case.patient for case in theirs}
    splits = [[[c.name for c in own] for own in assign_splits(cases, 0.3, 0.3).values()] for cases in (ours, theirs)]
    assert splits[0] == splits[1]
    site.write(tmp_path / "more/test/p1", 11)
    with pytest.raises(UserError, match=f"another secret.*{VARIABLE}"):
        site.shard(tmp_path / "more")
    # With all of its scans at hand, the store simply takes the new keys.
    site.shard()
    assert [case.patient for case in site.cases().values()] == [case.patient for case in theirs]


def test_a_users_files_in_a_store_outlive_sharding(site, tmp_path):
    site.shard()
    edited = [site.store / "quality.html", *(folder / "drawn.txt" for folder in site.store.glob("normal_p[12]"))]
    for file in edited:
        file.write_text("mine")
    site.write(site.source / "normal/p1", 9), shutil.rmtree(site.source / "normal/p2")
    site.shard(), site.shard()
    kept = [file for file in files_under(tmp_path / "store.removed") if file.suffix in (".html", ".txt")]
    assert [file.read_text() for file in kept] == ["mine"] * len(edited)


def write_listings(source, tmp_path, kind=OctCohort, out="shard-1"):
    cases, refused, store = stored(OCT, source, tmp_path)
    cohort = kind(OctData(source="x", skip_bad_cases=True))
    Listings(tmp_path / out, store).write_splits(cohort, cases, refused, Earlier({}, {}, {}))
    return {row["case"]: row["reason"] for row in read_csv(tmp_path / out / "dropped.csv")}


@pytest.mark.parametrize("through_a_store", [False, True])
def test_every_case_that_a_job_leaves_out_is_listed_with_its_reason(tmp_path, through_a_store):
    folders = "train/normal/p1 train/normal/p2 train/dme/p3 train/normal/p4 val/normal/p5 test/dme/p2 test/dme/p6"
    for seed, folder in enumerate(folders.split()):
        write_oct((source := tmp_path / "in") / folder, seed)
    for folder in ("train/normal/p4", "test/dme/p6"):
        (source / folder / "x.bmp").write_bytes(b"cut")
    if through_a_store:
        dist_ad("shard", "oct", source, tmp_path / "store", status=1)
    dropped = write_listings(tmp_path / "store" if through_a_store else source, tmp_path)
    reasons = {"train_normal_p2_x": "Its patient is in another", "train_dme_p3_x": "not known to be normal"}
    reasons |= dict.fromkeys(("train_normal_p4_x", "test_dme_p6_x"), "not a whole")
    assert {name: reasons[name] in reason for name, reason in dropped.items()} == dict.fromkeys(reasons, True)
    [(name, skipped)] = read_json(tmp_path / "shard-1/test.json")["skipped"].items()
    assert skipped.pop("patient") not in ("p6", digest("p6")) and "skipped" not in read_json(
        tmp_path / "shard-1/val.json"
    )
    assert skipped == {"source": str(source / "test/dme/p6/x.bmp"), "label": "lesions", "reason": dropped[name]}


def test_without_split_folders_a_skipped_scan_is_a_test_scan_if_its_patient_is(tmp_path):
    for number in range(6):
        write_oct(tmp_path / f"in/normal/p{number}", number)
        (tmp_path / f"in/normal/p{number}/y.bmp").write_bytes(b"cut")
    assert len(write_listings(tmp_path / "in", tmp_path, Cohort)) == 6
    listing = read_json(tmp_path / "shard-1/test.json")
    assert only(listing["skipped"]) == only(listing["cases"]).replace("_x", "_y")


def test_the_lists_for_training_follow_the_patients_and_not_the_secret(tmp_path, monkeypatch):
    for number in range(4):
        write_oct(tmp_path / f"in/train/normal/p{number}", number)
    lists = []
    for secret, patients in (("ours", "aabc"), ("theirs", "aabc"), ("theirs", "abbc")):
        monkeypatch.setenv(VARIABLE, secret)
        rows = zip(files_under(tmp_path / "in"), patients, ("train", "train", "train", "val"), strict=True)
        (tmp_path / "list.csv").write_text("\n".join(["image,patient,split", *(f"{a},{b},{c}" for a, b, c in rows)]))
        write_listings(tmp_path / "list.csv", tmp_path)
        lists.append(read_json(tmp_path / "shard-1/train.json"))
    assert lists[0] == lists[1] != lists[2]


def test_a_list_whose_cases_have_left_the_store_no_longer_counts_as_finished(tmp_path):
    for number in range(6):
        write_oct(tmp_path / f"in/normal/p{number}", number)
    write_listings(tmp_path / "in", tmp_path)
    shutil.rmtree(tmp_path / "in/normal/p1")
    write_listings(tmp_path / "in", tmp_path, out="shard-2")
    assert [link.parent.name for link in tmp_path.glob("shard-*/store")] == ["shard-2"]
