"""The `dist-ad` command. Each subcommand imports what it needs when it runs, so that start-up stays quick."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dist_ad.errors import UserError, exit_with_message, raise_for_failed_cases
from dist_ad.progress import start_logging

app = typer.Typer(
    help="Find disease in medical scans without lesion labels. Research software, not a medical device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Source = Annotated[Path, typer.Argument(metavar="SRC", help="A folder of NIfTI or DICOM studies, or a store.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Detections = Annotated[Path, typer.Argument(metavar="OUT", help="The folder that 'detect' wrote.")]


class Modality(StrEnum):
    pet = "pet"


@app.command()
def launch(
    job: Annotated[str, typer.Argument(help="A job file, or the name of a built-in job.")],
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and any sbatch scripts, and run nothing.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="On SLURM, return only when the run has ended.")] = False,
) -> None:
    """Run every stage of a job that is not finished."""
    from dist_ad.launch.launch import launch

    raise typer.Exit(launch(job, overrides or [], dry_run, wait))


@app.command()
def demo(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[pet] [KEY=VALUE]...")] = None,
) -> None:
    """Run the PET job on built-in phantoms, in minutes and with no download."""
    overrides = [argument for argument in arguments or [] if argument != Modality.pet]
    launch("pet_performer", ["size=demo", "data.source=phantoms", "cluster=local", "run_dir=runs/demo", *overrides])


@app.command()
def status(run: Run) -> None:
    """Show each stage's state, step and time left, and the cause of any failure."""
    from dist_ad.launch.status import status, table

    print(table(status(run)))


@app.command()
def cancel(run: Run) -> None:
    """End all of a run's jobs. Training saves first, and a new launch carries on from there."""
    from dist_ad.launch.status import cancel

    print("Cancelled." if cancel(run) else "Nothing of this run is running or queued.")


@app.command()
def aggregate(
    run: Run,
    model: Annotated[Path, typer.Argument(help="The model folder to write.")],
    average: Annotated[int, typer.Option(min=1, metavar="K", help="Average the Performer's last K checkpoints.")] = 1,
) -> None:
    """Make a model from a run's checkpoints. New weights get a new threshold from the validation scans."""
    from dist_ad.launch.aggregate import aggregate

    aggregate(run, model, average)
    print(f"Model: {model}")


@app.command()
def shard(
    modality: Modality,
    source: Source,
    store: Annotated[Path, typer.Argument(help="The Zarr store to make, or to add to.")],
    workers: Annotated[int | None, typer.Option(min=1, help="Scans to convert at once.")] = None,
) -> None:
    """Convert scans into a store."""
    from dist_ad.pet.store import find_studies, shard

    studies = find_studies(source)
    raise_for_failed_cases(shard(studies, store, workers))
    print(f"{len(studies)} case(s) are in {store}")


@app.command()
def detect(
    model: Annotated[Path, typer.Argument(help="A run's 'model' folder.")],
    source: Source,
    out: Annotated[Path, typer.Argument(help="The folder for the results.")],
    overrides: Overrides = None,
) -> None:
    """Write each scan's anomaly map, mask and lesion table, and scores.csv.

    Under srun, torchrun or mpirun, the ranks divide the work.
    """
    from dist_ad.pet.store import find_studies

    studies = find_studies(source)

    from dist_ad.distributed.world import joined
    from dist_ad.pet.detect import detect

    device = "cpu" if "runtime.device=cpu" in (overrides or []) else "auto"
    with joined(out, device) as world:
        start_logging(quiet=not world.is_main)
        detect(model, studies, out, overrides or [])
        if world.is_main:
            print(f"Scores: {out / 'scores.csv'}")


@app.command()
def evaluate(out: Detections, source: Source) -> None:
    """Compare the results in OUT with the masks in SRC, and write OUT/metrics.json."""
    from dist_ad.files import write_json
    from dist_ad.pet.evaluate import evaluate, summary
    from dist_ad.pet.results import Results
    from dist_ad.pet.store import find_studies

    metrics = evaluate(Results(out), find_studies(source))
    if not summary(metrics):
        raise UserError(f"No scan in {source} has a mask (SEG.nii.gz), so there is nothing to compare with.")
    write_json(out / "metrics.json", {"data": str(source.absolute())} | metrics)
    for title, value in summary(metrics).items():
        print(f"{value}  {title}")


@app.command()
def report(out: Annotated[Path, typer.Argument(help="The folder that 'detect' wrote, or a run folder.")]) -> None:
    """Write OUT/report.html, with the figures of 'evaluate' if it has been run."""
    from dist_ad.files import read_json
    from dist_ad.pet.report import write_report
    from dist_ad.pet.results import Results

    results = Results(out / "detections" if (out / "plan.json").is_file() else out)
    metrics = read_json(out / "metrics.json") if (out / "metrics.json").is_file() else {}
    write_report(out / "report.html", results, metrics)
    print(f"Report: {out / 'report.html'}")


@app.command()
def bench(
    overrides: Overrides = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the figures to this file.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Time this work alone: score or performer_step.")] = None,
    fast_transformers: Annotated[
        Path | None,
        typer.Option(help="The unpacked source of pytorch-fast-transformers, for the peer's native kernel."),
    ] = None,
) -> None:
    """Time scoring and the Performer step beside MONAI and performer-pytorch."""
    from dist_ad.bench.run import bench
    from dist_ad.files import write_json

    rows = bench(only or [], overrides or [], fast_transformers)
    if json:
        write_json(json, rows)


def main(*command: str) -> None:
    """`command` goes before the user's arguments; the scripts in tools/ and shards/ use it."""
    start_logging()
    with exit_with_message():
        app([*command, *sys.argv[1:]], prog_name="dist-ad")
