import numpy as np
import pytest
import torch
from torch.testing import assert_close

from dist_ad.config.training import Lpips
from dist_ad.errors import UserError
from dist_ad.train.losses import spectral_loss
from dist_ad.train.perceptual import Perceptual
from dist_ad.train.pretrained import lpips_weights


@pytest.mark.parametrize("shape", [(4, 5, 6), (6, 4, 5)])
def test_the_spectral_loss_equals_numpys_whole_spectrum(shape):
    a, b = np.random.default_rng(0).random((2, 3, 1, *shape))
    first, second = (abs(np.fft.fftn(x, axes=(2, 3, 4), norm="ortho")) for x in (a, b))
    expected = ((first - second) ** 2).mean((1, 2, 3, 4))
    np.testing.assert_allclose(spectral_loss(torch.tensor(a), torch.tensor(b)), expected, rtol=1e-4)


def test_the_spectral_gradient_is_finite_on_an_empty_image():
    empty = torch.zeros(1, 1, 4, 4, 4, requires_grad=True)
    assert torch.autograd.grad(spectral_loss(empty, torch.rand_like(empty)), empty)[0].isfinite().all()


def test_lpips_equals_the_library_and_has_finite_gradients_on_zero_features(vgg_weights):
    from safetensors.torch import load_file

    perceptual = Perceptual("vgg", vgg_weights)
    assert torch.equal(perceptual.lpips.net.slice5[-2].weight, load_file(vgg_weights)["features.28.weight"])
    images, targets = torch.rand(2, 3, 1, 16, 16)
    # The published weights of the layers are all positive, and random ones would not be.
    assert all((layer.model[-1].weight >= 0).all() for layer in perceptual.lpips.lins)
    assert_close(perceptual(images, targets), perceptual.lpips(images, targets, normalize=True).flatten())
    perceptual.lpips.net.slice5[-2].bias.fill_(-1e9)
    assert torch.autograd.grad(perceptual(images.requires_grad_(), targets).sum(), images)[0].isfinite().all()


def test_wrong_or_missing_weights_are_refused_and_not_replaced(tmp_path):
    torch.save({"features.0.weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="does not hold the weights of 'alex'"):
        Perceptual("alex", tmp_path / "other.pth")
    with pytest.raises(UserError, match="no file"):
        lpips_weights(Lpips(weights=tmp_path / "absent.pth"))
