"""A B-scan that is saved in another form is read and scored as the scan itself."""

import resource
import struct
import zlib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import ExifTags, Image, ImageDraw, ImageOps

from dist_ad.api import load_model
from dist_ad.bench.oct_pictures import PAGES, false_colour, save_encodings, with_lines
from dist_ad.errors import UserError
from dist_ad.files import read_json, write_json
from dist_ad.oct import samples
from dist_ad.oct.anatomy.cutout import cut_out
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.scan import BScan
from dist_ad.oct.sources.files import read_masks, read_scans
from dist_ad.pipeline.shard import find_cases
from tests.oct.test_formats import write_dicom
from tests.support import dist_ad, in_a_process, only, read_csv, shard_oct, shared

PIXELS, MASK = phantom(1, True)
SCAN = Image.fromarray(PIXELS)


def found_in(picture, folder):
    picture.save(folder / "page.bmp")
    return cut_out(BScan(only(read_scans(folder / "page.bmp").frames))).pixels


@pytest.mark.parametrize("form", sorted(PAGES.keys() - {"coloured lines"}))
def test_the_scan_is_found_in_its_page(tmp_path, form):
    for seed in range(2):
        page = PAGES[form](SCAN, np.random.default_rng(seed))
        np.testing.assert_array_equal(found_in(page, tmp_path), PIXELS)


def test_a_black_footer_ends_a_black_background_where_the_fundus_panel_ends(tmp_path):
    dark = (PIXELS * np.interp(np.arange(256), [180, 230], [1, 0])[:, None]).astype(np.uint8)
    page = Image.new("L", (640, 310))
    page.paste(Image.fromarray(np.random.default_rng(0).integers(130, 170, (256, 256), np.uint8)))
    page.paste(Image.fromarray(dark), (256, 0))
    ImageDraw.Draw(page).text((10, 275), "01/01/2000, OD", 255)
    assert found_in(page, tmp_path).shape == PIXELS.shape


def test_compressed_writing_close_beside_the_scan_is_cut_off(tmp_path):
    page = ImageOps.expand(Image.fromarray(PIXELS[:, :380]), (0, 0, 60, 0))
    ImageDraw.Draw(page).text((384, 0), "Jane Doe 1951\n" * 16, 255, font_size=12)
    page.save(tmp_path / "page.jpg", quality=90)
    assert found_in(Image.open(tmp_path / "page.jpg"), tmp_path).shape == (256, 380)


def test_a_viewers_lines_are_erased(tmp_path):
    page = with_lines(SCAN, np.random.default_rng(0))
    drawn, found = np.ptp(np.array(page), axis=2) > 0, found_in(page, tmp_path)
    errors = [abs(own.astype(int) - PIXELS)[drawn].mean() for own in (found, np.array(page.convert("L")))]
    assert errors[0] < errors[1] / 2


def test_false_colour_is_refused(tmp_path):
    with pytest.raises(UserError, match="is in colour"):
        found_in(false_colour(SCAN, np.random.default_rng(0)), tmp_path)


def test_clean_phantoms_are_left_as_they_are():
    for seed in range(12):
        pixels = phantom(seed, seed % 2 == 1)[0]
        np.testing.assert_array_equal(cut_out(BScan(pixels)).pixels, pixels)


@pytest.mark.parametrize("name", ["oct-formats/kermany", pytest.param("oct-dme", marks=pytest.mark.slow)])
def test_clean_real_scans_are_left_as_they_are(name):
    for case in find_cases(OCT, shared(name)):
        np.testing.assert_array_equal(cut_out(case.read()).pixels, Image.open(case.source).convert("L"), case.name)


def test_encodings(tmp_path):
    paths = save_encodings(SCAN, tmp_path)
    for name, values in {
        "float colour": np.dstack([PIXELS / 255] * 3),
        "32 bits": PIXELS * np.uint32(16843009),
    }.items():
        tifffile.imwrite(
            paths.setdefault(name, tmp_path / f"{name}.tif"), values, photometric="rgb" if values.ndim > 2 else None
        )
    SCAN.reduce(4).save(paths.setdefault("thumbnail first", tmp_path / "first.tif"), append_images=[SCAN])
    for name, path in paths.items():
        # An overshoot of 2% is cut off, and one that starts at -1 is stretched to its brightest pixel.
        np.testing.assert_allclose(only(find_cases(OCT, path)).read().pixels, PIXELS, atol=5.5 * ("floats" in name))


@pytest.mark.parametrize("tag", range(2, 9))
def test_orientation_tags_turn_scans_and_masks(tmp_path, tag):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    SCAN.save(tmp_path / "a.png", exif=exif, compress_level=0)
    Image.fromarray(MASK).save(tmp_path / "mask.png", exif=exif)
    SCAN.save(tmp_path / "a.tif", exif=exif)
    tifffile.imwrite(tmp_path / "b.tif", PIXELS / 255, extratags=[(ExifTags.Base.Orientation, "H", 1, tag)])
    shown, mask = (np.array(ImageOps.exif_transpose(Image.open(tmp_path / name))) for name in ("a.png", "mask.png"))
    assert not np.array_equal(shown, PIXELS)
    for name in ("a.png", "a.tif", "b.tif"):
        np.testing.assert_array_equal(read_scans(tmp_path / name).frames, [shown])
    np.testing.assert_array_equal(read_masks(tmp_path / "mask.png"), [mask])


