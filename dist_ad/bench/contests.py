"""What the benchmark compares: for each piece of work, our code, its peer, and the ways to tune the peer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dist_ad.bench import oct_scoring, peers, sharding, workloads
from dist_ad.bench.measure import Builder
from dist_ad.config.execution import Runtime
from dist_ad.networks.runtime import Device

#: A label, and what to time under which runtime.
Setting = tuple[str, Builder, Runtime]
PAPER_SCORE = ("score.kind=kde", "score.surprise_weight=0", "score.atlas_weight=0", "score.outline_mm=0")
PAPER = ("size=paper", "field_of_view.spacing_mm=3,3,3", *PAPER_SCORE)


@dataclass(frozen=True)
class Peer:
    package: str
    #: As shipped, then each way to tune it. It is given the source of the Performer's native kernel.
    settings: Callable[[Runtime, Path | None], Iterator[Setting]]


@dataclass(frozen=True)
class Contest:
    ours: Builder
    peer: Peer | None = None
    #: The paper's networks on inputs that take seconds.
    on_a_cpu: Sequence[str] = ()
    overrides: Sequence[str] = PAPER
    job: str = "pet_performer"
    #: Whether the work is mostly that of networks.
    has_floor: bool = True


def _settings(shipped: Builder, tuned: Builder, label: str, runtime: Runtime, fp32_too: bool) -> Iterator[Setting]:
    yield "as shipped", shipped, runtime.model_copy(update={"precision": "fp32", "compile": False})
    for precision in sorted({"bf16" if Device.choose(runtime).bf16 else "fp32", *(["fp32"] if fp32_too else [])}):
        for compiled in (False, True):
            chosen = runtime.model_copy(update={"precision": precision, "compile": compiled})
            yield f"{precision}, {label}{', compiled' if compiled else ''}", tuned, chosen


def _convolutional(package: str, build: Callable[..., workloads.Work]) -> Peer:
    shipped, tuned = (partial(build, channels_last=choice) for choice in (False, True))
    return Peer(package, lambda runtime, _: _settings(shipped, tuned, "channels-last", runtime, fp32_too=False))


def _performer(build: Callable[..., workloads.Work]) -> Peer:
    def settings(runtime: Runtime, source: Path | None) -> Iterator[Setting]:
        on_gpu = Device.choose(runtime).place.type == "cuda"
        shipped = partial(build, tf32=False, kernel_source=source if on_gpu else None)
        tuned = partial(build, tf32=on_gpu, kernel_source=source)
        return _settings(shipped, tuned, "native kernel" if source else "no native kernel", runtime, fp32_too=True)

    return Peer("performer_pytorch", settings)


def _monai_sharding(runtime: Runtime, _: Path | None) -> Iterator[Setting]:
    yield "as shipped", partial(sharding.monai, threads=False, align_first=True), runtime
    for threads, label in ((False, "one scan at a time"), (True, "a thread a core")):
        yield f"{label}, no reorienting", partial(sharding.monai, threads=threads, align_first=False), runtime


VOLUMES, IMAGES = ["field_of_view.shape=48,48,48"], ["vqgan.side=64", "vqgan.training.batch_size=2"]
#: With more layers, performer-pytorch needs over 16 GB.
SEQUENCES = ["field_of_view.shape=128,128,64", "performer.network.layers=2"]
#: The losses that the peers have.
MSE_ALONE = ["augmentation.probability=0", *(f"pet_vqgan.loss.{x}=0" for x in ("spectral", "lpips", "adversarial"))]
L1_ALONE = ["vqgan.loss.l1=1", "vqgan.loss.lpips=0", "vqgan.loss.adversarial=0"]
_MONAI, _TAMING = _convolutional("monai", peers.vqgan3d_step), _convolutional("taming", peers.vqgan2d_step)
_PATCHCORE = _convolutional("anomalib", oct_scoring.patchcore)

#: Those without a peer run only when named. The GAN steps need LPIPS's weights.
CONTESTS = {
    "score": Contest(workloads.score, _convolutional("monai", peers.score), VOLUMES),
    "performer_step": Contest(workloads.performer_step, _performer(peers.performer_step), SEQUENCES),
    "scan": Contest(workloads.scan, _performer(peers.scan), ["field_of_view.shape=64,64,64"]),
    "vqgan3d_step": Contest(workloads.vqgan3d_step, _MONAI, VOLUMES, [*PAPER, *MSE_ALONE]),
    "vqgan2d_step": Contest(workloads.vqgan2d_step, _TAMING, IMAGES, L1_ALONE, "oct_vqgan"),
    "shard": Contest(sharding.ours, Peer("monai", _monai_sharding), overrides=(), has_floor=False),
    "oct_score": Contest(oct_scoring.ours, _PATCHCORE, overrides=(), job="oct_features", has_floor=False),
    "tokenise": Contest(workloads.tokenise, None, VOLUMES, overrides=()),
    "vqgan3d_gan_step": Contest(workloads.vqgan3d_step, None, VOLUMES),
    "vqgan2d_gan_step": Contest(workloads.vqgan2d_step, None, IMAGES, ["vqgan.gan_warmup_share=0"], "oct_vqgan"),
}
_SMALL = "size=small pet_vqgan.crop=null ct_vqgan.crop=null field_of_view.shape="
#: Work at two sizes, ten times apart: first in tokens, then in samples.
GROWTH = [
    ("performer_step", ["field_of_view.shape=128,128,64", "field_of_view.shape=256,128,320"]),
    ("scan", [f"{_SMALL}40,28,48", f"{_SMALL}80,28,240"]),
    ("scan", [f"{_SMALL}40,28,48", f"{_SMALL}40,28,48 sampling.sequences=600"]),
]
