"""A study: one job for each of the `variants` that a file names, and each combination of the values under `sweep`."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from dist_ad.config.execution import Execution
from dist_ad.config.layers import SWEEP_PREFIX, flatten
from dist_ad.errors import UserError
from dist_ad.files import digest

VARIANTS = "variants"
MAX_VARIANTS = 1000
MAX_LABEL_LENGTH = 120
#: These say where and how a job runs. They are not part of a result, so their variants would share every stage.
FIXED = ("job", "micro_batch_size", *Execution.model_fields)


def _is_fixed(key: str) -> bool:
    return key.partition(".")[0] in FIXED or key.rpartition(".")[2] in FIXED


def named(entries: Any, origin: str) -> dict[str, dict[str, Any]]:
    """The keys that each variant sets, by its name. Without any there is one, named ""."""
    if entries is None:
        return {"": {}}
    if not isinstance(entries, list) or not entries or not all(isinstance(e, dict) and "name" in e for e in entries):
        raise UserError(f"{origin}: {VARIANTS} must be a list, and each of its entries needs a 'name'.")
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        name, own = str(entry["name"]), flatten({key: value for key, value in entry.items() if key != "name"})
        if not re.fullmatch(r"\w[\w.+-]{0,59}", name, re.ASCII) or name.lower() in map(str.lower, found):
            raise UserError(f"{origin}: '{name}' must be a name of its own, of up to 60 letters, digits or _.+-")
        if fixed := [key for key in own if key != "job" and (_is_fixed(key) or key.startswith("sweep"))]:
            raise UserError(f"{origin}: {fixed[0]} is the same for all variants, so '{name}' cannot set it.")
        found[name] = own
    return found


def _label(choice: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        return re.sub(r"[^\w.+-]", "_", "x".join(map(str, value)) if isinstance(value, list) else str(value))

    label = ",".join(f"{key}={text(value)}" for key, value in choice.items())
    return label if len(label.encode()) <= MAX_LABEL_LENGTH else f"{label[:50]}-{digest(choice)}"


def variants(axes: Mapping[str, Any], repeats: int = 1) -> dict[str, dict[str, Any]]:
    """The values that each variant takes, by its label. With no axes there is one variant, labelled ""."""
    for key, values in axes.items():
        if _is_fixed(key):
            raise UserError(f"{SWEEP_PREFIX}{key}: this key does not define a result, so it cannot be swept.")
        if not isinstance(values, list) or not values:
            raise UserError(f"{SWEEP_PREFIX}{key} must be a list of values, such as [1, 2].")
    if (count := math.prod(map(len, axes.values()))) * repeats > MAX_VARIANTS:
        raise UserError(f"The sweep has {count * repeats:,} variants; the limit is {MAX_VARIANTS:,}.")
    choices = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    labelled = {_label(choice): choice for choice in choices}
    if len(labelled) < count:
        raise UserError("The sweep lists one value twice, or two values that differ only in punctuation.")
    return labelled
