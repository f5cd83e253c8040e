"""What a launch freezes for its workers: the settings, the stage graph and a copy of the code."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

import yaml

from dist_ad.config.load import PACKAGE, bundled
from dist_ad.config.pet import PetJob
from dist_ad.errors import UserError
from dist_ad.files import digest_path, read_json, replacing, write_json, write_text
from dist_ad.launch.run_folder import RunFolder
from dist_ad.stage import Stage

PLAN = "plan.json"


def _snapshot_code(root: Path) -> Path:
    """Files are copied as they are on disk, committed or not, so that later edits cannot reach a running job."""
    folder = root / "code" / digest_path(PACKAGE)
    if not folder.is_dir():
        with replacing(folder) as draft:
            shutil.copytree(PACKAGE, draft / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
            for name in ("configs", "jobs"):
                shutil.copytree(bundled(name), draft / PACKAGE.name / name, dirs_exist_ok=True)
    return folder


def freeze(run: RunFolder) -> Path:
    """Returns the folder to import the code from."""
    code, settings = _snapshot_code(run.root), run.settings.model_dump(mode="json")
    stages = [asdict(replace(stage, check=None)) for stage in run.stages.values()]
    write_text(run.root / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    write_json(run.root / PLAN, {"code": code.name, "settings": settings, "stages": stages})
    return code


def thaw(root: Path) -> RunFolder:
    if not (root / PLAN).is_file():
        raise UserError(f"{root} is not a run folder: it has no {PLAN}.")
    plan = read_json(root / PLAN)
    settings = PetJob.model_validate(plan["settings"] | {"run_dir": str(root)})
    return RunFolder(settings, [Stage(**stage) for stage in plan["stages"]])
