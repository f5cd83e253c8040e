from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dist_ad.networks import runtime
from dist_ad.networks.runtime import PLAIN
from dist_ad.pet.detectors.performer.healing import heal, heal_naively, token_probabilities
from dist_ad.pet.detectors.performer.settings import PerformerNetwork
from dist_ad.pet.detectors.performer.transformer import Performer

VARIANTS = [{}, {"attention": "exact"}, {"use_ct": False}, {"local_ct": False}]


def build(grid=(6, 5, 5), codes=7, **changes):
    torch.manual_seed(0)
    settings = PerformerNetwork(**{"layers": 2, "heads": 2, "width": 16, "head_size": 8, "features": 12} | changes)
    return Performer(settings, grid, codes, codes)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_token_is_predicted_without_itself_or_any_later_one(variant):
    model, (tokens, ct) = build(**variant), torch.randint(7, (2, 1, 150))
    changed = torch.cat([tokens[:, :70], (tokens[:, 70:] + 1) % 7], 1)
    before, after = model(tokens, ct), model(changed, ct)
    assert torch.equal(before[:, :71], after[:, :71]) and not torch.equal(before[:, 71], after[:, 71])


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_recurrent_equals_parallel(variant):
    model, tokens, ct = build(**variant).double(), torch.randint(7, (3, 150)), torch.randint(7, (1, 150))
    cache = model.start(ct, 3)
    stepped = [model.extend(run, cache) for run in model.inputs(tokens).split([1, 1, 9, 130, 9], dim=1)]
    assert_close(torch.stack(stepped, 1), model(tokens, ct.expand(3, -1))[:, [0, 1, 10, 140, 149]])


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_cached_healing_gives_the_naive_loops_tokens(variant):
    model, (tokens, ct), noise = build(**variant).double(), torch.randint(7, (2, 1, 150)), torch.rand(4, 150)
    marked = token_probabilities(model, tokens, ct) < 0.1
    marked[[0, 1, 149]], marked[20:100] = True, False
    healed = heal(model, tokens, ct, marked, noise)
    assert torch.equal(healed, heal_naively(model, tokens, ct, marked, noise))
    assert torch.equal(healed, heal(model, tokens, ct, marked, noise, replace(PLAIN, graphs=True)))
    assert (healed == tokens)[:, ~marked].all() and len(healed.unique(dim=0)) == 4
    assert (heal(model, tokens, ct, torch.zeros_like(marked), noise) == tokens).all()


@torch.no_grad()
def test_marking_and_drawing_follow_the_models_probabilities():
    model, (tokens, ct) = build(), torch.randint(7, (2, 1, 150))
    expected = model(tokens, ct).softmax(-1)[0]
    assert torch.equal(token_probabilities(model, tokens, ct), expected[range(150), tokens[0]])
    noise = ((torch.arange(1000) + 0.5) / 1000)[:, None].expand(-1, 150)
    drawn = heal(model, tokens, ct, torch.arange(150) == 3, noise)[:, 3]
    assert_close(drawn.bincount(minlength=7) / 1000, expected[3], atol=1.1e-3, rtol=0)


@pytest.mark.slow
def test_cross_attention_alone_learns_what_only_the_ct_knows():
    """Each PET token copies the CT token at the mirrored place. CT tokens are independent, so the past is no help."""

    def accuracy(**variant):
        model = build((2, 2, 1), codes=4, layers=1, width=32, head_size=16, features=32, local_ct=False, **variant)
        optimiser = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(250):
            ct = torch.randint(4, (32, 4))
            optimiser.zero_grad()
            F.cross_entropy(model(ct.flip(1), ct).mT, ct.flip(1)).backward()
            optimiser.step()
        ct = torch.randint(4, (500, 4))
        return (model(ct.flip(1), ct).argmax(-1) == ct.flip(1)).float().mean()

    assert accuracy() > 0.95
    assert accuracy(use_ct=False) < 0.3


@pytest.mark.slow
def test_a_layer_compiles_to_one_graph_with_the_same_gradients():
    layer, inputs = build().layers[0], [torch.randn(2, 150, 16, requires_grad=True) for _ in range(2)]
    compiled = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    assert_close(*(torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled, layer)))


@pytest.mark.slow
@torch.no_grad()
def test_compiled_healing_takes_a_few_graphs_whatever_the_runs(monkeypatch):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(runtime, "_compiled", lambda f: torch.compile(f, backend=backend, dynamic=True, fullgraph=True))
    model, (tokens, ct), noise = build(layers=3).double(), torch.randint(7, (2, 1, 150)), torch.rand(5, 150)
    marked = torch.rand(150) < 0.2
    compiled = heal(model, tokens, ct, marked, noise, replace(PLAIN, compile=True))
    assert torch.equal(compiled, heal(model, tokens, ct, marked, noise)) and 2 <= len(graphs) <= 6
