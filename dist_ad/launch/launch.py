"""`dist-ad launch`: check everything that can be checked, then run what is not finished."""

from collections.abc import Sequence

from dist_ad.config.load import load_job
from dist_ad.launch.local import run_locally
from dist_ad.launch.plan import freeze
from dist_ad.launch.run_folder import RunFolder
from dist_ad.pet.job import stages


def _print_plan(run: RunFolder) -> None:
    print(f"Run folder: {run.root}")
    for stage in run.stages.values():
        after = f"after {', '.join(stage.parents)}" if stage.parents else ""
        print(f"  {stage.name:<10} {'finished' if run.is_done(stage) else 'to do':<9} {after}".rstrip())


def launch(job: str, overrides: Sequence[str], dry_run: bool = False) -> int:
    settings = load_job(job, overrides)
    run = RunFolder(settings, stages(settings))
    if dry_run:
        _print_plan(run)
        return 0
    for stage in run.stages.values():
        if stage.check and not run.is_done(stage):
            stage.check()
    with run.locked():
        status = run_locally(run, freeze(run))
    if status == 0:
        print(f"Model:  {run.root / 'model'}\nReport: {run.root / 'report.html'}")
    return status
