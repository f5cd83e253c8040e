"""The one-channel layers at each end of a 3D VQ-GAN (kernel 4, stride 2, padding 1), in a form that runs fast.

Libraries handle one-channel convolutions badly. Moving each 2x2x2 block of voxels into eight channels gives an
ordinary convolution of kernel 2 with the same arithmetic. The references are `conv3d` and `conv_transpose3d`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def from_image(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """conv3d of (batch, 1, x, y, z), with even sides, by (channels, 1, 4, 4, 4)."""
    batch, (x, y, z) = len(image), (side // 2 + 1 for side in image.shape[2:])
    blocks = F.pad(image, (1,) * 6).reshape(batch, x, 2, y, 2, z, 2).permute(0, 1, 3, 5, 2, 4, 6)
    kernel = weight.reshape(-1, 2, 2, 2, 2, 2, 2).permute(0, 2, 4, 6, 1, 3, 5).reshape(-1, 8, 2, 2, 2)
    return F.conv3d(blocks.reshape(batch, x, y, z, 8).movedim(-1, 1), kernel, bias)


def to_images(features: Tensor, weight: Tensor, bias: Tensor, channel_masks: Tensor | None = None) -> Tensor:
    """conv_transpose3d of (batch, channels, x, y, z) by (channels, 1, 4, 4, 4), once for each channel mask.

    Dropping a channel of the input equals dropping it from the weights, so all masks share one convolution.
    `channel_masks` is (masks, channels), and the result is (batch, masks, 2x, 2y, 2z) in the type of the weights.
    """
    kernel = weight.reshape(1, -1, 2, 2, 2, 2, 2, 2).flip(2, 4, 6)
    if channel_masks is not None:
        kernel = kernel * channel_masks.view(*channel_masks.shape, 1, 1, 1, 1, 1, 1)
    masks, channels = kernel.shape[:2]
    kernel = kernel.permute(0, 3, 5, 7, 1, 2, 4, 6).reshape(masks * 8, channels, 2, 2, 2)
    blocks = F.conv3d(features, kernel.contiguous(memory_format=torch.channels_last_3d), padding=1)
    batch, _, x, y, z = blocks.shape
    images = blocks.unflatten(1, (masks, 2, 2, 2)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return images.reshape(batch, masks, 2 * x, 2 * y, 2 * z)[..., 1:-1, 1:-1, 1:-1].to(bias.dtype) + bias
