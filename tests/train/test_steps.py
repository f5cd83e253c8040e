"""What keeps a GPU busy, as far as a CPU can tell."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dist_ad.bench import workloads
from dist_ad.errors import UserError
from dist_ad.launch.jobs import load_job
from dist_ad.networks.runtime import PLAIN, Device
from tests.support import TINY, TINY_OCT, tiny_job

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.equal}


class Waits(TorchDispatchMode):
    """Notes the operations whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        by_mask = function.overloadpacket is aten.index and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        # torch 2.11's `quantile` checks its level by comparing two truth values, which it does only on a CPU.
        checks_level = torch.__version__ < "2.14" and function is aten.equal.default and args[0].ndim == 0
        if by_mask or (function.overloadpacket in WAITING and not checks_level):
            self.found.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("build", "job"),
    [(workloads.performer_step, TINY), (workloads.vqgan3d_step, TINY), (workloads.vqgan2d_step, TINY_OCT)],
)
def test_a_step_reads_nothing_back_from_the_device(build, job):
    work = build(load_job(*job, ["vqgan.gan_warmup_share=0"] * (job is TINY_OCT)), PLAIN)
    with Waits() as waits:
        for _ in range(3):
            work.run()
        assert waits.found == []
        torch.ones(1).item()
    assert len(waits.found) == 1


@pytest.mark.parametrize("option", ["runtime.kernels=fused", "runtime.cuda_graphs=true"])
def test_a_cpu_refuses_what_needs_a_gpu(monkeypatch, option):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="need a GPU"):
        Device.choose(tiny_job(option).runtime)


COMPILE_AND_STOP = """
import sys, torch
from pathlib import Path
from torch._dynamo.utils import counters
from dist_ad.errors import Interrupted
from dist_ad.launch.compiled import kept_in
try:
    with kept_in(Path(sys.argv[1]), "stage", writes=True):
        torch.compile(lambda a: a @ a)(torch.ones(4, 4))
        raise Interrupted
except Interrupted:
    print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_requeued_job_finds_its_compiled_graphs_on_another_node(tmp_path):
    def cache_hits(node):
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / node)}
        return int(subprocess.check_output([sys.executable, "-c", COMPILE_AND_STOP, tmp_path / "run"], env=environment))

    assert [cache_hits("first"), cache_hits("second")] == [0, 1]
