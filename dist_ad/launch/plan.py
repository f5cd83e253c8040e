"""A launch's plan: one job, or the variants of a study. It is frozen in the run folder with a copy of the code."""

import graphlib
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ValidationError

from dist_ad.config.common import JobSettings
from dist_ad.config.load import JOBS, PACKAGE, bundled
from dist_ad.config.pet import absent_from_pet
from dist_ad.errors import UserError
from dist_ad.files import digest, digest_path, read_json, replacing, write_json, write_text
from dist_ad.launch.run_folder import COMPARISON, RunFolder, set_aside
from dist_ad.stage import Stage

PLAN = "plan.json"
FORMAT_VERSION = 4


def run_folder(root: Path) -> Path:
    if not (root / PLAN).is_file():
        raise UserError(f"{root} is not a run folder: it has no {PLAN}.")
    return root


@dataclass(frozen=True)
class Unit:
    """One stage under one set of settings, with every variant that shares it."""

    name: str
    stage: Stage
    runs: list[RunFolder]
    parents: list[str]

    @property
    def is_done(self) -> bool:
        return self.runs[0].is_done(self.stage)

    def publish(self) -> None:
        """Make the top of each variant's folder show this unit's results, or none while it has none."""
        for run in self.runs:
            run.publish(self.stage) if self.is_done else run.withdraw(self.stage)


def _thawed(settings: dict[str, Any], format_version: int) -> JobSettings:
    """The checkpoints of an earlier format's run still make a model."""
    for key, value in absent_from_pet(format_version).items() if settings["job"] == "pet_performer" else ():
        section, name = key.split(".")
        settings[section][name] = value
    return JOBS[settings["job"]].model_validate(settings)


class Plan:
    def __init__(self, root: Path, variants: Mapping[str, tuple[JobSettings, list[Stage]]]) -> None:
        """The variant of a plain job is labelled "", and lives in `root` itself."""
        self.root = root
        self.runs = {
            label: RunFolder(root / "sweep" / label if label else root, root, settings, stages)
            for label, (settings, stages) in variants.items()
        }
        #: Where and how to run is the same in all variants.
        self.settings = next(iter(variants.values()))[0]
        found: dict[str, Unit] = {}
        for run in self.runs.values():
            names: dict[str, str] = {}
            for stage in run.stages.values():
                parents = [names[parent] for parent in stage.parents]
                name = names[stage.name] = f"{stage.name}-{digest([stage.settings, parents])[:12]}"
                found.setdefault(name, Unit(name, stage, [], parents)).runs.append(run)
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for unit in found.values():
            sorter.add(unit.stage.name, *unit.stage.parents)
        order = list(sorter.static_order())
        self.units = dict(sorted(found.items(), key=lambda item: order.index(item[1].stage.name)))

    def title(self, unit: Unit) -> str:
        labels = [label for label, run in self.runs.items() if run in unit.runs]
        if len(labels) == len(self.runs):
            return unit.stage.name
        return f"{unit.stage.name} [{labels[0]}{f' and {len(labels) - 1} more' if labels[1:] else ''}]"

    def to_do(self) -> dict[str, list[Unit]]:
        """The unfinished units of each stage, in an order that can be run."""
        stages: dict[str, list[Unit]] = {}
        for unit in self.units.values():
            if not unit.is_done:
                stages.setdefault(unit.stage.name, []).append(unit)
        return stages

    def runnable(self, has_failed: Callable[[str], bool]) -> list[str]:
        """The units that have not failed, and need none that has."""
        names: dict[str, None] = {}
        for name, unit in self.units.items():
            if not has_failed(name) and all(parent in names for parent in unit.parents):
                names[name] = None
        return list(names)

    @property
    def comparison(self) -> Path | None:
        """The page in which a study ends."""
        return None if "" in self.runs else self.root / COMPARISON[0]

    def withdraw_leftovers(self) -> None:
        """What an earlier launch published, and this one might not replace. Its study may have had other variants."""
        for run in self.runs.values():
            if "embed" not in run.stages:
                set_aside(run.root / "embedding.json")
        for name in COMPARISON:
            set_aside(self.root / name)

    def compare_if_finished(self) -> str | None:
        """Whichever of a study's jobs ends last finds every result there. Returns the main figures as text."""
        results = (
            run.root / name for unit in self.units.values() for run in unit.runs for name in unit.stage.publishes
        )
        if not self.comparison or not all(result.exists() for result in results):
            return None
        from dist_ad.comparison.page import compare

        return compare([self.root], self.comparison)

    def code_folder(self) -> Path:
        return self.root / "code" / digest_path(PACKAGE)

    def freeze(self) -> Path:
        """Returns the folder to import the code from. Later edits, committed or not, cannot reach the copy."""
        if not (code := self.code_folder()).is_dir():
            with replacing(code) as draft:
                shutil.copytree(PACKAGE, draft / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
                for name in ("configs", "jobs"):
                    shutil.copytree(bundled(name), draft / PACKAGE.name / name, dirs_exist_ok=True)
        variants = {}
        for label, run in self.runs.items():
            settings = run.settings.model_dump(mode="json")
            write_text(run.root / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
            stages = [asdict(replace(stage, check=None)) for stage in run.stages.values()]
            variants[label] = {"settings": settings, "stages": stages}
        write_json(self.root / PLAN, {"format_version": FORMAT_VERSION, "code": code.name, "variants": variants})
        return code

    @classmethod
    def thaw(cls, root: Path) -> Self:
        try:
            frozen = read_json(run_folder(root) / PLAN)
            variants = {
                label: (
                    _thawed(variant["settings"], frozen.get("format_version", 1)),
                    [Stage(**stage) for stage in variant["stages"]],
                )
                for label, variant in frozen["variants"].items()
            }
        except (ValidationError, TypeError, KeyError) as error:
            raise UserError(
                f"Another version of dist_ad launched {root}. Use the copy in its 'code' folder."
            ) from error
        return cls(root.absolute(), variants)
