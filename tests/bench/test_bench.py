"""That the two sides do the same work. Timings are never judged here."""

import math

import pytest
import torch
from torch.testing import assert_close

from dist_ad.bench import measure, oct_scoring, peers, run, sharding
from dist_ad.bench.contests import CONTESTS
from dist_ad.bench.oct_quality import greedy_coreset
from dist_ad.bench.workloads import Work
from dist_ad.launch.jobs import load_job
from dist_ad.oct.detectors.vqgan.network import Vqgan2d
from dist_ad.pet.detectors.performer.settings import VqganNetwork
from dist_ad.pet.detectors.performer.vqgan import Vqgan3d

pytest.importorskip("taming")
pytest.importorskip("performer_pytorch")


@torch.no_grad()
def test_monai_with_our_weights_is_our_network():
    torch.manual_seed(0)
    settings = VqganNetwork(widths=(4, 4, 8), dropout=0)
    ours, peer = Vqgan3d(settings), peers.monai_vqvae(settings)
    mine = [*ours.encoder.parameters(), *ours.trunk.parameters(), *ours.output.parameters()]
    for own, theirs in zip(mine, [*peer.encoder.parameters(), *peer.decoder.parameters()], strict=True):
        theirs.copy_(own)
    peer.quantizer.quantizer.embedding.weight.copy_(ours.quantiser.codes.normal_())
    image, tokens = torch.rand(1, 1, 16, 8, 24), torch.randint(256, (1, 2, 1, 3))
    assert_close(ours.encoder(image), peer.encode(image))
    assert_close(ours.decode(tokens), peer.decode_samples(tokens))


SMALL = [
    *["field_of_view.shape=32,32,32", "pet_vqgan.network.widths=4,4,4", "ct_vqgan.network.widths=4,4,4"],
    *["performer.network.heads=1", "performer.network.layers=1", "sampling.sequences=3", "runtime.device=cpu"],
    *["vqgan.network.widths=32,32", "vqgan.side=16", "vqgan.network.dimension=8", "vqgan.network.residual_blocks=1"],
]


@pytest.mark.parametrize("name", ["score", "performer_step", "scan", "vqgan3d_step", "vqgan2d_step"])
def test_the_tuned_peer_is_the_fastest_setting_that_ran(monkeypatch, name):
    seen = []

    def in_this_process(build, job, runtime, with_floor=False):
        if runtime.compile is True:
            raise RuntimeError("no compiler")
        seen.append(measure.measure(build, job, runtime, with_floor))
        return seen[-1]

    monkeypatch.setattr(run, "in_own_process", in_this_process)
    monkeypatch.setattr(measure, "MOST_REPEATS", 1)
    monkeypatch.setattr(measure, "MATRIX_SIDE", {"cpu": 64})
    [row] = run.bench([name], SMALL, None)
    assert (row["name"], row["device"], row["seconds"]) == (name, "cpu", seen[0].seconds)
    assert row["peer_seconds"] == min(peer.seconds for peer in seen[1:]) < math.inf
    assert row["floor_seconds"] > 0 and row["peak_gib"] > 0
    run.print_table([row])


def test_taming_has_our_weights_but_for_the_quantiser():
    job = load_job("oct_vqgan")
    with torch.device("meta"):
        ours, peer = Vqgan2d(job.vqgan.network), peers.taming_autoencoder(job)
    quantiser = 256 * 256 + 2 * (256 * 256 + 256)
    assert sum(p.numel() for p in ours.parameters()) - quantiser == sum(p.numel() for p in peer.parameters())


def test_the_floor_counts_products_that_are_made_in_place():
    a, b, c = torch.ones(2, 3, 5), torch.ones(2, 5, 7), torch.ones(2, 3, 7)
    assert measure.count_operations(Work.of(lambda: (a @ b).baddbmm_(a, b) + c)) == 2 * (2 * 2 * 3 * 5 * 7)


@pytest.mark.parametrize(("name", "package"), [("shard", "monai"), ("oct_score", "anomalib")])
def test_both_sides_of_the_other_contests_run(monkeypatch, name, package):
    pytest.importorskip(package)
    monkeypatch.setattr(sharding, "CT_GRID", ((32, 32, 16), (16, 16, 50)))
    monkeypatch.setattr(sharding, "PET_GRID", ((16, 16, 16), (32, 32, 50)))
    monkeypatch.setattr(measure, "MOST_REPEATS", 1)
    monkeypatch.setattr(oct_scoring, "SCANS", 1)
    job = load_job(CONTESTS[name].job, ["runtime.device=cpu"])
    _, peer, _ = next(CONTESTS[name].peer.settings(job.runtime, None))
    for build in (CONTESTS[name].ours, peer):
        found = measure.measure(build, job, job.runtime)
        assert 0 < found.seconds < math.inf and found.peak_gib > 0


def test_the_coreset_is_the_plain_greedy_one():
    points, expected = torch.randn(6000, 3, dtype=torch.float64), [0]
    while len(expected) < 40:
        expected.append(int(torch.cdist(points, points[expected]).amin(1).argmax()))
    assert greedy_coreset(points, 40) == expected
