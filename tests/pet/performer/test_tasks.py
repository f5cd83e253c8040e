import os

import pytest
import torch
import torchvision
from torch.testing import assert_close

from dist_ad.bench.workloads import task_of
from dist_ad.data.order import global_batch, micro_batches
from dist_ad.distributed.world import World
from dist_ad.launch.jobs import load_job
from dist_ad.networks.runtime import Device
from dist_ad.train.engine import Engine
from dist_ad.train.loop import take_step
from tests.support import tiny_job

CPU = torch.device("cpu")


def stepped(job, network, device, micro_batch=None, steps=1):
    """The task after training on random data, its first weights and the last measures."""
    torch.manual_seed(0)
    if network == "performer":
        task, training = task_of(job, "performer"), job.performer.training
        shape = (training.batch_size, torch.Size(task.network.grid).numel())
        data = {modality: torch.randint(16, shape) for modality in ("pet", "ct")}
    else:
        task, training = task_of(job, f"{network}_vqgan"), job.vqgans[network].training
        data = {network: torch.rand(training.batch_size, *job.field_of_view.shape)}
    before = {name: tensor.clone() for name, tensor in task.named_parameters()}
    engine = Engine(device.prepare(task), training, device, World())
    for step in range(steps):
        parts = micro_batches(global_batch(0, training.batch_size, training.batch_size, step), 0, 1, micro_batch)
        batches = [({name: x[[d.index for d in part]] for name, x in data.items()}, part) for part in parts]
        measures = take_step(engine, batches, step, 10)
    return task, before, measures


@pytest.mark.parametrize("network", ["pet", "performer"])
def test_accumulation_and_activation_checkpointing_change_nothing(network):
    job = tiny_job()
    whole, _, expected = stepped(job, network, Device(CPU), steps=3)
    parts, _, measures = stepped(job, network, Device(CPU, activation_checkpointing=True), micro_batch=3, steps=3)
    assert_close(measures, expected)
    assert_close(parts.state_dict(), whole.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("network", ["pet", "performer"])
def test_compiled_training_equals_eager(network, monkeypatch):
    """COMPILE_BACKEND=inductor tests the generated code too, which takes a minute."""
    backend, compile = os.environ.get("COMPILE_BACKEND", "aot_eager"), torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda self, **options: compile(self, backend=backend, **options))
    eager, compiled = (stepped(tiny_job(), network, Device(CPU, compile=flag), steps=2)[0] for flag in (False, True))
    assert_close(compiled.state_dict(), eager.state_dict(), atol=2e-5, rtol=1e-4)


def test_each_player_learns_from_its_own_loss_alone():
    task = task_of(tiny_job(), "pet_vqgan")
    losses = task({"pet": torch.rand(2, 16, 12, 32)}, global_batch(0, 2, 2, 0))
    weights = task.settings.loss
    own = sum(getattr(weights, n) * losses[f"loss/{n}"] for n in ("pixel", "spectral", "commitment", "adversarial"))
    for player, loss in ((task.network, own), (task.discriminator, losses["loss/discriminator"])):
        gradients = (
            torch.autograd.grad(x.sum(), list(player.parameters()), retain_graph=True)
            for x in (losses["loss/total"], loss)
        )
        assert_close(*gradients)


@pytest.mark.parametrize("network", ["pet", "ct", "performer"])
@pytest.mark.slow
def test_the_papers_networks_take_a_step(network, tmp_path):
    # AlexNet's shape with random weights, given as a local file: this tests the path, and needs no download.
    torch.save(torchvision.models.alexnet().features.state_dict(prefix="features."), tmp_path / "alex.pth")
    changes = [f"lpips.weights={tmp_path}/alex.pth", "field_of_view.shape=32,40,48", "field_of_view.spacing_mm=3,3,3"]
    job = load_job("pet_performer", [*changes, "pet_vqgan.training.batch_size=1", "ct_vqgan.training.batch_size=1"])
    task, before, measures = stepped(job, network, Device.choose(job.runtime.model_copy(update={"device": "cpu"})))
    assert all(value.isfinite() for value in measures.values())
    assert network == "performer" or measures["loss/lpips"] > 0
    assert [name for name, tensor in task.named_parameters() if torch.equal(tensor, before[name])] == []


@pytest.mark.parametrize("network", ["pet", "performer"])
def test_every_tensor_of_a_step_is_on_the_tasks_device(network):
    """The meta device stands in for a GPU: mixing its tensors with the CPU's raises, and so does reading one."""
    job, meta = tiny_job("augmentation.noise=0", "augmentation.probability=0"), torch.device("meta")
    task = (task_of(job, "performer") if network == "performer" else task_of(job, "pet_vqgan")).to(meta)
    tokens = torch.zeros(2, 96, dtype=torch.long, device=meta)
    batch = {"pet": tokens, "ct": tokens} if network == "performer" else {"pet": torch.rand(2, 16, 12, 32).to(meta)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
        task(batch, global_batch(0, 2, 2, 0))["loss/total"].sum().backward()
    task.finish_step(0, 5, World())
    assert all(parameter.grad.device == meta for parameter in task.parameters())
