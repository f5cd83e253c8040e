"""Builds settings from layers: defaults, the size and method presets, the site, the job file, then `key=value`."""

import difflib
import inspect
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_ad.config import sweep
from dist_ad.config.layers import (
    SWEEP_PREFIX,
    Flat,
    build,
    check_keys,
    flatten,
    leaf_of,
    leaves,
    parse_list,
    parse_overrides,
    read_yaml,
)
from dist_ad.errors import UserError
from dist_ad.files import replacing
from dist_ad.pipeline import registry
from dist_ad.pipeline.description import read_description
from dist_ad.pipeline.detector import AnyDetector, JobSettings
from dist_ad.stage import Stage

PACKAGE = Path(__file__).resolve().parents[1]
AXES = ("size", "method")


def bundled(name: str) -> Path:
    """`jobs` or `configs`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def _keys(schema: type[JobSettings]) -> set[str]:
    return {key for key, _ in leaves(schema)}


def foreign_keys(schema: type[JobSettings]) -> set[str]:
    """It imports every detector. One that is broken says so when it is used."""
    keys: set[str] = set()
    for name in registry.detector_names():
        with suppress(UserError):
            keys |= _keys(registry.detector(name).Job)
    return keys - _keys(schema)


def _find_job(job: str) -> tuple[Path, Flat]:
    """Its file, and what that says. A detector needs no file to be launched by its name."""
    for path in (Path(job), Path("jobs", f"{job}.yaml"), bundled("jobs") / f"{job}.yaml"):
        if path.is_file():
            return path, read_yaml(path)
    if job in registry.detector_names():
        source = f"data/{registry.detector(job).modality.name}"
        return Path("jobs", job), {"job": job, "run_dir": f"runs/{job}", "data.source": source}
    names = ", ".join(sorted({*(path.stem for path in bundled("jobs").glob("*.yaml")), *registry.detector_names()}))
    raise UserError(f"There is no job file {job}. Give a YAML file, or one of: {names}.")


def _config_folders(job: Path) -> list[Path]:
    """A user's own, as `dist-ad init` lays them out, come before ours."""
    beside = job.absolute().parent.parent / "configs"
    return [*([] if beside == bundled("configs") else [beside]), Path("configs"), bundled("configs")]


def _site_profile(schema: type[JobSettings], cluster: str, configs: Sequence[Path]) -> Flat:
    if cluster in ("auto", "local", "slurm"):
        return {}
    folders = [folder / "sites" for folder in configs]
    for path in (Path(cluster), *(folder / f"{cluster}.yaml" for folder in folders)):
        if path.is_file():
            # One profile serves every job, so it may set the keys of others.
            profile, known = read_yaml(path), _keys(schema)
            foreign = set() if all(leaf_of(key, known) for key in profile) else foreign_keys(schema)
            return check_keys(schema, {k: v for k, v in profile.items() if k not in foreign}, str(path))
    profiles = ", ".join(sorted({path.stem for folder in folders for path in folder.glob("*.yaml")}))
    raise UserError(f"cluster: '{cluster}' is not auto, local, slurm, a file, or a site profile ({profiles}).")


def _layered(*layers: Flat) -> Flat:
    """Later layers win. Steps outrank epochs, so a lower layer's steps make way for a higher one's epochs."""
    merged: Flat = {}
    for layer in layers:
        epochs = [key for key in layer if key.endswith("training.epochs") and not key.startswith(SWEEP_PREFIX)]
        merged |= {key.removesuffix("epochs") + "steps": None for key in epochs} | layer
    return merged


def _preset(detector: AnyDetector, axis: str, name: object, configs: Sequence[Path]) -> Flat:
    """A detector that has none under `configs` starts from its modality's, and may have its own beside its code."""

    def found(folders: Iterable[Path]) -> list[Path]:
        return [path for folder in folders if (path := folder / axis / f"{name}.yaml".lower()).is_file()][:1]

    of_modality = found(folder / detector.modality.name for folder in configs)
    beside_code = found([Path(inspect.getfile(type(detector))).parent])
    paths = found(folder / detector.name for folder in configs) or of_modality + beside_code
    return _layered(*(check_keys(detector.Job, read_yaml(path), str(path)) for path in paths))


def _fixed_by_model(job: JobSettings) -> tuple[Flat, Flat]:
    """If the weights of `init_from` do not fit the job: the job's keys as they fix them, and that model's size."""
    if not job.init_from or (description := read_description(Path(job.init_from)))["kind"] != job.job:
        return {}, {}
    ours, keys = flatten(job.model.model_dump(mode="json")), _keys(type(job))
    theirs = flatten(description["settings"])
    fixed = {key: value for key, value in theirs.items() if key.endswith(job.model.fixed_by_weights)}
    if all(ours.get(key, value) == value for key, value in fixed.items()):
        return {}, {}
    # A model's settings leave out the level "network".
    in_job = {key.replace(".network", ""): key for key in keys} | {key: key for key in keys} | job.model.keys_in_job
    size = re.search(r", at size=(\w+) and method=\w+$", str(description.get("trained_on")))
    return {in_job[key]: fixed[key] for key in fixed.keys() & in_job.keys()}, {"size": size[1]} if size else {}


