"""The base of all settings, and the value types that they share."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def absolute(path: str) -> str:
    """One spelling for a path, which keeps the names of the links in it."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


Fraction = Annotated[float, Field(ge=0, le=1)]
AbsolutePath = Annotated[str, Field(min_length=1), AfterValidator(absolute)]
#: A stage's key takes in the content of such a file, and not its name.
File = Annotated[Path, AfterValidator(lambda path: Path(absolute(str(path))))]
#: Annotates a setting that changes no result, and so stays out of every key.
NOT_IN_KEY = object()


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, validate_default=True
    )

    @classmethod
    def of(cls, other: BaseModel, **own: object) -> Self:
        """What `own` does not give comes from the settings of the same names in `other`."""
        return cls(**{name: getattr(other, name) for name in cls.model_fields if name not in own}, **own)
