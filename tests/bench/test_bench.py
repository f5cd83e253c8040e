"""That the two sides do the same work. Timings are never judged here."""

import math

import pytest
import torch
from torch.testing import assert_close

from dist_ad.bench import peers, run
from dist_ad.config.networks import VqganNetwork
from dist_ad.models.vqgan3d import Vqgan3d

pytest.importorskip("monai")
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


def test_the_tuned_peer_is_the_fastest_setting_that_ran(monkeypatch):
    seen = []

    def measure(build, job, runtime):
        if runtime.compile is True:
            raise RuntimeError("no compiler")
        seen.append(run._measure(build, job, runtime))
        return seen[-1]

    monkeypatch.setattr(run, "_in_own_process", measure)
    monkeypatch.setattr(run, "MOST_REPEATS", 1)
    small = ["field_of_view.shape=32,32,32", "pet_vqgan.network.widths=4,4,4", "performer.network.heads=1"]
    for name in ("score", "performer_step"):
        seen.clear()
        [row] = run.bench([name], [*small, "sampling.sequences=3", "runtime.device=cpu"], None)
        assert (row["name"], row["device"], row["seconds"]) == (name, "cpu", seen[0][0])
        assert row["peer_seconds"] == min(seconds for seconds, _ in seen[1:]) < math.inf
