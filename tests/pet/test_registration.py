import itertools

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from dist_ad.imaging.resample import resample
from dist_ad.imaging.volume import Grid, Volume, transform
from dist_ad.ops.warp import warp
from dist_ad.pet.phantoms import phantom
from dist_ad.pet.scan import BODY_SUV, Scan
from dist_ad.pet.settings import FieldOfView
from dist_ad.pet.space.registration import register, sketch
from dist_ad.pet.space.template import Template
from dist_ad.pet.space.view import to_scan, view
from tests.support import discover

FIELD = FieldOfView(shape=(32, 24, 64))
SCAN = phantom(99, 12, with_lesions=True)


def learned(scans, use_ct=True):
    template = Template(use_ct)
    template.learn([sketch(scan, use_ct) for scan in scans], np.full(3, 12), FIELD)
    return template


@pytest.fixture(scope="module")
def template():
    return learned([phantom(seed, 12, seed % 2) for seed in range(6)])


def part_of(scan, first, last):
    affine = scan.suv.affine.copy()
    affine[:, 3] = affine @ [0, 0, first, 1]
    return Scan(Volume(scan.suv.voxels[..., first:last], affine), None if scan.ct is None else scan.ct[..., first:last])


def displacement_mm(template, scan, other, motion=None):
    """How far apart the same places of two forms of a scan land. `other` must lie within `scan`."""
    fits = [register(sketch(one, True), template.anatomy) for one in (scan, other)]
    points = sketch(other, True).points_mm(sketch(other, True).body)
    before = points if motion is None else transform(np.linalg.inv(motion), points)
    assert fits[1].is_sound
    return np.linalg.norm(
        transform(fits[0].to_template, before) - transform(fits[1].to_template, points), axis=1
    ).mean()


@given(st.integers(0, 10_000))
def test_warp_is_scipys(seed):
    rng = np.random.default_rng(seed)
    voxels, matrix = rng.random((6, 5, 7), np.float32), np.eye(4)
    matrix[:3] += rng.normal(0, [0.2, 0.2, 0.2, 2], (3, 4))
    ours, inside = (x.numpy() for x in warp(torch.from_numpy(voxels)[None], matrix, (8, 9, 4)))
    within = ndimage.affine_transform(
        np.ones_like(voxels), matrix, output_shape=(8, 9, 4), order=0, mode="grid-constant"
    )
    expected = ndimage.affine_transform(voxels, matrix, output_shape=(8, 9, 4), order=1, mode="nearest") * within
    np.testing.assert_allclose(ours[0], expected, atol=1e-5)
    np.testing.assert_array_equal(inside, within)


@pytest.mark.parametrize("seed", range(4))
def test_a_larger_turned_and_moved_patient_lands_in_the_same_place(template, seed):
    rng, motion = np.random.default_rng(seed), np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(rng.uniform(-6, 6, 3), degrees=True).as_matrix() * rng.uniform(0.88, 1.15, 3)
    motion[:3, 3] = rng.uniform(-900, 900, 3)
    moved = Scan(Volume(SCAN.suv.voxels * rng.uniform(0.8, 1.25), motion @ SCAN.suv.affine), SCAN.ct)
    assert displacement_mm(template, SCAN, moved, motion) < 5


@pytest.mark.parametrize(("first", "last"), [(0, 50), (25, 67), (15, 48)])
def test_partial_coverage_is_placed_by_its_anatomy(template, first, last):
    assert displacement_mm(template, SCAN, part_of(SCAN, first, last)) < 8


def test_the_legs_of_a_total_body_scan_are_not_assessed(template):
    suv, ct = np.pad(SCAN.suv.voxels, ((0, 0), (0, 0), (70, 0))), np.pad(SCAN.ct, ((0, 0), (0, 0), (70, 0)), "edge")
    ct[..., :70] = -1000
    for x in (slice(9, 17), slice(20, 28)):
        suv[x, 8:17, :70], ct[x, 8:17, :70] = 0.6, 30
    total = Scan(Volume(suv, SCAN.suv.affine), ct)
    seen = view(total, FIELD, template)
    np.testing.assert_allclose(seen.suv[..., 4:].mean(), view(SCAN, FIELD, template).suv[..., 4:].mean(), rtol=0.03)
    assessed = to_scan(seen.suv[None], seen.grid, total.suv.grid)[1]
    assert not assessed[..., :60].any() and assessed[..., 72:][suv[..., 72:] > 0.3].mean() > 0.99 and not seen.warnings


