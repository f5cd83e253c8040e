"""Builds settings from layers: defaults, the size and method presets, the site, the job file, then `key=value`."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from dist_ad.config import oct, pet, sweep
from dist_ad.config.common import JobSettings, Runtime
from dist_ad.errors import UserError

M = TypeVar("M", bound=BaseModel)
Flat = dict[str, Any]

#: Each has its presets in the folder of its name under `configs`.
JOBS: dict[str, type[JobSettings]] = {
    "pet_performer": pet.PetJob,
    "pet_baseline": pet.BaselineJob,
    "oct_vqgan": oct.VqganJob,
    "oct_features": oct.FeaturesJob,
    "oct_baseline": oct.BaselineJob,
}
MAX_FILE_BYTES = 1 << 20
PACKAGE = Path(__file__).resolve().parents[1]


def modality_of(job: str) -> str:
    """Also the name of the package that holds the job."""
    return job.partition("_")[0]


def bundled(name: str) -> Path:
    """`jobs` or `configs`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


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


def _leaves(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its type."""
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _leaves(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field.annotation


def foreign_keys(schema: type[JobSettings]) -> set[str]:
    return {key for other in JOBS.values() for key, _ in _leaves(other)} - dict(_leaves(schema)).keys()


def _check_keys(schema: type[BaseModel], layer: Flat, origin: str) -> Flat:
    known = [key for key, _ in _leaves(schema)]
    for key in (name.removeprefix(sweep.PREFIX) if issubclass(schema, JobSettings) else name for name in layer):
        if key in known:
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
    if octal := re.search(rb"(?m)^[^#\n]*?(\w+): +0\d+\s*(#|$)", path.read_bytes()):
        raise UserError(f"{path}: YAML would change the value of '{octal[1].decode()}', which starts with 0. Quote it.")
    try:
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
    return _list(text) if isinstance(text, str) and "tuple" in str(kind) else text


def _list(text: str) -> list[Any]:
    """From "a,b" or "[a,b]". The items stay text."""
    try:
        items = yaml.load(text if text.startswith("[") else f"[{text.strip('()')}]", yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"'{text}' is not a list such as [a,b].") from error
    return items if isinstance(items, list) else [items]


def parse_overrides(schema: type[BaseModel], overrides: Sequence[str]) -> Flat:
    types, layer = dict(_leaves(schema)), {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' is not of the form key=value.")
        _check_keys(schema, {key: text}, "command line")
        kind = types[key.removeprefix(sweep.PREFIX)]
        layer[key] = [_value(item, kind) for item in _list(text)] if key not in types else _value(text, kind)
    return layer


def build(schema: type[M], flat: Flat) -> M:
    defaults = {name: field.default for name, field in schema.model_fields.items() if not field.is_required()}
    choices = {key for key, kind in _leaves(schema) if "Literal" in str(kind)}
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


def find_job(job: str) -> Path:
    for path in (Path(job), Path("jobs", f"{job}.yaml"), bundled("jobs") / f"{job}.yaml"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in bundled("jobs").glob("*.yaml")))
    raise UserError(f"There is no job file {job}. Give a YAML file, or one of: {names}.")


def _config_folders(job: Path) -> list[Path]:
    """A user's own, as `dist-ad init` lays them out, come before ours."""
    beside = job.absolute().parent.parent / "configs"
    return [*[beside] * (beside != bundled("configs")), Path("configs"), bundled("configs")]


def _site_profile(schema: type[JobSettings], cluster: str, configs: Sequence[Path]) -> Flat:
    if cluster in ("auto", "local", "slurm"):
        return {}
    folders = [folder / "sites" for folder in configs]
    for path in (Path(cluster), *(folder / f"{cluster}.yaml" for folder in folders)):
        if path.is_file():
            # One profile serves every job, so it may name the stages of others.
            foreign = foreign_keys(schema)
            return _check_keys(schema, {k: v for k, v in read_yaml(path).items() if k not in foreign}, str(path))
    profiles = ", ".join(sorted({path.stem for folder in folders for path in folder.glob("*.yaml")}))
    raise UserError(f"cluster: '{cluster}' is not auto, local, slurm, a file, or a site profile ({profiles}).")


def _layered(*layers: Flat) -> Flat:
    """Later layers win. Steps outrank epochs, so a lower layer's steps make way for a higher one's epochs."""
    merged: Flat = {}
    for layer in layers:
        merged |= {
            key.removesuffix("epochs") + "steps": None
            for key in layer
            if key.endswith("training.epochs") and not key.startswith(sweep.PREFIX)
        } | layer
    return merged


def _with_presets(schema: type[JobSettings], chosen: Flat, configs: Sequence[Path]) -> JobSettings:
    presets: Flat = {}
    for axis in ("size", "method"):
        candidates = (folder / chosen["job"] / axis / f"{chosen.get(axis)}.yaml".lower() for folder in configs)
        if preset := next(filter(Path.is_file, candidates), None):
            presets |= _check_keys(schema, read_yaml(preset), str(preset))
    return build(schema, _layered(presets, _site_profile(schema, str(chosen.get("cluster", "auto")), configs), chosen))


def _schema(job: Any, origin: str) -> type[JobSettings]:
    if str(job) not in JOBS:
        raise UserError(f"{origin} must name its job: add 'job: pet_performer', or {' or '.join(list(JOBS)[1:])}.")
    return JOBS[job]


def _wanted(named: dict[str, Flat], overrides: Sequence[str], path: Path) -> dict[str, Flat]:
    """`variants=a,b` keeps some of a file's variants."""
    for key, _, text in (override.partition("=") for override in overrides):
        if key == sweep.VARIANTS:
            if not (wanted := _list(text)) or not set(map(str, wanted)) <= named.keys() - {""}:
                raise UserError(f"variants={text}: the variants of {path} are: {', '.join(named) or 'none'}.")
            named = {name: own for name, own in named.items() if name in wanted}
    return named


def load_variants(job: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings of each variant of a study, by label. A plain job has one, labelled ""."""
    written = read_yaml(path := find_job(job))
    # Written as a mapping, they have been flattened.
    is_mapping = any(key.startswith(f"{sweep.VARIANTS}.") for key in written)
    named = sweep.named([] if is_mapping else written.pop(sweep.VARIANTS, None), str(path), flatten)
    named = {name: {"job": written.get("job")} | own for name, own in named.items()}
    keys = {key for own in named.values() for key, _ in _leaves(_schema(own["job"], str(path)))}
    if len({modality_of(own["job"]) for own in named.values()}) > 1:
        raise UserError(f"{path} has PET and OCT variants, which cannot be compared. Give each a file.")
    found = {}
    for name, own in _wanted(named, overrides, path).items():
        schema = JOBS[own["job"]]
        # In a study of several jobs, a key reaches those that have it.
        others = {prefix + key for key in keys - dict(_leaves(schema)).keys() for prefix in ("", sweep.PREFIX)}
        base = _check_keys(schema, {key: value for key, value in written.items() if key not in others}, str(path))
        given = parse_overrides(schema, [o for o in overrides if o.partition("=")[0] not in {*others, sweep.VARIANTS}])
        if given.get("job", written.get("job")) != written.get("job"):
            raise UserError(f"job: {path} is a {written.get('job')} job. To run another, give its file.")
        is_resolved = len(base) > 0.8 * len(list(_leaves(schema)))
        if is_resolved and (changed := [k for k in ("size", "method") if given.get(k, base.get(k)) != base.get(k)]):
            raise UserError(
                f"{changed[0]}: {path} spells out every value, so no preset can change it. Launch the job file."
            )
        # One value on the command line takes a key out of the file's sweep.
        chosen = _layered(
            {key: value for key, value in base.items() if key.removeprefix(sweep.PREFIX) not in given}, given
        )
        axes = {key.removeprefix(sweep.PREFIX): chosen.pop(key) for key in list(chosen) if key.startswith(sweep.PREFIX)}
        if clash := axes.keys() & own.keys():
            raise UserError(f"{clash.pop()} cannot be swept, as the variant '{name}' sets it.")
        chosen = _layered(chosen, _check_keys(schema, own, f"{path}, variant '{name}'"))
        for label, values in sweep.variants(axes, len(named)).items():
            found[",".join(filter(None, [name, label]))] = _with_presets(
                schema, _layered(chosen, values), _config_folders(path)
            )
    return found


def load_job(job: str, overrides: Sequence[str] = ()) -> Any:
    variants = load_variants(job, overrides)
    if "" not in variants:
        raise UserError("A sweep can be launched, but cannot be used here.")
    return variants[""]
