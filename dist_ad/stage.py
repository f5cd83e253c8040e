"""What a job declares about each of its stages, and what a stage is handed when it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from dist_ad.config.common import JobSettings

S = TypeVar("S", bound=JobSettings)


@dataclass(frozen=True)
class Stage:
    name: str
    #: "module:function", so that planning a run imports no torch. It is called with a StageContext.
    function: str
    #: Every setting that the outputs depend on, as JSON values.
    settings: Mapping[str, Any]
    #: The outputs of earlier stages that it reads, each as "stage/entry".
    needs: tuple[str, ...] = ()
    #: Outputs that also appear at the top of the run folder.
    publishes: tuple[str, ...] = ()
    #: Whether all ranks take part. Otherwise rank 0 works alone.
    parallel: bool = False
    #: For a training: ranks beyond this many have nothing to do.
    batch_size: int | None = None
    #: Raises a UserError for anything that would stop the stage. It runs before the first stage starts.
    check: Callable[[], object] | None = field(default=None, compare=False)

    #: For a stage that runs a network on one rank. A parallel one always may have a GPU.
    uses_device: bool = False

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(need.partition("/")[0] for need in self.needs))


@dataclass(frozen=True)
class StageContext(Generic[S]):
    name: str
    settings: S
    #: The path of each declared need.
    inputs: Mapping[str, Path]
    #: These three folders belong to one set of settings and inputs, so whatever they hold can be resumed.
    out: Path
    checkpoints: Path
    tensorboard: Path
    #: For what outlasts a change of settings, such as the store of scans.
    shared: Path
    #: The stage's own `settings`, as they were at the launch.
    planned: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tested(self) -> Path:
        """The list of the scans to test on."""
        return self.inputs.get("external/test.json") or self.inputs["shard/test.json"]
