"""Where a run keeps each stage's work, and how it knows what is finished.

A stage's folder is named by a digest of its settings and of the content of its inputs. So changed settings never
meet stale work, tokens never meet another codebook, and going back to earlier settings finds the earlier work.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dist_ad.config.common import JobSettings
from dist_ad.errors import UserError
from dist_ad.files import digest, digest_path, read_json, remove, remove_drafts, replacing, write_json
from dist_ad.stage import Stage, StageContext

DONE = "done.json"
#: A study's page, and its numbers.
COMPARISON = ("comparison.html", "comparison.csv")
#: Large outputs appear in the run folder as links; the others as copies, which can be moved elsewhere.
LINKED = ("detections",)


def _link(link: Path, target: Path) -> None:
    with replacing(link) as draft:
        draft.symlink_to(os.path.relpath(target, link.parent))


def set_aside(result: Path) -> None:
    """Not deleted: it may be the only copy, if stages/ has been cleared."""
    if result.is_symlink():
        result.unlink()
    elif result.exists():
        kept = result.parent / "earlier" / f"{digest_path(result)[:8]}-{result.name}"
        kept.parent.mkdir(exist_ok=True)
        remove(result) if kept.exists() else result.rename(kept)


class RunFolder:
    def __init__(self, root: Path, shared: Path, settings: JobSettings, stages: Sequence[Stage]) -> None:
        """`root` gets the results. `shared` holds the stages' work, for all the variants of a sweep."""
        self.root, self.shared, self.settings = root, shared, settings
        self.stages = {stage.name: stage for stage in stages}
        self._finished: dict[str, tuple[Path, dict[str, str]]] = {}

    def _inputs(self, stage: Stage) -> dict[str, str] | None:
        inputs = {}
        for need in stage.needs:
            parent, _, entry = need.partition("/")
            if not self.is_done(self.stages[parent]):
                return None
            inputs[need] = self._finished[parent][1][entry]
        return inputs

    def folder(self, stage: Stage) -> Path | None:
        """None while an input is still to be made."""
        if (inputs := self._inputs(stage)) is None:
            return None
        return self.shared / "stages" / f"{stage.name}-{digest([stage.settings, inputs])[:12]}"

    def is_done(self, stage: Stage) -> bool:
        if stage.name not in self._finished and (folder := self.folder(stage)) and (folder / DONE).is_file():
            record = read_json(folder / DONE)
            if all((folder / entry).exists() for entry in record["outputs"]):
                self._finished[stage.name] = folder, record["outputs"]
        return stage.name in self._finished

    def context(self, stage: Stage) -> StageContext[Any]:
        if (out := self.folder(stage)) is None:
            raise UserError(f"{stage.name} cannot start: not all of {', '.join(stage.parents)} are finished.")
        inputs = {need: self._finished[need.split("/")[0]][0] / need.split("/")[1] for need in stage.needs}
        checkpoints, tensorboard = (self.shared / kind / out.name for kind in ("checkpoints", "tensorboard"))
        return StageContext(
            stage.name, self.settings, inputs, out, checkpoints, tensorboard, out.parent, stage.settings
        )

    def finish(self, stage: Stage, seconds: float) -> None:
        out = self.context(stage).out
        remove_drafts(out)
        # What a link leads to is not this stage's work; only its presence is checked.
        outputs = {p.name: "link" if p.is_symlink() else digest_path(p) for p in out.iterdir() if p.name != DONE}
        record = {"settings": stage.settings, "inputs": self._inputs(stage), "outputs": outputs, "seconds": seconds}
        write_json(out / DONE, record)

    def publish(self, stage: Stage) -> None:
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

    def withdraw(self, stage: Stage) -> None:
        """Take away results of other settings, so that nobody mistakes them for this launch's."""
        for name in stage.publishes:
            set_aside(self.root / name)

    def claim(self) -> None:
        """Make the folder a run, unless that would overwrite someone's files."""
        if not (self.shared / "stages").is_dir():
            published = [name for stage in self.stages.values() for name in stage.publishes]
            for name in (
                "config.yaml",
                "plan.json",
                "status",
                "sweep",
                *COMPARISON,
                "embedding.json",
                *published,
            ):
                if (self.shared / name).exists():
                    raise UserError(
                        f"run_dir: {self.shared} is not a run, and its '{name}' would be lost. Give another."
                    )
        (self.shared / "stages").mkdir(parents=True, exist_ok=True)
