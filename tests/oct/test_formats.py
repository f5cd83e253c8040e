"""Every kind of file gives the same pixels."""

import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset

from dist_ad.errors import UserError
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.sources.files import read_masks, read_scans
from dist_ad.pipeline.shard import find_cases
from tests.support import shard_oct, shared

PIXELS, MASK = phantom(1, True)
VOLUME = np.stack([PIXELS, PIXELS[:, ::-1], PIXELS // 2, PIXELS // 3, PIXELS // 4])


def write_dicom(path, frames, modality="OPT", inverted=False, **more):
    dataset, measures, group = Dataset(), Dataset(), Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = (
        pydicom.uid.OphthalmicTomographyImageStorage,
        pydicom.uid.generate_uid(),
    )
    dataset.update({"Modality": modality, "PatientName": "Secret^Name", "PatientBirthDate": "19510203", **more})
    measures.PixelSpacing, measures.SliceThickness = [0.004, 0.012], 0.05
    group.PixelMeasuresSequence, dataset.SharedFunctionalGroupsSequence = [measures], [group]
    dataset.set_pixel_data(255 - frames if inverted else frames, f"MONOCHROME{2 - inverted}", 8)
    dataset.save_as(path, enforce_file_format=True)


def write_meta_image(path, values):
    image = SimpleITK.GetImageFromArray(values)
    image.SetSpacing((0.012, 0.004, 0.05))
    SimpleITK.WriteImage(image, path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("grey.png", PIXELS),
        ("rgb.PNG", np.dstack([PIXELS] * 3)),
        ("rgba.png", np.dstack([PIXELS] * 3 + [np.full_like(PIXELS, 255)])),
        ("16.png", PIXELS.astype(np.uint16) * 257),
        ("8-in-16.tif", PIXELS.astype(np.uint16)),
        ("12-in-16.tiff", (PIXELS * (4095 / 255)).round().astype(np.uint16)),
        ("float.tif", (PIXELS / 255).astype(np.float32)),
        ("dark-on-white.bmp", 255 - PIXELS),
    ],
)
def test_pictures(tmp_path, name, values):
    Image.fromarray(values).save(tmp_path / name)
    np.testing.assert_array_equal(read_scans(tmp_path / name).frames, [PIXELS])


def test_colour_in_16_bits(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.dstack([(PIXELS * (4095 / 255)).round().astype(np.uint16)] * 3), photometric="rgb"
    )
    np.testing.assert_array_equal(read_scans(tmp_path / "a.tif").frames, [PIXELS])


def test_a_mask_is_not_taken_for_a_scan_nor_a_coloured_background_for_a_lesion(tmp_path):
    Image.fromarray(np.where(MASK, 200, 68).astype(np.uint8)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="marks nearly everything"):
        read_masks(tmp_path / "a.png")
    with pytest.raises(UserError, match="2 grey levels"):
        find_cases(OCT, tmp_path)[0].read()


@pytest.mark.parametrize("kind", ["tif", "mhd", "dcm", "inverted"])
def test_volumes(tmp_path, kind):
    path = tmp_path / f"eye.{kind}"
    if kind == "tif":
        tifffile.imwrite(path, VOLUME.astype(np.uint16) * 257, photometric="minisblack")
    elif kind == "mhd":
        write_meta_image(path, VOLUME)
    else:
        write_dicom(path, VOLUME, inverted=kind == "inverted")
        write_dicom(tmp_path / "fundus.dcm", PIXELS, modality="OP")
    entries = find_cases(OCT, tmp_path)
    assert [(entry.name, entry.volume) for entry in entries] == [(f"eye-00{n}", "eye") for n in range(5)]
    np.testing.assert_array_equal([entry.read().pixels for entry in entries], VOLUME)
    assert entries[0].read().spacing_mm == (None if kind == "tif" else pytest.approx((0.004, 0.012, 0.05)))


def test_a_dicom_series_of_single_frames_is_one_volume_in_order_and_leaks_no_name(tmp_path):
    (tmp_path / "in").mkdir()
    for name, number in zip("abc", (3, 1, 2), strict=True):
        write_dicom(tmp_path / "in" / name, PIXELS, SeriesInstanceUID="1.2", InstanceNumber=number, PatientID="id-77")
    entries = find_cases(OCT, tmp_path / "in")
    assert [entry.position for entry in entries] == [3, 1, 2]
    assert len({(entry.volume, entry.patient) for entry in entries}) == 1 and entries[0].volume
    assert shard_oct(tmp_path / "in", tmp_path / "store") == {}
    content = b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*.*") if path.is_file())
    assert not any(secret in content for secret in (b"Secret", b"19510203", b"id-77"))


@pytest.mark.parametrize("scale", [1, 3, 255])
@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_masks(tmp_path, scale, mode):
    values = (MASK * scale).astype(np.uint8)
    image = Image.fromarray(np.dstack([0 * values, 0 * values, values]) if mode == "RGB" else values)
    if mode == "P":
        image.putpalette([200, 0, 0] * 256)
    image.save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_masks(tmp_path / "mask.png"), [MASK])


def test_retouch(tmp_path):
    for name in ("TRAIN001", "TRAIN002"):
        (folder := tmp_path / "Cirrus" / name).mkdir(parents=True)
        write_meta_image(folder / "oct.mhd", VOLUME)
        write_meta_image(folder / "reference.mhd", np.stack([MASK * 2 * (n == 1) for n in range(5)]).astype(np.uint8))
    entries = find_cases(OCT, tmp_path)
    assert len(entries) == 10 and len({entry.patient for entry in entries}) == 2
    assert [entry.read().label for entry in entries[:3]] == ["unknown", "lesions", "unknown"]
    np.testing.assert_array_equal(entries[1].read().mask, MASK)


def test_heidelberg_files_agree_with_each_other():
    entries = find_cases(OCT, shared("oct-formats/eyepy"))
    vol, xml = ([entry.read() for entry in entries if kind in entry.name] for kind in ("heyex_vol", "heyex_xml"))
    assert len(vol) == len(xml) == 10 == len(entries) / 2
    assert vol[0].spacing_mm == pytest.approx(xml[0].spacing_mm) == (0.003872, 0.011819, 0.0314444444)
    assert vol[0].pixels.shape == xml[0].pixels.shape == (40, 50)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.dcm", "a.mha"])
def test_a_truncated_file_is_named_and_the_others_finish(tmp_path, name):
    (source := tmp_path / "in").mkdir()
    Image.fromarray(PIXELS).save(source / "good.png")
    writers = {"dcm": write_dicom, "mha": lambda path, x: write_meta_image(path, x[None])}
    writers.get(name[2:], lambda path, x: Image.fromarray(x).save(path))(source / name, PIXELS)
    (source / name).write_bytes((content := (source / name).read_bytes())[: len(content) // 2])
    failures = shard_oct((source), tmp_path / "store")
    assert list(failures) == ["a"] and name in failures["a"]
    assert [entry.name for entry in find_cases(OCT, tmp_path / "store")] == ["good"]


def test_an_absurd_size_is_refused_from_the_header(tmp_path):
    (tmp_path / "a.mhd").write_text(
        "NDims = 3\nDimSize = 8000 8000 9000\nElementType = MET_UCHAR\nElementDataFile = a.raw\n"
    )
    with pytest.raises(UserError, match="claims 8000 x 8000 x 9000"):
        find_cases(OCT, tmp_path)[0].read()
