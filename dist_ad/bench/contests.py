"""What the benchmark compares: for each piece of work, our code, its peer, and the ways to tune the peer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dist_ad.bench import oct_scoring, peers, sharding, workloads
from dist_ad.bench.measure import Builder
from dist_ad.config.execution import Runtime
from dist_ad.networks.runtime import Device

#: A label, and what to time under which runtime.
Setting = tuple[str, Builder, Runtime]
PAPER = (
    "size=paper",
    "score.kind=kde",
    "score.surprise_weight=0",
    "score.atlas_weight=0",
    "score.outline_mm=0",
    "field_of_view.spacing_mm=3,3,3",
)


@dataclass(frozen=True)
class Contest:
    job: str
    ours: Builder
    describe: Callable[[Any], str]
    peer_package: str = ""
    #: The peer as shipped, then each way to tune it. It is given the source of the Performer's native kernel.
    peer: Callable[[Runtime, Path | None], Iterator[Setting]] | None = None
    overrides: Sequence[str] = ()
    #: The paper's networks on inputs that take seconds.
    on_a_cpu: Sequence[str] = ()
    #: Whether the work is mostly that of networks.
    has_floor: bool = True


def _settings(shipped: Builder, tuned: Builder, label: str, runtime: Runtime, fp32_too: bool) -> Iterator[Setting]:
    yield "as shipped", shipped, runtime.model_copy(update={"precision": "fp32", "compile": False})
    for precision in sorted({"bf16" if Device.choose(runtime).bf16 else "fp32", *(["fp32"] if fp32_too else [])}):
        for compiled in (False, True):
            chosen = runtime.model_copy(update={"precision": precision, "compile": compiled})
            yield f"{precision}, {label}{', compiled' if compiled else ''}", tuned, chosen


def _convolutional(build: Callable[..., workloads.Work], runtime: Runtime, _: Path | None) -> Iterator[Setting]:
    shipped, tuned = (partial(build, channels_last=choice) for choice in (False, True))
    return _settings(shipped, tuned, "channels-last", runtime, fp32_too=False)


def _performer(build: Callable[..., workloads.Work], runtime: Runtime, kernel_source: Path | None) -> Iterator[Setting]:
    on_gpu = Device.choose(runtime).place.type == "cuda"
    shipped = partial(build, tf32=False, kernel_source=kernel_source if on_gpu else None)
    tuned = partial(build, tf32=on_gpu, kernel_source=kernel_source)
    return _settings(shipped, tuned, "native kernel" if kernel_source else "no native kernel", runtime, fp32_too=True)


def _monai_sharding(runtime: Runtime, _: Path | None) -> Iterator[Setting]:
    yield "as shipped", partial(sharding.monai, threads=False, align_first=True), runtime
    for threads in (False, True):
        yield (
            f"{'a thread a core' if threads else 'one scan at a time'}, no reorienting",
            partial(sharding.monai, threads=threads, align_first=False),
            runtime,
        )


SMALL_VOLUMES = ("field_of_view.shape=48,48,48",)
SMALL_IMAGES = ("vqgan.side=64", "vqgan.training.batch_size=2")

#: Those without a peer run only when named. The GAN steps need LPIPS's weights.
CONTESTS = {
    "score": Contest(
        "pet_performer",
        workloads.score,
        workloads.describe_score,
        "monai",
        partial(_convolutional, peers.score),
        PAPER,
        SMALL_VOLUMES,
    ),
    "performer_step": Contest(
        "pet_performer",
        workloads.performer_step,
        workloads.describe_performer_step,
        "performer_pytorch",
        partial(_performer, peers.performer_step),
        PAPER,
        # With more layers, performer-pytorch needs over 16 GB.
        ["field_of_view.shape=128,128,64", "performer.network.layers=2"],
    ),
    "scan": Contest(
        "pet_performer",
        workloads.scan,
        workloads.describe_scan,
        "performer_pytorch",
        partial(_performer, peers.scan),
        PAPER,
        ["field_of_view.shape=64,64,64"],
    ),
    "vqgan3d_step": Contest(
        "pet_performer",
        workloads.vqgan3d_step,
        workloads.describe_vqgan3d_step,
        "monai",
        partial(_convolutional, peers.vqgan3d_step),
        [
            *PAPER,
            "augmentation.probability=0",
            *(f"pet_vqgan.loss.{name}=0" for name in ("spectral", "lpips", "adversarial")),
        ],
        SMALL_VOLUMES,
    ),
    "vqgan2d_step": Contest(
        "oct_vqgan",
        workloads.vqgan2d_step,
        workloads.describe_vqgan2d_step,
        "taming",
        partial(_convolutional, peers.vqgan2d_step),
        ["vqgan.loss.l1=1", "vqgan.loss.lpips=0", "vqgan.loss.adversarial=0"],
        SMALL_IMAGES,
    ),
    "shard": Contest("pet_performer", sharding.ours, sharding.describe, "monai", _monai_sharding, has_floor=False),
    "oct_score": Contest(
        "oct_features",
        oct_scoring.ours,
        oct_scoring.describe,
        "anomalib",
        partial(_convolutional, oct_scoring.patchcore),
        has_floor=False,
    ),
    "tokenise": Contest("pet_performer", workloads.tokenise, workloads.describe_tokenise, on_a_cpu=SMALL_VOLUMES),
    "vqgan3d_gan_step": Contest(
        "pet_performer",
        workloads.vqgan3d_step,
        workloads.describe_vqgan3d_step,
        overrides=PAPER,
        on_a_cpu=SMALL_VOLUMES,
    ),
    "vqgan2d_gan_step": Contest(
        "oct_vqgan",
        workloads.vqgan2d_step,
        workloads.describe_vqgan2d_step,
        overrides=["vqgan.gan_warmup_share=0"],
        on_a_cpu=SMALL_IMAGES,
    ),
}

_SMALL = "size=small pet_vqgan.crop=null ct_vqgan.crop=null field_of_view.shape="
#: Work at two sizes, ten times apart: first in tokens, then in samples.
GROWTH = [
    ("performer_step", ["field_of_view.shape=128,128,64", "field_of_view.shape=256,128,320"]),
    ("scan", [f"{_SMALL}40,28,48", f"{_SMALL}80,28,240"]),
    ("scan", [f"{_SMALL}40,28,48", f"{_SMALL}40,28,48 sampling.sequences=600"]),
]