def _with_presets(detector: AnyDetector, chosen: Flat, configs: Sequence[Path], fixed: Flat) -> JobSettings:
    size, method = (_preset(detector, axis, chosen.get(axis), configs) for axis in AXES)
    site = _site_profile(detector.Job, str(chosen.get("cluster", "auto")), configs)
    job = build(detector.Job, _layered(size | method, fixed, site, chosen))
    # A profile serves every job, so the stages of all detectors count. Only a miss is worth importing those.
    if (unknown := job.resources.keys() - Stage.names()) and foreign_keys(detector.Job):
        for name in unknown - Stage.names():
            [nearest] = difflib.get_close_matches(name, Stage.names(), 1, 0)
            raise UserError(f"resources.{name}: there is no such stage. Did you mean 'resources.{nearest}'?")
    return job


def _detector(job: Any, origin: Path) -> AnyDetector:
    if job is None:
        raise UserError(f"{origin} must name its job: add 'job:' and one of {', '.join(registry.detector_names())}.")
    return registry.detector(str(job))


def _wanted(named: dict[str, Flat], overrides: Sequence[str], path: Path) -> dict[str, Flat]:
    """`variants=a,b` keeps some of a file's variants."""
    for key, _, text in (override.partition("=") for override in overrides):
        if key == sweep.VARIANTS:
            if not (wanted := parse_list(text)) or not set(map(str, wanted)) <= named.keys() - {""}:
                raise UserError(f"variants={text}: the variants of {path} are: {', '.join(named) or 'none'}.")
            named = {name: own for name, own in named.items() if name in wanted}
    return named


def _asked_for(detector: AnyDetector, path: Path, written: Flat, overrides: Sequence[str], of_others: set[str]) -> Flat:
    """The job file under the command line, without the keys that only a study's other jobs have."""
    schema = detector.Job
    skipped = {prefix + key for key in of_others for prefix in ("", SWEEP_PREFIX)}
    base = check_keys(schema, {key: value for key, value in written.items() if key not in skipped}, str(path))
    given = parse_overrides(schema, [o for o in overrides if o.partition("=")[0] not in {*skipped, sweep.VARIANTS}])
    if given.get("job", written.get("job")) != written.get("job"):
        raise UserError(f"job: {path} is a {written.get('job')} job. To run another, give its file.")
    for axis in (axis for axis in AXES if given.get(axis, base.get(axis)) != base.get(axis)):
        # As in a run's own config.yaml.
        presets = (_preset(detector, axis, layer.get(axis), _config_folders(path)) for layer in (base, given))
        if (keys := {key for preset in presets for key in preset}) and keys <= base.keys():
            raise UserError(f"{axis}: {path} spells out every value that this preset sets. Launch the job file.")
    # One value on the command line takes a key out of the file's sweep.
    return _layered({key: value for key, value in base.items() if key.removeprefix(SWEEP_PREFIX) not in given}, given)


def load_variants(job: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings of each variant of a study, by label. A plain job has one, labelled ""."""
    path, written = _find_job(job)
    # Written as a mapping, they have been flattened.
    is_mapping = any(key.startswith(f"{sweep.VARIANTS}.") for key in written)
    named = sweep.named([] if is_mapping else written.pop(sweep.VARIANTS, None), str(path))
    named = {name: {"job": written.get("job")} | own for name, own in named.items()}
    detectors = {name: _detector(own["job"], path) for name, own in named.items()}
    keys = {key for detector in detectors.values() for key in _keys(detector.Job)}
    if len(titles := sorted({detector.modality.title for detector in detectors.values()})) > 1:
        raise UserError(f"{path} has {' and '.join(titles)} variants, which cannot be compared. Give each a file.")
    found = {}
    for name, own in _wanted(named, overrides, path).items():
        schema = (detector := detectors[name]).Job
        chosen = _asked_for(detector, path, written, overrides, keys - _keys(schema))
        axes = {key.removeprefix(SWEEP_PREFIX): chosen.pop(key) for key in list(chosen) if key.startswith(SWEEP_PREFIX)}
        if clash := axes.keys() & own.keys():
            raise UserError(f"{clash.pop()} cannot be swept, as the variant '{name}' sets it.")
        chosen = _layered(chosen, check_keys(schema, own, f"{path}, variant '{name}'"))
        for label, values in sweep.variants(axes, len(named)).items():
            asked, configs = _layered(chosen, values), _config_folders(path)
            fixed, size = _fixed_by_model(job_settings := _with_presets(detector, asked, configs, {}))
            if fixed:
                is_given = "size" in {*own, *values, *(override.partition("=")[0] for override in overrides)}
                job_settings = _with_presets(detector, asked if is_given else asked | size, configs, fixed)
            found[",".join(filter(None, [name, label]))] = job_settings
    return found


def load_job(job: str, overrides: Sequence[str] = ()) -> Any:
    variants = load_variants(job, overrides)
    if "" not in variants:
        raise UserError("A sweep can be launched, but cannot be used here.")
    return variants[""]


def init(folder: Path) -> tuple[int, list[Path]]:
    """Copy the jobs and configs for editing. Returns how many files it wrote, and those left as they differ."""
    written, kept = 0, []
    for name in ("jobs", "configs"):
        for file in sorted(bundled(name).rglob("*.yaml")):
            if not (target := folder / name / file.relative_to(bundled(name))).exists(follow_symlinks=False):
                with replacing(target) as draft:
                    shutil.copyfile(file, draft)
                written += 1
            elif not target.is_file() or target.read_bytes() != file.read_bytes():
                kept.append(target)
    return written, kept
