import re
import shutil

import pytest
import torch
from threadpoolctl import threadpool_limits

from dist_ad.files import digest_path
from dist_ad.launch.plan import Plan
from dist_ad.pet.space import registration
from tests.support import tiny_job

#: Coarser phantoms are too small for NumPy to share a product between threads.
FINE = [f"data.phantoms.{setting}" for setting in ("train=2", "val=1", "test=1", "spacing_mm=8")]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def run_stage(run, name):
    context = run.context(run.stages[name])
    context.out.mkdir(parents=True, exist_ok=True)
    run.work(run.stages[name]).run(context)
    run.finish(run.stages[name], 0)
    return context.out


def test_the_template_views_and_atlas_are_the_same_to_the_bit_on_any_number_of_threads(
    tmp_path, monkeypatch, set_threads
):
    refine, teams = registration._refine, set()

    def watched(*arguments):
        teams.update(re.findall(r"(?:omp|mkl)_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info()))
        return refine(*arguments)

    def prepared(threads):
        job = tiny_job(*FINE)
        run = Plan.of(tmp_path / str(threads), {"": job}).runs[""]
        set_threads(threads)
        with threadpool_limits(threads, "blas"):
            outs = {name: run_stage(run, name) for name in ("phantoms", "shard", "template", "resample", "atlas")}
            # A resumed stage may have a single scan left, which has the cores to itself.
            shutil.rmtree(outs["resample"] / "val")
            run_stage(run, "resample")
        return {name: digest_path(outs[name]) for name in ("template", "resample", "atlas")}

    monkeypatch.setattr(registration, "_refine", watched)
    assert prepared(2) == prepared(1)
    # On some processors MKL gives the same bits with any team, and the digests alone would miss one.
    assert teams == {"1"}
