"""A stage of a job: its settings, its work, and the key by which finished work is found again."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from dist_ad.config.execution import Execution
from dist_ad.config.section import NOT_IN_KEY
from dist_ad.errors import UserError
from dist_ad.files import digest_path

#: The file that a stage leaves in its folder if it makes weights, and that a model folder holds.
WEIGHTS = "weights.safetensors"
#: The digest of each file that a job's settings name, by its path. A launch works each out once.
Contents = dict[str, str]


@dataclass(frozen=True)
class StageContext:
    name: str
    execution: Execution
    #: The path of each declared need, and of whatever it watches that was made.
    inputs: Mapping[str, Path]
    #: These three folders belong to one set of settings and inputs, so whatever they hold can be resumed.
    out: Path
    checkpoints: Path
    tensorboard: Path
    #: For what outlasts a change of settings, such as the store of scans.
    shared: Path
    #: As they were at the launch.
    contents: Contents = field(default_factory=dict)


def key_of(value: Any, contents: Contents, setting: str = "") -> Any:
    """As JSON, with each path replaced by a digest of its content, and without what is marked as changing no result."""
    if isinstance(value, Path):
        if str(value) not in contents:
            if not value.exists():
                raise UserError(f"{setting}: there is no file {value}.")
            contents[str(value)] = digest_path(value)
        return contents[str(value)]
    if isinstance(value, BaseModel):
        value = {name: own for name, own in value if NOT_IN_KEY not in type(value).model_fields[name].metadata}
    elif hasattr(value, "as_key"):
        return value.as_key(contents)
    elif is_dataclass(value):
        value = {own.name: getattr(value, own.name) for own in fields(value) if own.compare}
    if isinstance(value, Mapping):
        return {name: key_of(own, contents, f"{setting}.{name}".lstrip(".")) for name, own in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [key_of(own, contents, setting) for own in (value if isinstance(value, Sequence) else sorted(value))]
    return to_jsonable_python(value)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
class Stage(ABC):
    """Every subclass is a dataclass. Its fields are all the settings that `run` can see, and they make up its key.

    A launch builds stages on a login node, so the built-in ones import torch only when they run.
    """

    name: ClassVar[str]
    #: Raise it when a change to the code changes the output. The next launch then does the stage again.
    version: ClassVar[int] = 1
    #: Outputs that also appear at the top of the run folder.
    publishes: ClassVar[tuple[str, ...]] = ()
    #: Outputs that only TensorBoard draws on, of stages that come before its needs. They are no part of its key.
    watches: ClassVar[tuple[str, ...]] = ()
    #: Whether it writes WEIGHTS, for the model's network of the same name.
    makes_weights: ClassVar[bool] = False
    #: Whether all ranks take part. Otherwise rank 0 works alone.
    parallel: ClassVar[bool] = False
    #: For a stage that runs a network on one rank. A parallel one always may have a GPU.
    uses_device: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A value without an annotation is a setting too, or it would be missing from the key.
        for name, value in vars(cls).copy().items():
            if not (name[0] == "_" or name in (*dir(Stage), "name") or callable(value) or hasattr(value, "__get__")):
                cls.__annotations__.setdefault(name, Any)
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def of(cls, job: object, **own: object) -> Self:
        """Each field that `own` does not give takes the job's setting of the same name, if there is one."""
        return cls(**{name: getattr(job, name) for name in signature(cls).parameters if hasattr(job, name)} | own)

    @classmethod
    def names(cls) -> set[str]:
        """Of all the stages that have been imported."""
        return {getattr(cls, "name", "all"), *(name for kind in cls.__subclasses__() for name in kind.names())}

    @property
    def needs(self) -> tuple[str, ...]:
        """The outputs of earlier stages that it reads, each as "stage/entry"."""
        return ()

    @property
    def batch_size(self) -> int | None:
        """For a training: ranks beyond this many have nothing to do."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raises a UserError for anything that would stop the stage. It runs before the first stage starts."""

    def preview(self) -> None:  # noqa: B027
        """Says what it would work on, for a dry run."""

    @abstractmethod
    def run(self, context: StageContext) -> None: ...

    def key(self, contents: Contents) -> dict[str, Any]:
        # A base class's version counts too, and so does the package: two detectors may name a stage alike.
        versions = [vars(kind)["version"] for kind in type(self).__mro__ if "version" in vars(kind)]
        code = f"{self.__module__.partition('.')[0]}.{type(self).__name__}"
        return {"code": code, "versions": versions, "settings": key_of(self, contents)}
