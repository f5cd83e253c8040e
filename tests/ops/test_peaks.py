import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dist_ad.ops.peaks import nearby_peak


@given(st.tuples(*[st.integers(1, 7)] * 3), st.tuples(*[st.integers(0, 4)] * 3))
def test_it_is_scipys_maximum_filter_for_each_of_a_batch(shape, radii):
    values = torch.rand(2, *shape)
    expected = ndimage.maximum_filter(values.numpy(), [1, *(2 * radius + 1 for radius in radii)], mode="constant")
    np.testing.assert_array_equal(nearby_peak(values, radii), expected)
