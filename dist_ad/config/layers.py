"""A layer of settings is a flat mapping of dotted keys. This reads layers, and builds checked settings from one."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from dist_ad.config.execution import Execution, Runtime
from dist_ad.config.yaml_limits import check_aliases, within_budget
from dist_ad.errors import UserError

Flat = dict[str, Any]

MAX_FILE_BYTES = 1 << 20
#: Before a job's key, it makes that key take a list of values to try.
SWEEP_PREFIX = "sweep."


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _nest(flat: Flat) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def leaves(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its type. A mapping of sections has "*" in the place of their names."""
    for name, field in schema.model_fields.items():
        is_mapping = get_origin(field.annotation) is dict
        kind = get_args(field.annotation)[1] if is_mapping else field.annotation
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from leaves(kind, f"{prefix}{name}.*." if is_mapping else f"{prefix}{name}.")
        else:
            yield prefix + name, field.annotation


def leaf_of(key: str, known: Collection[str]) -> str | None:
    return key if key in known else next((leaf for leaf in known if "*" in leaf and fnmatchcase(key, leaf)), None)


def check_keys(schema: type[BaseModel], layer: Flat, origin: str) -> Flat:
    known = [key for key, _ in leaves(schema)]
    for key in (name.removeprefix(SWEEP_PREFIX) if issubclass(schema, Execution) else name for name in layer):
        if leaf_of(key, known):
            continue
        if inside := [name for name in known if name.startswith(f"{key}.")]:
            raise UserError(f"{origin}: '{key}' is a section. Set one of its keys, such as '{inside[0]}'.")
        misplaced = [name for name in known if name.endswith(f".{key.lower().rpartition('.')[2]}")]
        close = difflib.get_close_matches(key.lower(), known, 1, 0.85)
        nearest = close or difflib.get_close_matches(key.lower(), misplaced or known, 1, 0)
        raise UserError(f"{origin}: unknown key '{key}'. Did you mean '{nearest[0]}'?")
    return layer


def read_yaml(path: Path) -> Flat:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a settings file.")
    if octal := re.search(rb"(?m)^[^#\n]*?\b(\w++): ++0\d++[ \t\r]*+(#|$)", path.read_bytes()):
        raise UserError(f"{path}: YAML would change the value of '{octal[1].decode()}', which starts with 0. Quote it.")
    try:
        check_aliases(path.read_bytes(), path)
        with within_budget(path) if re.search(rb"\$\{|\\", path.read_bytes()) else nullcontext():
            tree = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{path} has a value that cannot be worked out: {error}") from error
    except (yaml.YAMLError, ValueError, RecursionError, OSError) as error:
        raise UserError(f"{path} is not valid YAML in UTF-8: {error}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold 'key: value' lines.")
    return flatten(tree)


def _value(text: Any, kind: Any) -> Any:
    """Values stay text until their type is known, so that a path is never read as a number or a comment."""
    if isinstance(text, str) and text.lower() in ("null", "none") and type(None) in get_args(kind):
        return None
    return parse_list(text) if isinstance(text, str) and re.search(r"tuple|list", str(kind)) else text


def parse_list(text: str) -> list[Any]:
    """From "a,b" or "[a,b]". The items stay text."""
    try:
        check_aliases(listed := text if text.startswith("[") else f"[{text.strip('()')}]", "A list")
        items = yaml.load(listed, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"'{text}' is not a list such as [a,b].") from error
    return items if isinstance(items, list) else [items]


def parse_overrides(schema: type[BaseModel], overrides: Sequence[str]) -> Flat:
    types, layer = dict(leaves(schema)), {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' is not of the form key=value.")
        check_keys(schema, {key: text}, "command line")
        kind, is_swept = types[str(leaf_of(key.removeprefix(SWEEP_PREFIX), types))], key.startswith(SWEEP_PREFIX)
        layer[key] = [_value(item, kind) for item in parse_list(text)] if is_swept else _value(text, kind)
    return layer


def build[M: BaseModel](schema: type[M], flat: Flat) -> M:
    defaults = {name: field.default for name, field in schema.model_fields.items() if not field.is_required()}
    choices = {key for key, kind in leaves(schema) if "Literal" in str(kind)}
    flat = {key: value.lower() if key in choices and isinstance(value, str) else value for key, value in flat.items()}
    try:
        return schema.model_validate(_nest(flatten(to_jsonable_python(defaults)) | flat))
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            given = f" (got {problem['input']!r})" if key and problem["type"] != "missing" else ""
            problems.append(f"{key or 'settings'}: {problem['msg'].removeprefix('Value error, ')}{given}")
        raise UserError("\n".join(problems)) from error


def runtime_of(overrides: Sequence[str]) -> Runtime:
    """The `runtime.*` among a command's options."""
    own = [override.removeprefix("runtime.") for override in overrides if override.startswith("runtime.")]
    return build(Runtime, parse_overrides(Runtime, own))
