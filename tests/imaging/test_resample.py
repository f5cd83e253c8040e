import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation

from dist_ad.imaging.resample import coverage, resample
from dist_ad.imaging.volume import Grid, Volume


def centred(shape, spacing, degrees=0):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", [degrees, -degrees, degrees / 2], degrees=True).as_matrix() * spacing
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    return Grid(shape, affine)


def ramp(grid):
    return apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1)) @ [1.0, -2.0, 0.5]


@given(spacing=st.tuples(*[st.sampled_from([-3, -0.7, 0.9, 2, 3])] * 3), degrees=st.sampled_from([0, 20, 90, 130]))
def test_a_ramp_keeps_its_value_at_each_place_in_the_patient(spacing, degrees):
    source, target = centred((50, 52, 54), (1, -1, 1)), centred((5, 6, 7), spacing, degrees)
    np.testing.assert_allclose(resample(Volume(ramp(source), source.affine), target), ramp(target), atol=1e-3)


def test_shrinking_averages_and_does_not_skip():
    voxels = np.random.default_rng(0).random((12, 9, 6))
    shrunk = resample(Volume(voxels, centred(voxels.shape, 1).affine), centred((4, 3, 2), 3))
    np.testing.assert_allclose(shrunk, voxels.reshape(4, 3, 3, 3, 2, 3).mean((1, 3, 5)), atol=1e-6)


def test_beyond_the_source_is_the_outside_value():
    source, target = centred((4, 4, 4), 1), centred((8, 8, 8), 1)
    expected = np.pad(np.full((4, 4, 4), 7), 2, constant_values=-1000)
    np.testing.assert_array_equal(resample(Volume(np.full((4, 4, 4), 7), source.affine), target, -1000), expected)
    np.testing.assert_array_equal(coverage(source, target), expected == 7)