def test_a_page_has_its_scans_score_and_a_map_on_its_own_grid(tiny_oct_run, tmp_path):
    page, model = ImageOps.expand(SCAN.convert("RGB"), (40, 30, 70, 50), "teal"), load_model(tiny_oct_run / "model")
    (source := tmp_path / "in").mkdir()
    page.save(source / "page.png")
    clean, out = model.score(PIXELS), tmp_path / "out"
    for result in (model.score(source / "page.png"), model.score(np.array(page))):
        assert (result.score, result.flagged) == (clean.score, clean.flagged) and result.flagged is not None
        np.testing.assert_array_equal(result.map, np.pad(clean.map, ((30, 50), (40, 70))))

    # A result from before the repairs is that of the whole page.
    dist_ad("detect", tiny_oct_run / "model", source, out)
    record = read_json(out / "page/result.json")
    write_json(out / "page/result.json", {key: record[key] for key in record.keys() - {"status"}} | {"score": 1e3})
    dist_ad("detect", tiny_oct_run / "model", source, out)
    assert float(only(read_csv(out / "scores.csv"))["score"]) == pytest.approx(clean.score, rel=1e-3)


def test_training_sees_the_scan_alone(tmp_path):
    case = SimpleNamespace(name="a", patient="p", label="normal", read=lambda: BScan(np.pad(PIXELS, 40)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "listed", lambda *_: [case])
        inputs = dict.fromkeys(["shard/train.json", "shard/val.json"])
        samples.write_views(lambda scan: {"image": scan.pixels}, SimpleNamespace(inputs=inputs, out=tmp_path))
    np.testing.assert_array_equal(samples.TarShards(tmp_path / "train")[0]["image"], PIXELS)


def test_declared_text_is_refused_even_if_an_earlier_release_stored_it(tmp_path, monkeypatch):
    (source := tmp_path / "in").mkdir()
    write_dicom(source / "named.dcm", PIXELS, BurnedInAnnotation="YES")
    write_dicom(source / "plain.dcm", PIXELS[:, ::-1], BurnedInAnnotation="NO")
    assert "BurnedInAnnotation" in only(shard_oct(source, tmp_path / "new").values())
    assert OCT.store(tmp_path / "new").names() == ["plain"]
    with monkeypatch.context() as earlier:
        earlier.setattr("dist_ad.imaging.dicom.has_burnt_in_text", lambda _: False)
        assert shard_oct(source, tmp_path / "old") == {}
    assert list(shard_oct(source, tmp_path / "old")) == ["named"]
    with pytest.raises(UserError):
        [case.read() for case in find_cases(OCT, tmp_path / "old")][1]


def write_png_header(path, side):
    chunks = [b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0), b"IDAT"]
    parts = [struct.pack(">I", len(own) - 4) + own + struct.pack(">I", zlib.crc32(own)) for own in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_dicom_header(path, **claims):
    write_dicom(path, PIXELS)
    (dataset := pydicom.dcmread(path)).update(claims)
    dataset.save_as(path)


def write_sparse(path, size):
    with path.open("wb") as file:
        file.truncate(size)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.png", lambda path: write_png_header(path, 8000), "at most 10,000,000"),
        ("a.png", lambda path: write_png_header(path, 60000), "far more pixels"),
        ("a.tif", lambda path: tifffile.imwrite(path, shape=(70, 2900, 2900), dtype="u1"), "limit is 512 MiB"),
        ("a.tif", lambda path: tifffile.imwrite(path, shape=(9, 2900, 2900), dtype="f8"), "limit is 512 MiB"),
        ("a.dcm", lambda path: write_dicom_header(path, NumberOfFrames=6000), "limit is 512 MiB"),
        ("a.dcm", lambda path: write_dicom_header(path, NumberOfFrames=10**8), "1 to 8,192"),
        ("a.vol", lambda path: write_sparse(path, 2**30), "the limit is 512"),
    ],
)
def test_oversized_files_are_refused_from_their_headers(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(UserError, match=message):
        find_cases(OCT, tmp_path)[0].read()


@pytest.mark.slow
def test_the_other_cases_finish_within_3_gb(tmp_path):
    (source := tmp_path / "in").mkdir()
    SCAN.save(source / "good.png")
    tifffile.imwrite(source / "huge.tif", shape=(1000, 1024, 2048), dtype="u2")
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (3 << 30, 3 << 30))
    done = in_a_process("shard", "oct", source, tmp_path / "store", status=1, preexec_fn=cap)
    assert "limit is 512 MiB" in done.stderr and OCT.store(tmp_path / "store").names() == ["good"]
