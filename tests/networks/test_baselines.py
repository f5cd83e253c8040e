import pytest
import torch
from skimage.metrics import structural_similarity
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from dist_ad.config.networks import BaselineNetwork
from dist_ad.config.training import Baseline, Training
from dist_ad.data.order import global_batch
from dist_ad.networks.baselines import build_baseline
from dist_ad.networks.runtime import PLAIN
from dist_ad.train.baseline_task import BaselineTask
from dist_ad.train.loop import build_engine, take_step
from dist_ad.train.losses import structural_dissimilarity

NETWORK = BaselineNetwork(
    widths=(8, 8), bottleneck_width=2, latent_size=6, vit="vit_tiny_patch16_224", convnext="convnext_atto"
)
SETTINGS = Baseline(
    network=NETWORK, training=Training(epochs=1, batch_size=2, learning_rate=4e-3, final_learning_rate=4e-3)
)
SHAPES = [(1, 10, 13), (2, 9, 8, 7)]


class Given(BaselineTask):
    def images(self, batch, draws):
        return batch["images"]

    def picture(self, image):
        return image.flatten(1)


def train(method, images, steps):
    """Yields the task and its measures after each step."""
    task = Given(method, SETTINGS, images.shape[2:], images.shape[1], steps)
    engine = build_engine("ddp", task, SETTINGS.training, PLAIN, None)
    for step in range(steps):
        yield task, take_step(engine, [({"images": images}, global_batch(0, 2, 2, step))], step, steps)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", ["dense_ae", "spatial_ae", "vae", "ssim_ae"])
def test_an_autoencoder_learns_to_tell_two_images_apart(method, shape):
    ramp = torch.linspace(0.1, 0.9, shape[-1]).expand(shape)
    images = torch.stack([ramp, ramp.flip(-1)])
    *_, (task, _) = train(method, images, 120)
    assert (task.network(images) - images).abs().mean() < 0.4 * (images - images.mean(0)).abs().mean()


@pytest.mark.parametrize("shape", SHAPES)
def test_f_anogan_trains_its_generator_and_then_its_encoder(shape):
    def weights(network):
        return torch.cat([p.detach().flatten() for p in network.parameters()])

    steps = [
        (weights(task.network.generator), weights(task.network.encoder), measures["loss/pixel"])
        for task, measures in train("f_anogan", torch.rand(2, *shape), 20)
    ]
    generators, encoders, errors = zip(*steps, strict=True)
    assert torch.equal(encoders[0], encoders[11]) and not torch.equal(generators[0], generators[11])
    assert not torch.equal(encoders[11], encoders[19]) and errors[11] == 0 < errors[12]


def test_the_vaes_divergence_is_torchs():
    images = torch.rand(2, *SHAPES[0])
    task = Given("vae", SETTINGS, SHAPES[0][1:], 1, 1)
    mean, log_variance = task.network.posterior(images)
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(1) / images[0].numel()
    assert_close(task({"images": images}, global_batch(0, 2, 2, 0))["loss/kl"], expected)


@pytest.mark.parametrize("shape", [(12, 9), (8, 11, 9)])
def test_ssim_is_scikit_images(shape):
    first = torch.rand(1, 1, *shape)
    second = (first + 0.3 * torch.rand_like(first)).clamp(max=1)
    expected = structural_similarity(
        first[0, 0].numpy(), second[0, 0].numpy(), data_range=1, use_sample_covariance=False
    )
    assert 1 - structural_dissimilarity(first, second).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("method", "patch"), [("vit", 16), ("convnext", 32)])
def test_a_linear_decoder_puts_each_patch_in_its_own_place(method, patch):
    network, images = build_baseline(method, NETWORK, (64, 64)), torch.rand(1, 1, 64, 64)
    features = network.encoder(2 * images - 1)
    second = features[0, 1] if method == "vit" else features[0, :, 0, 1]
    assert_close(2 * network(images)[0, 0, :patch, patch : 2 * patch] - 1, network.project(second).view(patch, patch))
