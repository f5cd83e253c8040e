"""`dist-ad init`: the jobs and configs, copied for editing."""

import shutil
from pathlib import Path

from dist_ad.files import replacing
from dist_ad.launch.jobs import bundled


def init(folder: Path) -> tuple[int, list[Path]]:
    """Returns how many files it wrote, and those that it left because they differ."""
    written, kept = 0, []
    for name in ("jobs", "configs"):
        for file in sorted(bundled(name).rglob("*.yaml")):
            if not (target := folder / name / file.relative_to(bundled(name))).exists():
                with replacing(target) as draft:
                    shutil.copyfile(file, draft)
                written += 1
            elif target.read_bytes() != file.read_bytes():
                kept.append(target)
    return written, kept
