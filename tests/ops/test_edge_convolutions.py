import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dist_ad.ops.edge_convolutions import from_image, to_images

shapes = st.tuples(*[st.integers(1, 5)] * 3)


def agree(ours, reference, *sizes):
    torch.manual_seed(0)
    leaves = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    outputs = ours(*leaves), reference(*leaves, stride=2, padding=1)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output.square().sum(), leaves) for output in outputs))


@given(shapes)
def test_the_first_layer_equals_conv3d(shape):
    agree(from_image, F.conv3d, (2, 1, *(2 * side for side in shape)), (3, 1, 4, 4, 4), (3,))


@given(shapes)
def test_the_last_layer_equals_conv_transpose3d(shape):
    agree(to_images, F.conv_transpose3d, (2, 3, *shape), (3, 1, 4, 4, 4), (1,))
