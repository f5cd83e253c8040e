import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch.testing import assert_close

from dist_ad.config.networks import Codebook, DiscriminatorNetwork
from dist_ad.data.order import global_batch
from dist_ad.distributed.world import World
from dist_ad.networks.discriminator import PatchDiscriminator
from dist_ad.networks.quantiser import Quantiser
from dist_ad.pet.detectors.performer.settings import VqganNetwork
from dist_ad.pet.detectors.performer.vqgan import Vqgan3d


def test_the_shared_trunk_equals_four_full_decodes():
    torch.manual_seed(0)
    vqgan = Vqgan3d(VqganNetwork(widths=(12, 6), dropout=0.3, codebook=Codebook(codes=9, dimension=5))).double()
    vqgan.quantiser.codes.normal_()
    torch.nn.init.normal_(vqgan.output.bias)
    tokens, masks = torch.randint(9, (1, 3, 2, 4)), vqgan.dropout_masks(4, seed=0).double()
    full = []
    for mask in masks:
        dropped = vqgan.trunk(vqgan.quantiser.lookup(tokens)) * mask[:, None, None, None]
        full.append(F.conv_transpose3d(dropped, vqgan.output.weight, vqgan.output.bias, stride=2, padding=1))
    assert_close(vqgan.decode(tokens, masks), torch.cat(full, 1))
    assert not torch.allclose(full[0], full[1])


def test_the_papers_network_has_the_papers_size():
    assert round(sum(p.numel() for p in Vqgan3d(VqganNetwork()).parameters()) / 1e6, 1) == 24.6


def learn(quantiser, latents, steps):
    for step in range(steps):
        quantiser.observe(latents, quantiser.nearest(latents), global_batch(0, 2, 2, step), batch_size=2)
        measures = quantiser.update(step, steps, World())
    return measures


def clusters():
    torch.manual_seed(0)
    return 10 * torch.eye(4).repeat(50, 1) + 0.1 * torch.randn(200, 4) + 30


def test_the_codebook_revives_dead_codes_and_finds_the_k_means():
    points, quantiser = clusters(), Quantiser(Codebook(codes=4, dimension=4, last_decay=0.5))
    measures = learn(quantiser, points.view(2, 100, 4).mT, 60)
    centres = torch.tensor(KMeans(4, n_init=5, random_state=0).fit(points.numpy()).cluster_centers_)
    assert torch.cdist(centres.double(), quantiser.codes.double()).amin(1).max() < 1e-3
    assert_close(measures["codebook/perplexity"], torch.tensor(4.0))


def test_a_rare_code_outlives_a_short_absence():
    points, quantiser = clusters(), Quantiser(Codebook(codes=4, dimension=4))
    learn(quantiser, points.view(2, 100, 4).mT, 100)
    rare = quantiser.nearest(points[1:2])
    before = quantiser.codes[rare].clone()
    learn(quantiser, points[::4].reshape(2, 25, 4).mT, 5)
    assert torch.equal(quantiser.codes[rare], before)


def test_the_discriminator_judges_each_sample_alone_and_can_be_frozen():
    torch.manual_seed(0)
    discriminator = PatchDiscriminator(DiscriminatorNetwork(width=4, layers=2))
    images = torch.rand(3, 1, 16, 16, 16, requires_grad=True)
    assert_close(discriminator(images)[:1], discriminator(images[:1]))
    discriminator(images, True).sum().backward()
    assert images.grad.abs().sum() > 0 and all(p.grad is None for p in discriminator.parameters())