@pytest.mark.slow
def test_all_48_axis_orders_and_an_oblique_grid_round_trip(template):
    expected = view(SCAN, FIELD, template)
    back = to_scan(expected.suv[None], expected.grid, SCAN.suv.grid)[0][0]
    assert (
        np.corrcoef(back.ravel(), SCAN.suv.voxels.ravel())[0, 1]
        > 0.95
        > np.corrcoef(back[::-1].ravel(), SCAN.suv.voxels.ravel())[0, 1]
    )
    for axes, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        suv, ct, wanted = (
            nib.Nifti1Image(voxels, SCAN.suv.affine).as_reoriented(np.column_stack([axes, signs]))
            for voxels in (SCAN.suv.voxels, SCAN.ct, back)
        )
        scan = Scan(Volume(np.asarray(suv.dataobj), suv.affine), np.asarray(ct.dataobj))
        seen = view(scan, FIELD, template)
        np.testing.assert_allclose(to_scan(seen.suv[None], seen.grid, scan.suv.grid)[0][0], wanted.dataobj, atol=0.01)

    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", [20, 15, 200], degrees=True).as_matrix() * [7, 8, 9]
    affine[:3, 3] = -affine[:3, :3] @ [48, 42, 55]
    grid = Grid((96, 84, 110), affine)
    oblique = Scan(Volume(resample(SCAN.suv, grid), affine), resample(Volume(SCAN.ct, SCAN.suv.affine), grid, -1000))
    seen = view(oblique, FIELD, template)
    assert np.corrcoef(seen.suv.ravel(), expected.suv.ravel())[0, 1] > 0.98
    assert np.corrcoef(to_scan(seen.suv[None], seen.grid, grid)[0].ravel(), oblique.suv.voxels.ravel())[0, 1] > 0.97


def test_planes_that_no_training_scan_reaches_are_not_assessed():
    template = learned([part_of(phantom(seed, 12, False), 0, 45) for seed in range(2)])
    seen = view(SCAN, FIELD, template)
    assessed = to_scan(seen.suv[None], seen.grid, SCAN.suv.grid, template.learned_planes(seen.grid.shape[2], False))[1]
    assert assessed[18, 12, 3:41].all() and not assessed[..., 48:].any()


def altered(uptake, density_hu):
    return Scan(Volume(SCAN.suv.voxels * uptake, SCAN.suv.affine), (SCAN.ct + density_hu).clip(-1000))


def assessed_share(scan, seen):
    return to_scan(seen.suv[None], seen.grid, scan.suv.grid)[1][scan.suv.voxels > BODY_SUV].mean()


@pytest.mark.parametrize("density_hu", [0, -500])
def test_a_scan_that_matches_poorly_everywhere_is_still_assessed(template, density_hu):
    assert assessed_share(SCAN, view(altered(3.5, density_hu), FIELD, template)) > 0.9


def test_a_scan_whose_ct_shows_no_body_is_assessed_in_part_with_a_warning(template):
    seen = view(altered(1, -900), FIELD, template)
    assert assessed_share(SCAN, seen) > 0.3 and "too unlike" in seen.warnings[0]


def test_a_real_patient_is_placed_on_a_template_of_phantoms(template, real_dicom):
    scan = discover(real_dicom("cervix-pet-ct"))[0].read()
    assert assessed_share(scan, view(scan, FIELD, template)) > 0.8


def test_a_few_slices_get_a_warning(template):
    assert "too short" in view(part_of(SCAN, 30, 36), FIELD, template).warnings[0]


def test_the_voxel_size_comes_from_the_training_scans(template):
    assert template.spacing_mm[:2] == pytest.approx((12, 12), abs=0.5) and 12 < template.spacing_mm[2] < 13.5


def test_two_real_patients_bladders_meet(real_dicom):
    cervix, sarcoma = (discover(real_dicom(name))[0].read() for name in ("cervix-pet-ct", "sarcoma-whole-body"))
    template, places = learned([cervix], use_ct=False), []
    for scan in (cervix, sarcoma):
        fit = register(sketch(scan, False), template.anatomy)
        points = transform(fit.to_template @ scan.suv.affine, np.argwhere(scan.suv.voxels > 12))
        places.append(np.median(points[points[:, 2] < -100], axis=0))
    assert np.linalg.norm(places[0] - places[1]) < 50
