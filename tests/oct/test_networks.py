import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.neighbors import NearestNeighbors
from torch.testing import assert_close

from dist_ad.bench.workloads import task_of
from dist_ad.data.order import Draw
from dist_ad.data.tar_shards import RECORD, write_shard
from dist_ad.distributed.world import ALONE
from dist_ad.launch.jobs import load_job
from dist_ad.oct.detectors.features.networks import FrozenResNet, PatchMemory
from dist_ad.oct.detectors.features.settings import Memory
from dist_ad.oct.detectors.vqgan.network import Upsample, Vqgan2d
from dist_ad.oct.detectors.vqgan.task import Pairs
from dist_ad.train.balance import GradientBalance
from dist_ad.train.task import LOSS
from tests.support import TINY_OCT
from tests.train.ranks import triplet


def test_upsample_is_doubling_and_a_convolution():
    layer, x = Upsample(3), torch.randn(2, 3, 5, 4)
    assert_close(layer(x), F.conv2d(F.interpolate(x, scale_factor=2.0), layer.weight, layer.bias, padding=1))


def test_the_papers_network_has_the_usual_shape():
    with torch.device("meta"):
        network = Vqgan2d(load_job("oct_vqgan").vqgan.network)
        assert network.encode(torch.empty(1, 1, 256, 256)).shape == (1, 256, 16, 16)
    # The published f16 VQ-GAN has 72.1 M, with 768 more codes and three colours.
    assert sum(p.numel() for p in network.parameters()) + 768 * 256 == pytest.approx(72.14e6, rel=1e-3)


def test_the_balance_is_the_ratio_of_gradient_norms_at_the_last_layer():
    last, features, balance = torch.nn.Conv2d(3, 1, 3, padding=1), torch.randn(4, 3, 6, 7), GradientBalance()
    losses = (lambda x: x.square().mean()), (lambda x: x.sin().mean())
    first, second = (torch.autograd.grad(loss(last(features)), last.weight)[0] for loss in losses)
    for _ in range(2):
        last.zero_grad()
        for half in features.chunk(2):
            own, judged = balance.branches(half, last(half))
            ((losses[0](own) + 0.8 * losses[1](judged)) / 2).backward()
        balance.update(0.8, ALONE)
    assert_close(last.weight.grad, first + 0.8 * first.norm() / second.norm() * second)


def task_and_batch(*overrides):
    rows = [triplet(seed) for seed in range(3)]
    batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    return task_of(load_job(*TINY_OCT, overrides), "vqgan", 10), batch, [Draw(n, n) for n in range(3)]


@pytest.mark.parametrize("method", ["default", "paper"])
def test_the_losses_are_the_papers_equations(method):
    task, batch, draws = task_and_batch(f"method={method}")
    inputs, targets, rois = task._triplets(batch, range(3))
    anchor, positive, negative = inputs.chunk(3)
    assert torch.equal(targets, torch.cat([anchor, positive, anchor])) and not torch.equal(anchor, negative)
    assert torch.equal(rois[3:6] > 0, batch["roi" if method == "paper" else "positive_roi"])
    measures, latents = task(batch, draws), task.network.encode(inputs)
    assert_close(measures["loss/pixel"].mean(), ((1 + 6 * rois) * (targets - task.network(inputs)) ** 2).mean())
    assert_close(measures["loss/vq"].mean(), 1.25 * F.mse_loss(latents, task.network.quantise(latents)[0]))
    embeddings = F.normalize(latents.mean((2, 3))).chunk(3)
    expected = F.triplet_margin_with_distance_loss(*embeddings, distance_function=lambda a, b: (a - b).square().sum(1))
    assert_close(measures["loss/triplet"].mean(), expected)


@pytest.mark.parametrize(
    "more", ["vqgan.gan_loss=hinge", "vqgan.triplets.enabled=false", "vqgan.triplets.reconstruct=anchor"]
)
def test_the_discriminator_learns_only_after_its_warm_up(more):
    task, batch, draws = task_and_batch(more)
    for step, learns in ((2, False), (3, True)):
        task.start_step(step)
        task(batch, draws)[LOSS].sum().backward()
        assert all(p.grad is not None for p in task.parameters()) and task.network.codes.grad.any()
        assert bool(task.discriminator.layers[1].weight.grad.any()) == learns


def test_lpips_on_a_window(vgg_weights):
    task, _batch, _ = task_and_batch("vqgan.loss.lpips=1", "lpips.window=32", "vqgan.side=64")
    images, rois = torch.rand(3, 1, 64, 64), torch.zeros(3, 1, 64, 64)
    rois[:, :, 44:52] = 1
    other = images.clone()
    other[0, :, :30], other[1, :, 44:52] = 0, 0
    assert (task._lpips(images, other, rois, range(3)) > 1e-6).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("positive", "choices", "alone"), [("other_patient", {2, 3, 4}, 0), ("same_patient", {1}, 0.2)]
)
def test_the_positive(tmp_path, positive, choices, alone):
    write_shard(
        tmp_path / "a.tar", [(str(n), {"x": np.zeros(1), RECORD: {"patient": p}}) for n, p in enumerate("aabbc")]
    )
    assert {Pairs(tmp_path, positive).positive(Draw(0, seed)) for seed in range(40)} == choices
    assert Pairs(tmp_path, positive).fraction_without_positive() == alone


@torch.no_grad()
def test_the_backbone_is_timms(tmp_path):
    theirs = timm.create_model("resnet18", features_only=True, out_indices=(0, 1, 2, 3))
    theirs(torch.randn(4, 3, 32, 32) * 2 + 1)
    for parameter in theirs.parameters():
        parameter.add_(0.01 * torch.randn_like(parameter))
    save_file(theirs.state_dict(), tmp_path / "w.safetensors")
    frames = torch.rand(2, 1, 32, 48)
    expected = theirs.eval()(((frames - 0.45) / 0.225).expand(-1, 3, -1, -1))
    assert_close(FrozenResNet("resnet18.tv_in1k", tmp_path / "w.safetensors")(frames), expected, atol=1e-4, rtol=1e-4)


def test_the_memory_gives_the_distance_to_the_nearest_patch_of_that_depth():
    memory = PatchMemory("resnet18", Memory(patches=50, dimension=8))
    for buffer in memory.buffers():
        buffer.normal_(std=0.3)
    features, wanted = torch.randn(2, 16, 5, 384), torch.rand(2, 16, 5) < 0.8
    distances = memory(features, wanted)
    for depth in range(16):
        queries = ((features[:, depth] - memory.mean) @ memory.basis).flatten(0, 1)
        expected = (
            NearestNeighbors(n_neighbors=1).fit(memory.patches[depth].float()).kneighbors(queries)[0].reshape(2, 5)
        )
        np.testing.assert_allclose(distances[:, depth], expected * wanted[:, depth].numpy(), rtol=1e-4)
