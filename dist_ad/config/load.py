"""Builds settings from layers: defaults, the size and method presets, the site, the job file, then `key=value`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dist_ad.config import oct, pet, sweep
from dist_ad.config.common import JobSettings
from dist_ad.config.layers import SWEEP_PREFIX, Flat, build, check_keys, leaves, parse_list, parse_overrides, read_yaml
from dist_ad.errors import UserError

#: Each has its presets in the folder of its name under `configs`.
JOBS: dict[str, type[JobSettings]] = {
    "pet_performer": pet.PetJob,
    "pet_baseline": pet.BaselineJob,
    "oct_vqgan": oct.VqganJob,
    "oct_features": oct.FeaturesJob,
    "oct_baseline": oct.BaselineJob,
}
PACKAGE = Path(__file__).resolve().parents[1]


def modality_of(job: str) -> str:
    """Also the name of the package that holds the job."""
    return job.partition("_")[0]


def bundled(name: str) -> Path:
    """`jobs` or `configs`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def _keys(schema: type[JobSettings]) -> set[str]:
    return {key for key, _ in leaves(schema)}


def foreign_keys(schema: type[JobSettings]) -> set[str]:
    return {key for other in JOBS.values() for key in _keys(other)} - _keys(schema)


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
            return check_keys(schema, {k: v for k, v in read_yaml(path).items() if k not in foreign}, str(path))
    profiles = ", ".join(sorted({path.stem for folder in folders for path in folder.glob("*.yaml")}))
    raise UserError(f"cluster: '{cluster}' is not auto, local, slurm, a file, or a site profile ({profiles}).")


def _layered(*layers: Flat) -> Flat:
    """Later layers win. Steps outrank epochs, so a lower layer's steps make way for a higher one's epochs."""
    merged: Flat = {}
    for layer in layers:
        merged |= {
            key.removesuffix("epochs") + "steps": None
            for key in layer
            if key.endswith("training.epochs") and not key.startswith(SWEEP_PREFIX)
        } | layer
    return merged


def _with_presets(schema: type[JobSettings], chosen: Flat, configs: Sequence[Path]) -> JobSettings:
    presets: Flat = {}
    for axis in ("size", "method"):
        candidates = (folder / chosen["job"] / axis / f"{chosen.get(axis)}.yaml".lower() for folder in configs)
        if preset := next(filter(Path.is_file, candidates), None):
            presets |= check_keys(schema, read_yaml(preset), str(preset))
    return build(schema, _layered(presets, _site_profile(schema, str(chosen.get("cluster", "auto")), configs), chosen))


def _schema(job: Any, origin: str) -> type[JobSettings]:
    if str(job) not in JOBS:
        raise UserError(f"{origin} must name its job: add 'job: pet_performer', or {' or '.join(list(JOBS)[1:])}.")
    return JOBS[job]


def _wanted(named: dict[str, Flat], overrides: Sequence[str], path: Path) -> dict[str, Flat]:
    """`variants=a,b` keeps some of a file's variants."""
    for key, _, text in (override.partition("=") for override in overrides):
        if key == sweep.VARIANTS:
            if not (wanted := parse_list(text)) or not set(map(str, wanted)) <= named.keys() - {""}:
                raise UserError(f"variants={text}: the variants of {path} are: {', '.join(named) or 'none'}.")
            named = {name: own for name, own in named.items() if name in wanted}
    return named


def _asked_for(
    schema: type[JobSettings], path: Path, written: Flat, overrides: Sequence[str], of_others: set[str]
) -> Flat:
    """The job file under the command line, without the keys that only a study's other jobs have."""
    skipped = {prefix + key for key in of_others for prefix in ("", SWEEP_PREFIX)}
    base = check_keys(schema, {key: value for key, value in written.items() if key not in skipped}, str(path))
    given = parse_overrides(schema, [o for o in overrides if o.partition("=")[0] not in {*skipped, sweep.VARIANTS}])
    if given.get("job", written.get("job")) != written.get("job"):
        raise UserError(f"job: {path} is a {written.get('job')} job. To run another, give its file.")
    # A run's own config.yaml, perhaps edited or from an earlier release.
    is_resolved = len(base) > 0.8 * len(_keys(schema))
    if is_resolved and (changed := [k for k in ("size", "method") if given.get(k, base.get(k)) != base.get(k)]):
        raise UserError(
            f"{changed[0]}: {path} spells out every value, so no preset can change it. Launch the job file."
        )
    # One value on the command line takes a key out of the file's sweep.
    return _layered({key: value for key, value in base.items() if key.removeprefix(SWEEP_PREFIX) not in given}, given)


def load_variants(job: str, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings of each variant of a study, by label. A plain job has one, labelled ""."""
    written = read_yaml(path := find_job(job))
    # Written as a mapping, they have been flattened.
    is_mapping = any(key.startswith(f"{sweep.VARIANTS}.") for key in written)
    named = sweep.named([] if is_mapping else written.pop(sweep.VARIANTS, None), str(path))
    named = {name: {"job": written.get("job")} | own for name, own in named.items()}
    keys = {key for own in named.values() for key in _keys(_schema(own["job"], str(path)))}
    if len({modality_of(own["job"]) for own in named.values()}) > 1:
        raise UserError(f"{path} has PET and OCT variants, which cannot be compared. Give each a file.")
    found = {}
    for name, own in _wanted(named, overrides, path).items():
        schema = JOBS[own["job"]]
        chosen = _asked_for(schema, path, written, overrides, keys - _keys(schema))
        axes = {key.removeprefix(SWEEP_PREFIX): chosen.pop(key) for key in list(chosen) if key.startswith(SWEEP_PREFIX)}
        if clash := axes.keys() & own.keys():
            raise UserError(f"{clash.pop()} cannot be swept, as the variant '{name}' sets it.")
        chosen = _layered(chosen, check_keys(schema, own, f"{path}, variant '{name}'"))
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
