"""A launch's plan: one job, or the variants of a study. It is frozen in the run folder with a copy of the code."""

import graphlib
import inspect
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ValidationError

from dist_ad.config.execution import Execution
from dist_ad.errors import UserError
from dist_ad.files import digest, digest_path, replacing, write_json, write_text
from dist_ad.keeping import replacing_ours
from dist_ad.launch.jobs import PACKAGE, bundled
from dist_ad.launch.run_folder import COMPARISON, PlannedStage, RunFolder, set_aside
from dist_ad.pipeline import registry, upgrade
from dist_ad.pipeline.detector import AnyDetector, JobSettings
from dist_ad.pipeline.job import stages
from dist_ad.pipeline.upgrade import PLAN, PLAN_FORMAT, read_plan
from dist_ad.stage import Contents


@dataclass(frozen=True)
class Unit:
    """One stage under one set of settings, with every variant that shares it."""

    name: str
    stage: PlannedStage
    runs: list[RunFolder]
    parents: list[str]

    @property
    def is_done(self) -> bool:
        return self.runs[0].is_done(self.stage)

    def publish(self) -> None:
        """Make the top of each variant's folder show this unit's results, or none while it has none."""
        for run in self.runs:
            run.publish(self.stage) if self.is_done else run.withdraw(self.stage)


def _is_run(root: Path) -> bool:
    """A run whose stages were cleared still is one. Another program's plan.json is left to `claim`."""
    return (root / PLAN).is_file() and ((root / "stages").is_dir() or b'"variants"' in (root / PLAN).read_bytes())


def _sources(detector: AnyDetector) -> Path:
    """The package or lone module that holds a detector's code."""
    file = Path(inspect.getfile(type(detector)))
    depth = type(detector).__module__.count(".") + (file.name == "__init__.py")
    return file.parents[depth - 1] if depth else file


class Plan:
    def __init__(self, root: Path, frozen: dict[str, Any]) -> None:
        """`frozen` is as in plan.json. The variant of a plain job is labelled "", and lives in `root` itself."""
        self.root, self.frozen = root, frozen
        self.runs = {
            label: RunFolder(root / "sweep" / label if label else root, root, variant, frozen["contents"])
            for label, variant in frozen["variants"].items()
        }
        #: Where and how to run is the same in all variants.
        self.execution = next(iter(self.runs.values())).execution
        found: dict[str, Unit] = {}
        for run in self.runs.values():
            names: dict[str, str] = {}
            for stage in run.stages.values():
                parents = [names[parent] for parent in stage.parents]
                name = names[stage.name] = f"{stage.name}-{digest([stage.key, parents])[:12]}"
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
        by_stage: dict[str, list[Unit]] = {}
        for unit in self.units.values():
            if not unit.is_done:
                by_stage.setdefault(unit.stage.name, []).append(unit)
        return by_stage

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
            own = {name for stage in run.stages.values() for name in stage.publishes}
            for name in set(self.frozen["published"]) - own:
                set_aside(run.root / name)
        for name in COMPARISON:
            set_aside(self.root / name)

    def compare_if_finished(self) -> str | None:
        """Whichever of a study's jobs ends last finds every result there. Returns the main figures as text."""
        results = (run.root / name for u in self.units.values() for run in u.runs for name in u.stage.publishes)
        if not self.comparison or not all(result.exists() for result in results):
            return None
        from dist_ad.comparison.page import compare

        return compare([self.root], self.comparison)

    def _code(self) -> list[Path]:
        """dist_ad, and the package of any detector from elsewhere."""
        return sorted({PACKAGE, *(_sources(registry.detector(run.job.job)).resolve() for run in self.runs.values())})

    def code_folder(self) -> Path:
        return self.root / "code" / digest(list(map(digest_path, self._code())))

    def freeze(self) -> Path:
        """Returns the folder to import the code from. Later edits, committed or not, cannot reach the copy."""
        if not (code := self.code_folder()).is_dir():
            with replacing(code) as draft:
                for name in ("configs", "jobs"):
                    shutil.copytree(bundled(name), draft / PACKAGE.name / name)
                copy_tree = partial(shutil.copytree, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
                for path in self._code():
                    (copy_tree if path.is_dir() else shutil.copy)(path, draft / path.name)
        for run in self.runs.values():
            with replacing_ours(run.root / "config.yaml") as draft:
                write_text(draft, yaml.safe_dump(run.settings, sort_keys=False, allow_unicode=True))
        write_json(self.root / PLAN, self.frozen | {"format_version": PLAN_FORMAT, "code": code.name})
        return code

    @classmethod
    def thaw(cls, root: Path) -> Self:
        try:
            return cls(root.absolute(), upgrade.plan(read_plan(root)))
        except (ValidationError, TypeError, KeyError) as error:
            raise UserError(f"{root / PLAN} is damaged ({type(error).__name__}). Delete it and relaunch.") from error

    @classmethod
    def of(cls, root: Path, jobs: Mapping[str, JobSettings], contents: Contents | None = None) -> Self:
        """With the keys of today's code. Files count as they are now, unless `contents` knows them."""
        before = cls.thaw(root).frozen if _is_run(root) else {}
        contents, variants, first_format = dict(contents or {}), {}, before.get("first_format", PLAN_FORMAT)
        published = set(before.get("published", []))
        for label, job in jobs.items():
            planned = []
            for name, stage in stages(job).items():
                key = stage.key(contents)
                earlier_key = upgrade.earlier_key(job, name, key, contents) if first_format < PLAN_FORMAT else None
                about = stage.needs, stage.publishes, stage.parallel, stage.batch_size, stage.uses_device
                planned.append(asdict(PlannedStage(name, key, *about, earlier_key, stage.watches)))
                published |= set(stage.publishes)
            settings = sorted(job.model_dump(mode="json").items(), key=lambda item: item[0] in Execution.model_fields)
            variants[label] = {"settings": dict(settings), "stages": planned}
        frozen = {"first_format": first_format, "published": sorted(published), "contents": contents}
        return cls(root, frozen | {"variants": variants})
