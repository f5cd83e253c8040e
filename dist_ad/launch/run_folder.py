"""Where a run keeps each stage's work, and how it knows what is finished.

A stage's folder is named by a digest of its key and of the content of its inputs. So changed settings never
meet stale work, tokens never meet another codebook, and going back to earlier settings finds the earlier work.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dist_ad.config.execution import Execution
from dist_ad.config.layers import build, flatten
from dist_ad.errors import UserError
from dist_ad.files import digest, digest_path, read_json, remove, remove_drafts, replacing, write_json
from dist_ad.keeping import OUTDATED, free_name, keep_users_work
from dist_ad.pipeline import registry
from dist_ad.pipeline.detector import JobSettings
from dist_ad.pipeline.job import stages
from dist_ad.stage import Contents, Stage, StageContext

DONE = "done.json"
#: A study's page, and its numbers.
COMPARISON = ("comparison.html", "comparison.csv")
#: Large outputs appear in the run folder as links; the others as copies, which can be moved elsewhere.
LINKED = ("detections",)


def _link(link: Path, target: Path) -> None:
    # As in a copy of the run that followed its links.
    if not link.is_symlink():
        set_aside(link)
    with replacing(link) as draft:
        draft.symlink_to(os.path.relpath(target, link.parent))


def set_aside(result: Path) -> None:
    """Not deleted: it may be the only copy, if stages/ has been cleared."""
    if result.is_symlink():
        result.unlink()
    elif result.exists():
        kept = result.parent / "earlier" / f"{(content := digest_path(result))[:8]}-{result.name}"
        is_there = kept.exists() and digest_path(kept) == content
        remove(result) if is_there else result.rename(free_name(kept.parent, kept.name))


@dataclass(frozen=True)
class PlannedStage:
    """A stage as a plan records it. That is all it takes to follow a run, without its detector's code."""

    name: str
    key: Any
    needs: Sequence[str]
    publishes: Sequence[str]
    parallel: bool
    batch_size: int | None
    uses_device: bool = False
    #: In a run that an earlier release began, the key under which that may have kept this very work.
    earlier_key: Any = None
    watches: Sequence[str] = ()

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(need.partition("/")[0] for need in self.needs))


class RunFolder:
    def __init__(self, root: Path, shared: Path, variant: Mapping[str, Any], contents: Contents) -> None:
        """`root` gets the results. `shared` holds the stages' work, for all the variants of a study."""
        self.root, self.shared, self.settings, self.contents = root, shared, variant["settings"], contents
        self.execution = Execution(**{key: self.settings[key] for key in Execution.model_fields})
        self.stages = {stage["name"]: PlannedStage(**stage) for stage in variant["stages"]}
        self._finished: dict[str, tuple[Path, dict[str, str]]] = {}

    @cached_property
    def job(self) -> JobSettings:
        return build(registry.detector(self.settings["job"]).Job, flatten(self.settings))

    def work(self, stage: PlannedStage) -> Stage:
        return stages(self.job)[stage.name]

    def _inputs(self, stage: PlannedStage) -> dict[str, str] | None:
        inputs = {}
        for need in stage.needs:
            parent, _, entry = need.partition("/")
            if not self.is_done(self.stages[parent]):
                return None
            if entry not in (outputs := self._finished[parent][1]):
                raise UserError(f"{stage.name} needs '{need}', and {parent} has only made: {', '.join(outputs)}.")
            inputs[need] = outputs[entry]
        return inputs

    def folder(self, stage: PlannedStage) -> Path | None:
        """None while an input is still to be made."""
        if (inputs := self._inputs(stage)) is None:
            return None
        keys = stage.key, stage.earlier_key
        own, earlier = (self.shared / "stages" / f"{stage.name}-{digest([key, inputs])[:12]}" for key in keys)
        return earlier if earlier.is_dir() else own

    def is_done(self, stage: PlannedStage) -> bool:
        if stage.name not in self._finished and (folder := self.folder(stage)) and (folder / DONE).is_file():
            record = read_json(folder / DONE)
            if all((folder / entry).exists() for entry in record["outputs"]):
                self._finished[stage.name] = folder, record["outputs"]
        return stage.name in self._finished

    def context(self, stage: PlannedStage) -> StageContext:
        if (out := self.folder(stage)) is None:
            raise UserError(f"{stage.name} cannot start: not all of {', '.join(stage.parents)} are finished.")
        inputs = {}
        for need in (*stage.needs, *stage.watches):
            parent, _, entry = need.partition("/")
            if self.is_done(self.stages[parent]) and entry in self._finished[parent][1]:
                inputs[need] = self._finished[parent][0] / entry
        checkpoints, tensorboard = (self.shared / kind / out.name for kind in ("checkpoints", "tensorboard"))
        folders = out, checkpoints, tensorboard, out.parent
        return StageContext(stage.name, self.execution, inputs, *folders, self.contents)

    def keep_edited_outputs(self, stage: PlannedStage) -> None:
        """A finished stage that has lost an output writes them all again. Results look after their own edits."""
        if (done := self.context(stage).out / DONE).is_file():
            for name, content in read_json(done)["outputs"].items():
                path = done.with_name(name)
                if name not in LINKED and path.exists() and not path.is_symlink() and digest_path(path) != content:
                    keep_users_work(path)

    def finish(self, stage: PlannedStage, seconds: float) -> None:
        out = self.context(stage).out
        remove_drafts(out)
        # What a link leads to is not this stage's work; only its presence is checked.
        made = (path for path in out.iterdir() if path.name not in (DONE, OUTDATED))
        outputs = {path.name: "link" if path.is_symlink() else digest_path(path) for path in made}
        record = {"key": stage.key, "inputs": self._inputs(stage), "outputs": outputs, "seconds": seconds}
        write_json(out / DONE, record)

    def publish(self, stage: PlannedStage) -> None:
        context = self.context(stage)
        if self.root != self.shared and context.tensorboard.exists():
            _link(self.root / "tensorboard" / stage.name, context.tensorboard)
        for name in stage.publishes:
            source, target = context.out / name, self.root / name
            if name in LINKED:
                _link(target, source)
            elif not target.exists() or digest_path(target) != digest_path(source):
                set_aside(target)
                with replacing(target) as draft:
                    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, draft)

    def withdraw(self, stage: PlannedStage) -> None:
        """Take away results of other settings, so that nobody mistakes them for this launch's."""
        for name in stage.publishes:
            set_aside(self.root / name)

    def claim(self) -> None:
        """Make the folder a run, unless that would overwrite someone's files."""
        if not (self.shared / "stages").is_dir():
            published = [name for stage in self.stages.values() for name in stage.publishes]
            for name in ("config.yaml", "plan.json", "status", "sweep", *COMPARISON, *published):
                if (self.shared / name).exists():
                    raise UserError(f"run_dir: {self.shared} is not a run, and its '{name}' would be lost.")
        (self.shared / "stages").mkdir(parents=True, exist_ok=True)
