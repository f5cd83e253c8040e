"""The base of all settings, and the value types that they share."""

import os
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def absolute(path: str) -> str:
    """One spelling for a path, which keeps the names of the links in it."""
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


Share = Annotated[float, Field(ge=0, le=1)]
AbsolutePath = Annotated[str, Field(min_length=1), AfterValidator(absolute)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
