"""Scanners' own files, arrays with their axes in any order, formats that are only named, and what a mask may hold."""

import copy
import importlib.util
import shutil
import struct
from collections import Counter
from itertools import permutations
from pathlib import Path
from xml.etree import ElementTree

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image
from scipy.io import savemat

from dist_ad.errors import NotRead, UserError
from dist_ad.oct.modality import OCT
from dist_ad.oct.phantoms import phantom
from dist_ad.oct.sources.files import read_header, read_masks, read_scans, stem_of
from dist_ad.pipeline.shard import find_cases
from tests.support import shared

PIXELS, MASK = phantom(1, True)
VOLUME = np.stack([PIXELS, PIXELS[:, ::-1], PIXELS // 2])
MASKS = np.stack([MASK, MASK[:, ::-1], 0 * MASK]).astype(np.uint8)
ROWS, COLUMNS = np.indices(PIXELS.shape)
DEPTH = ROWS - 100 - (20 * np.sin(COLUMNS / 90)).round()


@pytest.fixture(scope="module")
def ordinary():
    spec = importlib.util.spec_from_file_location("ordinary", shared("../tools/make_ordinary_inputs.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def save(path, values, **options):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(values).save(path, **options)
    return path


def save_array(path, values, spacing=(1, 1, 1), origin=(0, 0, 0)):
    image = SimpleITK.GetImageFromArray(values.T)
    image.SetSpacing([float(step) for step in spacing])
    image.SetOrigin([float(place) for place in origin])
    SimpleITK.WriteImage(image, path)


def read_all(folder):
    return [case.read() for case in find_cases(OCT, folder)]


@pytest.mark.parametrize(
    "name", ["oct_e2e_of_many_series", "oct_e2e_patient", "oct_img_and_mat", "oct_jpeg_mask_of_two_classes"]
)
def test_ordinary_inputs(tmp_path, ordinary, name):
    right = ordinary.CASES[name](shared("."), tmp_path)
    cases = find_cases(OCT, tmp_path)
    masks = [mask for case in cases if (mask := case.read().mask) is not None]
    found = {"cases": len(cases), "mask_pixels": np.sum(masks)}
    found |= {f"{key}s": len({getattr(case, key) for case in cases}) for key in ("volume", "patient")}
    right.pop("or_warning_names", None)
    assert {key: found[key] for key in right} == right


def test_an_e2e_of_every_pattern(tmp_path, ordinary):
    from eyepy.io import HeE2eReader

    small = [np.ascontiguousarray(frame[::4, ::4]) for frame in VOLUME]
    ordinary._save_e2e(path := tmp_path / "a.e2e", (3, small[:2]), (0, []), (2, [small[2][:, :64]]), (5, small))
    header, cases = read_header(path), find_cases(OCT, path)
    assert (header.patient, header.parts) == ("P1", (2, 1, 3))
    assert [(case.name, case.volume, case.position) for case in cases[1:4]] == [
        ("a-s1-001", "a-s1", 1),
        ("a-s2", None, 0),
        ("a-s3-000", "a-s3", 0),
    ]
    assert cases[2].read().pixels.shape == (len(small[2]), 64)
    with HeE2eReader(path) as reader:
        np.testing.assert_array_equal([case.read().pixels for case in cases[3:5]], reader.series[0].get_volume().data)

    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(UserError, match="not a whole"):
        read_header(path)
    ordinary._save_e2e(path, (0, []))
    with pytest.raises(NotRead, match="fundus"):
        read_header(path)


@pytest.mark.parametrize("pattern", [2, 5])
def test_a_vol_of_circles_or_a_star(tmp_path, pattern):
    content = bytearray((source := shared("oct-formats/eyepy/heyex_vol/test_volume.vol")).read_bytes())
    struct.pack_into("<i", content, 96, pattern)
    (tmp_path / "a.vol").write_bytes(content)
    found, volume = read_scans(tmp_path / "a.vol"), read_scans(source)
    np.testing.assert_array_equal(found.frames, volume.frames)
    assert found.spacing_mm == (*volume.spacing_mm[:2], None)


def test_an_xml_export_of_many_series_and_of_two_patients(tmp_path):
    for file in shared("oct-formats/eyepy/heyex_xml/test_volume").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    tree = ElementTree.parse(path := tmp_path / "test_dummy.xml")
    study = tree.find(".//Study")
    study.extend(copies := [copy.deepcopy(study.find("Series")) for _ in range(3)])
    for series, kept in zip(copies, (0, 1, 3), strict=True):
        for image in series.findall("Image")[1 + kept :]:
            series.remove(image)
    _, circle, star = copies
    (context := circle.find("Image[2]/OphthalmicAcquisitionContext")).remove(context.find("End"))
    for angle, image in enumerate(star.findall("Image")[1:]):
        for end, sign in (("Start", -1), ("End", 1)):
            for axis, along in (("X", np.cos), ("Y", np.sin)):
                image.find(f".//{end}/Coord/{axis}").text = str(1 + sign * along(angle) / 4)
    tree.write(path)
    cases = find_cases(OCT, tmp_path)
    assert Counter(case.volume for case in cases) == {"test_dummy-s1": 10, None: 1, "test_dummy-s3": 3}
    assert [case.read().spacing_mm[2] for case in cases[9:12]] == [pytest.approx(0.0314444444), None, None]

    tree.find("BODY").append(other := copy.deepcopy(tree.find(".//Patient")))
    other.find("PatientID").text = "another"
    tree.write(path)
    with pytest.raises(UserError, match="2 patients"):
        read_header(path)


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(("ending", "has_spacing", "down"), [(".nii", True, -1), (".nrrd", False, 1)])
def test_an_array_and_its_mask_with_their_axes_in_any_order(tmp_path, order, ending, has_spacing, down):
    spacing = np.take((0.05, 0.004, 0.012), order) if has_spacing else (1, 1, 1)
    for name, values in (("eye", VOLUME), ("eye_mask", MASKS)):
        save_array(tmp_path / f"{name}{ending}", values[:, ::down].transpose(order), spacing)
    scans = read_all(tmp_path)
    np.testing.assert_array_equal([scan.pixels for scan in scans], VOLUME)
    np.testing.assert_array_equal([scan.mask for scan in scans], MASKS)
    assert scans[0].spacing_mm == (pytest.approx((0.004, 0.012, 0.05)) if has_spacing else None)


@pytest.mark.parametrize(("scan", "mask", "down"), [("nii", "mha", -1), ("mha", "nrrd", 1)])
def test_a_mask_in_another_format_than_its_scan(tmp_path, scan, mask, down):
    save_array(tmp_path / f"a.{scan}", VOLUME[:, ::down].T)
    save_array(tmp_path / f"a_mask.{mask}", MASKS[:, ::down].T)
    np.testing.assert_array_equal([scan.mask for scan in read_all(tmp_path)], MASKS)


def test_a_cube_whose_shortest_axis_runs_into_the_eye(tmp_path):
    frame = PIXELS[::4, ::4]
    save_array(path := tmp_path / "a.nii.gz", np.dstack([frame] * 80).transpose(1, 2, 0))
    assert read_header(path).frames == 80
    np.testing.assert_array_equal(read_scans(path).frames, [frame] * 80)


def test_cropped_and_reoriented_masks_are_put_in_place(tmp_path):
    spacing = np.array([0.012, 0.004, 0.05])
    save_array(tmp_path / "a.nii.gz", VOLUME.T, spacing)
    scan, expected = read_scans(tmp_path / "a.nii.gz"), np.zeros_like(MASKS)
    expected[1, 120:125, 30:38] = 1
    save_array(tmp_path / "a.seg.nrrd", np.ones((8, 5, 1), np.uint8), spacing, spacing * (30, 120, 1))
    np.testing.assert_array_equal(read_masks(tmp_path / "a.seg.nrrd", scan), expected)
    mask = nibabel.Nifti1Image(MASKS.T, nibabel.load(tmp_path / "a.nii.gz").affine)
    mask.as_reoriented(np.array([[1, -1], [2, 1], [0, -1]])).to_filename(tmp_path / "b.nii")
    np.testing.assert_array_equal(read_masks(tmp_path / "b.nii", scan), MASKS)


@pytest.mark.parametrize(
    ("values", "spacing"),
    [(np.random.default_rng(0).integers(0, 255, (90, 80, 3), np.uint8), (1, 1, 1)), (VOLUME.T, (0.004, 0.012, 0.05))],
)
def test_an_array_whose_axes_are_not_plain_is_refused(tmp_path, values, spacing):
    save_array(tmp_path / "a.nii", values, spacing)
    with pytest.raises(UserError, match="runs into the eye"):
        read_all(tmp_path)


def test_an_array_is_held_to_the_limits_by_its_header(tmp_path):
    (header := nibabel.Nifti1Header()).set_data_shape((1024, 1024, 1000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(UserError, match="the limit is 512 MiB"):
        read_header(tmp_path / "a.nii")


def test_matlab(tmp_path):
    fluid = MASKS.astype(float)
    fluid[1] = np.nan
    duke = {"images": VOLUME.astype(float), "manualFluid1": fluid}
    savemat(tmp_path / "duke.mat", {name: np.moveaxis(values, 0, -1) for name, values in duke.items()})
    savemat(tmp_path / "own.mat", {"scan": VOLUME, "age": 70})
    scans = read_all(tmp_path)
    np.testing.assert_array_equal([scan.pixels for scan in scans], [*VOLUME, *VOLUME])
    np.testing.assert_array_equal(scans[0].mask, MASK)
    assert [(scan.label, scan.mask is None) for scan in scans[1:3]] == [("unknown", True), ("unknown", False)]


@pytest.mark.parametrize(
    ("name", "columns", "spacing"),
    [
        ("P7_Optic Disc Cube 200x200_1-2-2020_9-8-0_OD_sn1_cube_z", 200, (2 / 1024, 0.03, 0.03)),
        ("P7_Macular Cube 512x128_1-2-2020_9-8-0_OD_sn1_hidef", 1024, None),
        ("P7_HD 5 Line Raster_1-2-2020_9-8-0_OS_sn2_lineEnhanced", 1024, None),
    ],
)
def test_cirrus(tmp_path, name, columns, spacing):
    frames = np.stack([Image.fromarray(frame).resize((columns, 1024)) for frame in VOLUME[:2]])
    frames[:, ::-1, ::-1].tofile(path := tmp_path / f"{name}.img")
    assert (read_header(path).patient, read_scans(path).spacing_mm) == ("P7", spacing)
    np.testing.assert_array_equal(read_scans(path).frames, frames)


@pytest.mark.parametrize("ending", ["jp2", "webp", "jfif", "pgm", "gif"])
def test_pictures_and_their_masks(tmp_path, ending):
    save(tmp_path / f"a.{ending}", PIXELS, lossless=True, quality=100)
    save(tmp_path / f"a_mask.{ending}", MASK * np.uint8(255), lossless=True)
    [scan] = read_all(tmp_path)
    np.testing.assert_allclose(scan.pixels.astype(int), PIXELS, atol=2 if ending == "jfif" else 0)
    np.testing.assert_array_equal(scan.mask, MASK)


def test_a_moving_gif_is_a_volume(tmp_path):
    save(tmp_path / "a.gif", VOLUME[0], save_all=True, append_images=[*map(Image.fromarray, VOLUME[1:])])
    np.testing.assert_array_equal([scan.pixels for scan in read_all(tmp_path)], VOLUME)


def dicom(syntax=pydicom.uid.ExplicitVRLittleEndian, **tags):
    def write(path):
        dataset = pydicom.Dataset()
        dataset.update({"SOPClassUID": pydicom.uid.RawDataStorage, "SOPInstanceUID": "1.2", "Modality": "OPT", **tags})
        dataset.ensure_file_meta()
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.save_as(path, enforce_file_format=True)

    return write


SCRAMBLED = {"Rows": 1024, "BitsAllocated": 8, "PixelData": pydicom.encaps.encapsulate([bytes(64)])}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.FDA", b"FOCT", "Topcon"),
        ("a.oct", b"1234", "Optovue"),
        ("a.sdb", b"CMDb", "Heidelberg"),
        ("disk.img", bytes(4096), "not those of a Zeiss"),
        ("P1_Angiography 6x6 mm_FlowCube_z.img", bytes(4096), "flow"),
        ("a.mat", b"MATLAB 7.3".ljust(124) + b"\0\2IM", "v7.3"),
        ("a.mat", lambda path: savemat(path, {"age": [1, 2]}), "no arrays"),
        ("a.mat", lambda path: savemat(path, {"a": PIXELS, "b": PIXELS}), "2 arrays"),
        ("a.mat", lambda path: savemat(path, {"a": np.random.default_rng(0).random((99, 99))}), "not look like"),
        ("a.dcm", dicom(Modality="OP"), "fundus photograph"),
        ("a.dcm", dicom(Manufacturer="Carl Zeiss Meditec"), "Zeiss's private"),
        ("a.img", dicom(pydicom.uid.JPEG2000Lossless, Manufacturer="Carl Zeiss", **SCRAMBLED), "Zeiss's private"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_is_named_and_is_no_case(tmp_path, name, content, cause):
    content(tmp_path / name) if callable(content) else (tmp_path / name).write_bytes(content)
    with pytest.raises(NotRead, match=cause):
        read_header(tmp_path / name)
    save(tmp_path / "good.png", PIXELS)
    assert [case.name for case in find_cases(OCT, tmp_path)] == ["good"]


def test_stems():
    names = ["a.b.NII.gz", "a.seg.nrrd", "a.b.png", "1.2.840", "IM1"]
    assert [stem_of(Path(name)) for name in names] == ["a.b", "a", "a.b", "1.2.840", "IM1"]


BANDS = np.digitize(DEPTH, [0, 10, 25, 40, 70]) % 5
MIDDLE = abs(COLUMNS - COLUMNS.mean()) < 0.33 * PIXELS.shape[1]
LAYER_MAPS = {
    "bands.png": BANDS,
    "bands.jpg": BANDS * 60,
    "numbered_vitreous.png": BANDS + 1,
    "bands_and_fluid.png": np.where(MASK, 9, BANDS),
    "middle.png": BANDS * MIDDLE,
    "retina.png": (BANDS > 0) * 255,
    "line.png": DEPTH == 0,
    "two_lines.png": np.isin(DEPTH, [0, 70]) * MIDDLE,
}


@pytest.mark.parametrize("name", LAYER_MAPS)
def test_a_map_of_layers_is_refused_where_the_mask_is_needed(tmp_path, name):
    save(tmp_path / "a.png", PIXELS)
    save(tmp_path / f"a_mask{Path(name).suffix}", LAYER_MAPS[name].astype(np.uint8))
    [case] = find_cases(OCT, tmp_path)
    with pytest.raises(UserError, match=r"retinal layers.*`none`"):
        case.read()
    assert (case.read(needs_mask=False).mask, case.read(needs_mask=False).label) == (None, "unknown")


@pytest.mark.parametrize("name", ["fluid/012_10", "drusen/001_19", "foci/001_14", "foci/001_15", "foci/001_17"])
def test_real_lesions_nearly_as_wide_as_their_scans_are_no_layers(name):
    assert read_masks(shared(f"oct-cirrus/outlines/{name}.png"))[0].any(0).mean() > 0.85


def test_lesions_on_a_normal_scan_are_a_conflict(tmp_path):
    for name, mask in (("a", MASK), ("b", MASK & False)):
        save(tmp_path / f"normal/{name}.png", PIXELS)
        save(tmp_path / f"normal/{name}_mask.png", mask)
    marked, empty = find_cases(OCT, tmp_path)
    with pytest.raises(UserError, match=r"normal class.*a_mask.png marks lesions"):
        marked.read()
    assert marked.read(needs_mask=False).mask is None and empty.read().label == "normal"


@pytest.mark.parametrize("grey", [50, 85, 128])
def test_a_jpeg_mask_keeps_a_dim_class_that_touches_a_bright_one(tmp_path, grey):
    values = np.zeros_like(PIXELS)
    values[101:131, 203:243], values[101:131, 243:270] = grey, 255
    [mask] = read_masks(save(tmp_path / "a.jpg", values))
    assert np.count_nonzero(mask != (values > 0)) < 10
