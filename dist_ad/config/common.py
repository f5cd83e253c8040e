"""Settings that every job has."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dist_ad.config.cluster import Resources, Site
from dist_ad.config.networks import BaselineNetwork
from dist_ad.config.section import AbsolutePath, Section, absolute

PHANTOMS = "phantoms"


Source = Annotated[str, Field(min_length=1), AfterValidator(lambda s: s if s == PHANTOMS else absolute(s))]


def origin_of(source: str) -> str:
    return "synthetic phantoms" if source == PHANTOMS else source


class Data(Section):
    source: Source
    #: Another site's scans, all of which take the place of the test split.
    external: Source | None = None
    #: Shares of the patients, where the source has no split folders.
    val_share: float = Field(0.13, gt=0, lt=0.5)
    test_share: float = Field(0.12, ge=0, lt=0.5)
    #: Carry on without the cases that cannot be read.
    skip_bad_cases: bool = False

    @property
    def origin(self) -> str:
        return origin_of(self.source)


class Lpips(Section):
    network: Literal["alex", "vgg"] = "alex"
    #: A local file of that network's ImageNet weights, in place of the download.
    weights: AbsolutePath | None = None


class Runtime(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    #: auto is bf16 wherever the processor has instructions for it.
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    #: auto compiles on a GPU alone.
    compile: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool = False
    #: These two have not yet run on a GPU, so they are off.
    kernels: Literal["torch", "fused"] = "torch"
    cuda_graphs: bool = False

    def as_overrides(self) -> list[str]:
        return [f"runtime.{key}={value}" for key, value in self]


class Training(Section):
    epochs: PositiveInt
    #: Takes the place of epochs.
    steps: PositiveInt | None = None
    #: Samples in one step, over all ranks.
    batch_size: PositiveInt
    #: The most samples that a rank takes at once; accumulation makes up the rest.
    micro_batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat
    final_learning_rate: PositiveFloat = 1e-5
    schedule: Literal["exponential", "cosine"] = "exponential"
    warmup_steps: NonNegativeInt = 0
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    max_gradient_norm: PositiveFloat | None = None

    def total_steps(self, samples: int) -> int:
        return self.steps or -(-self.epochs * samples // self.batch_size)


class Baseline(Section):
    network: BaselineNetwork = BaselineNetwork()
    #: The scale of the VAE's Laplace likelihood. A larger one gives the prior more weight.
    vae_scale: PositiveFloat = 1
    #: f-AnoGAN trains its GAN for this share of the steps, and then its encoder.
    gan_share: float = Field(0.6, gt=0, lt=1)
    training: Training


class Checkpoints(Section):
    every_minutes: PositiveFloat = 5
    every_steps: PositiveInt | None = None
    #: At least two, so that a damaged one has one to fall back on.
    keep: int = Field(5, ge=2)


class Logging(Section):
    every_steps: PositiveInt = 20
    #: How many times in a training to save, validate and draw pictures.
    validations: PositiveInt = 10
    validation_samples: PositiveInt = 4


class StageResources(Section):
    all: Resources = Resources(cpus_per_rank=8, memory_gb_per_rank=32, minutes=720)
    phantoms: Resources = Resources()
    shard: Resources = Resources()
    external: Resources = Resources()
    resample: Resources = Resources()
    calibrate: Resources = Resources()
    detect: Resources = Resources()
    evaluate: Resources = Resources()
    report: Resources = Resources()


class JobSettings(Section):
    job: str
    data: Data
    size: Literal["demo", "small", "paper"] = "paper"
    method: Literal["default", "paper"] = "default"
    run_dir: AbsolutePath
    seed: NonNegativeInt = 0
    init_from: AbsolutePath | None = None
    #: auto, local, slurm, or a site profile's name or path.
    cluster: str = "auto"
    site: Site = Site()
    nodes: PositiveInt = 1
    ranks_per_node: PositiveInt = 1
    engine: Literal["ddp", "zero1", "zero2", "zero3"] = "ddp"
    #: How long ranks wait for one that hangs within a step.
    rank_timeout_minutes: PositiveFloat = 30
    runtime: Runtime = Runtime()
    checkpoints: Checkpoints = Checkpoints()
    logging: Logging = Logging()
    resources: StageResources = StageResources()

    @model_validator(mode="after")
    def _engine_suits(self) -> Self:
        if (str(self.method), self.engine) == ("f_anogan", "zero3"):
            raise ValueError("f_anogan differentiates twice, which engine=zero3 cannot. Use zero2")
        return self

    @property
    def detector(self) -> Section:
        """All that a trained model needs to score a scan. It is saved in the model folder."""
        raise NotImplementedError

    def trained_on(self, scans: int) -> str:
        return f"{scans} scans from {self.data.origin}, at size={self.size} and method={self.method}"
