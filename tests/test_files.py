import pytest

from dist_ad.errors import UserError
from dist_ad.files import digest_path, replacing, walk, write_csv, write_text
from tests.support import read_csv


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path):
    write_text(tmp_path / "folder" / "a", "old")
    with pytest.raises(OSError), replacing(tmp_path / "folder") as draft:
        write_text(draft / "a", "new")
        raise OSError
    assert (tmp_path / "folder" / "a").read_text() == "old"
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_a_folder_is_replaced_whole(tmp_path):
    write_text(tmp_path / "folder" / "a", "old")
    before = digest_path(tmp_path / "folder")
    with replacing(tmp_path / "folder") as draft:
        write_text(draft / "b", "old")
    assert [path.name for path in tmp_path.glob("*/*")] == ["b"]
    assert digest_path(tmp_path / "folder") != before


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    write_csv(tmp_path / "t.csv", ["text", "number"], [{"text": "=1+1", "number": -2.5}])
    assert read_csv(tmp_path / "t.csv") == [{"text": "'=1+1", "number": "-2.5"}]


def test_walk_follows_links_without_looping(tmp_path):
    write_text(tmp_path / "elsewhere" / "scan", "")
    write_text(tmp_path / "root" / "._resource_fork", "")
    (tmp_path / "root" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root" / "loop").symlink_to(tmp_path / "root")
    assert [file for _, files in walk(tmp_path / "root") for file in files] == [tmp_path / "root/link/scan"]


def test_a_file_never_takes_a_folders_place(tmp_path):
    write_text(tmp_path / "results" / "a", "kept")
    with pytest.raises(UserError, match="is a folder"):
        write_text(tmp_path / "results", "new")
    assert (tmp_path / "results" / "a").read_text() == "kept"
