"""What only a GPU can run, against the plain path on the same GPU."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from dist_ad.bench import workloads
from dist_ad.bench.workloads import task_of
from dist_ad.data.order import global_batch
from dist_ad.launch.jobs import load_job
from dist_ad.networks.runtime import Device
from dist_ad.pet.detectors.performer.healing import heal
from dist_ad.pet.detectors.performer.predictor import PerformerPredictor
from dist_ad.pet.detectors.performer.settings import VqganNetwork
from dist_ad.pet.detectors.performer.vqgan import Vqgan3d
from dist_ad.train.loop import build_engine, take_step
from tests.pet.performer.test_transformer import build
from tests.support import TINY, TINY_OCT, tiny_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GPU = Device(torch.device("cuda"))
every_fast_path = pytest.mark.parametrize(
    "options",
    [{}, {"fused": True}, {"graphs": True}, {"fused": True, "graphs": True}],
    ids=lambda options: "+".join(["compiled", *options]),
)


@every_fast_path
@torch.no_grad()
def test_healing(options):
    (tokens, ct), noise = torch.randint(7, (2, 1, 150)).cuda(), torch.rand(8, 150).cuda()
    marked, fast = torch.rand(150).cuda() < 0.2, replace(GPU, compile=True, **options)
    plain, found = (heal(device.prepare(build()), tokens, ct, marked, noise, device) for device in (GPU, fast))
    # A draw that falls within rounding of a boundary changes the rest of its sequence.
    assert (plain == found).all(1).sum() >= 7


@every_fast_path
@torch.no_grad()
def test_healings_logits_in_bf16(options):
    job, (tokens, ct) = tiny_job(), torch.randint(16, (2, 1, 96)).cuda()
    predictor = PerformerPredictor(job.model).cuda()
    expected, device = predictor.performer(tokens, ct)[0, [0, 9, 95]], replace(GPU, bf16=True, compile=True, **options)
    with device.autocast():
        performer = predictor.ready(device).performer
        cache, runs = performer.start(ct, 1, device), performer.inputs(tokens).split([1, 9, 86], 1)
        assert_close(torch.cat([performer.extend(run, cache).clone() for run in runs]), expected, atol=0.1, rtol=0)


@every_fast_path
@pytest.mark.parametrize(("work", "job"), [(workloads.vqgan3d_step, TINY), (workloads.vqgan2d_step, TINY_OCT)])
def test_vqgan_steps_in_bf16(options, work, job):
    def losses(device):
        torch.manual_seed(0)
        step = work(load_job(*job), device).run
        return [step()["loss/total"].item() for _ in range(5)]

    assert losses(replace(GPU, bf16=True, compile=True, **options)) == pytest.approx(losses(GPU), rel=0.1)


@every_fast_path
@pytest.mark.parametrize("bf16", [False, True])
def test_training_with_accumulation_and_new_features(options, bf16):
    job, batches = tiny_job(), torch.randint(16, (8, 2, 2, 2, 96)).cuda()

    def losses(device):
        torch.manual_seed(0)
        engine = build_engine("ddp", task_of(job, "performer"), job.performer.training, device, None)
        for step, halves in enumerate(batches):
            draws = global_batch(0, 4, 4, step)
            parts = [({"pet": pet, "ct": ct}, draws[n::2]) for n, (pet, ct) in enumerate(halves)]
            yield take_step(engine, parts, step, len(batches))["loss/total"].item()

    found = list(losses(replace(GPU, bf16=bf16, compile=True, **options)))
    assert found == pytest.approx(list(losses(GPU)), rel=2e-2 if bf16 else 1e-3)


@torch.no_grad()
def test_fused_convolutions():
    network, device = Vqgan3d(VqganNetwork(widths=(32, 64))), replace(GPU, bf16=True)
    network.quantiser.codes.normal_()
    tokens = torch.randint(256, (1, 5, 3, 7)).cuda()
    with device.autocast():
        plain, fused = (replace(device, fused=on).prepare(network).decode(tokens) for on in (False, True))
    assert_close(fused, plain, atol=0.05 * plain.std().item(), rtol=0.05)
