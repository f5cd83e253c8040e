"""The `dist-ad` command. Each subcommand imports what it needs when it runs, so that start-up stays quick."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dist_ad import __version__
from dist_ad.errors import UserError, exit_with_message, list_cases, raise_for_failed_cases
from dist_ad.files import read_json, write_json
from dist_ad.keeping import replacing_ours
from dist_ad.pipeline import registry
from dist_ad.progress import start_logging

if TYPE_CHECKING:
    from dist_ad.pipeline.modality import AnyModality

app = typer.Typer(
    help="Find disease in medical scans without lesion labels. Research software, not a medical device.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Source = Annotated[Path, typer.Argument(metavar="SRC", help="A folder of scans, a manifest or a store.")]
ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A run's 'model' folder.")]
NewModel = Annotated[Path, typer.Argument(help="The model folder to write.")]
Out = Annotated[Path, typer.Argument(help="The folder to write into.")]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Scans to convert at once.")]
Detections = Annotated[Path, typer.Argument(metavar="OUT", help="The folder that 'detect' wrote.")]


ModalityName = StrEnum("ModalityName", list(registry.MODALITIES))  # type: ignore[misc]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"dist-ad {__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")]


@app.callback()
def _options(_: Version = False) -> None:
    pass


def _modality_of(results: Path) -> "AnyModality":
    from dist_ad.pipeline.results import read_recipe

    return registry.modality(read_recipe(results)["model"]["modality"])


@contextmanager
def _on_all_ranks(meeting_folder: Path, overrides: Sequence[str]) -> Iterator[bool]:
    """Yields whether this is the rank that speaks."""
    from dist_ad.config.layers import runtime_of
    from dist_ad.distributed.world import joined

    with joined(meeting_folder, runtime_of(overrides).device) as world:
        start_logging(quiet=not world.is_main)
        yield world.is_main


@app.command()
def launch(
    job: Annotated[str, typer.Argument(help="A job file, or the name of a built-in job.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan and any sbatch scripts.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="On SLURM, return only when the run has ended.")] = False,
) -> None:
    """Run every stage of a job that is not finished."""
    from dist_ad.launch.launch import launch

    raise typer.Exit(launch(job, overrides or [], dry_run, wait))


@app.command()
def demo(
    arguments: Annotated[list[str] | None, typer.Argument(metavar=f"[{'|'.join(ModalityName)}] [KEY=VALUE]...")] = None,
) -> None:
    """Run a modality's job on built-in phantoms, in minutes and with no download."""
    overrides = arguments or []
    named = [overrides.pop(0).lower()] if overrides and overrides[0].lower() in registry.MODALITIES else []
    job, run = registry.modality(*named).demo
    launch(job, ["size=demo", "data.source=phantoms", "cluster=local", f"run_dir={run}", *overrides])


@app.command()
def init(folder: Annotated[Path, typer.Argument(help="Where to put 'jobs' and 'configs'.")] = Path()) -> None:
    """Copy the built-in jobs and configs for editing. Files that are there stay as they are."""
    from dist_ad.launch.jobs import init

    written, kept = init(folder)
    for path in kept:
        print(f"Kept {path}, which differs from ours.")
    print(f"Wrote {written} file(s) into {folder / 'jobs'} and {folder / 'configs'}")


@app.command()
def fetch(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Such as vgg16.tv_in1k.")] = None,
    to: Annotated[Path | None, typer.Option(file_okay=False, help="Also copy them into this folder.")] = None,
) -> None:
    """Download the pretrained weights that the built-in jobs use.

    For a cluster with no network, run it elsewhere with --to, copy that folder, and set DIST_AD_WEIGHTS to the copy.
    """
    from dist_ad.train.pretrained import fetch

    for path in fetch(names or [], to):
        print(path)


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
    model: NewModel,
    average: Annotated[int, typer.Option(min=1, metavar="K", help="Average the last K checkpoints.")] = 1,
) -> None:
    """Make a model from a run's checkpoints. New weights get a new threshold from the validation scans."""
    from dist_ad.launch.aggregate import aggregate

    aggregate(run, model, average)
    print(f"Model: {model}")


@app.command()
def shard(
    modality: ModalityName,
    source: Source,
    store: Annotated[Path, typer.Argument(help="The store to make, or to add to.")],
    workers: Workers = None,
    part: Annotated[str, typer.Option(help="Do one part of the work, such as 3/8, or 'slurm' in a job array.")] = "1/1",
) -> None:
    """Convert scans into a store."""
    from dist_ad.data.ledger import Part
    from dist_ad.pipeline.shard import find_cases, shard

    own, kind = Part.parse(part), registry.modality(modality)
    failures = shard(kind, source, find_cases(kind, source, part=own), store, workers, own)
    print(f"Quality page: {store / 'quality.html'}")
    raise_for_failed_cases(failures)
    count = len(kind.store(store).names())
    print(f"{count} case(s) are in {store}" if own.count == 1 else f"Part {own.index + 1} of {own.count} is done.")


@app.command()
def manifest(
    modality: ModalityName,
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A folder of scans, or a manifest.")],
    table: Annotated[Path, typer.Argument(dir_okay=False, help="The CSV file to write.")],
) -> None:
    """Write what is understood of SRC as a manifest, to correct and to give in its place."""
    from dist_ad.pipeline.shard import survey

    if table.suffix.lower() != ".csv":
        raise UserError(f"{table} must end in .csv.")
    kind = registry.modality(modality)
    if unused := survey(kind, source).write_manifest(table, ("image", "mask", *kind.columns.paths)):
        print(f"Unused files: {unused}")
    print(f"Manifest: {table}")


@app.command()
def verify(store: Annotated[Path, typer.Argument(help="A store that 'shard' made.")]) -> None:
    """Read every case of a store, and name any that is damaged or missing."""
    from dist_ad.data.ledger import Ledger
    from dist_ad.pipeline.shard import verify

    count, faults = verify(registry.modality_of_store(store), store)
    if refused := Ledger(store).refused():
        print(f"{len(refused)} case(s) were refused at sharding.\n{list_cases(refused)}")
    if faults:
        raise UserError(f"{len(faults)} case(s) are damaged or missing.\n{list_cases(faults)}")
    print(f"All {count} case(s) are whole.")


@app.command()
def convert(source: Source, out: Out, workers: Workers = None) -> None:
    """Write each 3D scan as OUT/<case>/{SUV,CT,SEG}.nii.gz, every image on its own grid."""
    print(f"{registry.modality().convert(source, out, workers)} case(s) are in {out}")


@app.command()
def detect(model: ModelFolder, source: Source, out: Out, overrides: Overrides = None) -> None:
    """Write each scan's anomaly map and mask, and scores.csv. Under srun, torchrun or mpirun, ranks divide the work."""
    from dist_ad.distributed.launchers import is_later_rank
    from dist_ad.pipeline.description import detector_of, read_description
    from dist_ad.pipeline.shard import find_cases

    start_logging(quiet=is_later_rank())
    cases = find_cases(detector_of(read_description(model), model).modality, source, needs_labels=False)
    with _on_all_ranks(out, overrides or []) as speaks:
        from dist_ad.pipeline.detect import detect
        from dist_ad.pipeline.model import Model

        failures, counts = detect(Model(model, overrides or []), cases, out)
        if speaks:
            print(f"Scores: {out / 'scores.csv'} ({counts})")
        raise_for_failed_cases(failures)


@app.command()
def calibrate(model: ModelFolder, source: Source, new_model: NewModel, overrides: Overrides = None) -> None:
    """Set a model's thresholds anew on another site's scans, without training. Normal scans are enough."""
    from dist_ad.pipeline.calibrate import recalibrate

    with _on_all_ranks(new_model.absolute().parent, overrides or []) as speaks:
        recalibrate(model, source, new_model, overrides or [])
        if speaks:
            print(f"Model: {new_model}")


@app.command()
def evaluate(out: Detections, source: Source) -> None:
    """Compare the results in OUT with the labels and masks in SRC, and write OUT/metrics.json."""
    from dist_ad.evaluation.metrics import summary
    from dist_ad.pipeline.evaluate import evaluate
    from dist_ad.pipeline.shard import find_cases

    results = (modality := _modality_of(out)).results(out)
    metrics = evaluate(modality, results, find_cases(modality, source))
    if not (figures := summary(metrics, results.judge().titles)):
        raise UserError(f"No scan in {source} has a mask or a class, so there is nothing to compare with.")
    with replacing_ours(out / "metrics.json") as draft:
        write_json(draft, {"data": str(source.absolute()), "results": results.digest()} | metrics)
    for title, value in figures.items():
        print(f"{value}  {title}")


@app.command()
def report(out: Annotated[Path, typer.Argument(help="The folder that 'detect' wrote, or a run folder.")]) -> None:
    """Write OUT/report.html, with the figures of 'evaluate' if it has been run."""
    from dist_ad.pipeline.report import write_report
    from dist_ad.pipeline.upgrade import PLAN, read_plan

    folder = out / "detections" if (out / PLAN).is_file() and read_plan(out) else out
    results = (modality := _modality_of(folder)).results(folder)
    metrics = read_json(out / "metrics.json") if (out / "metrics.json").is_file() else {}
    if "results" in metrics and metrics["results"] != results.digest():
        print("The results have changed since 'evaluate', so its figures are left out. Run it again.", file=sys.stderr)
        metrics = {}
    if any("edited" in record for record in results.all()):
        results.write_tables([], {}, [])
    with replacing_ours(out / "report.html") as draft:
        write_report(draft, modality, results, metrics)
    print(f"Report: {out / 'report.html'}")


@app.command()
def export(out: Detections, source: Source, dest: Out) -> None:
    """Write each 3D mask as a DICOM SEG on its series in SRC. These files carry the patient's identity."""
    print(f"{_modality_of(out).export(out, source, dest)} DICOM SEG file(s) are in {dest}")


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, studies, or evaluated results.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The page, with a CSV beside.")] = Path("comparison.html"),
) -> None:
    """Put runs side by side, with intervals over patients, paired tests and curves."""
    from dist_ad.comparison.page import compare

    print(f"{compare(runs, out)}\nComparison: {out}")


@app.command()
def bench(
    overrides: Overrides = None,
    json: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the figures to this file.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Time this work alone, by its name in the JSON.")] = None,
    fast_transformers: Annotated[Path | None, typer.Option(help="Its source, for the peer's native kernel.")] = None,
    growth: Annotated[bool, typer.Option("--growth", help="Time ten times the tokens and samples instead.")] = False,
) -> None:
    """Time the code that jobs run, beside its peers."""
    from dist_ad.bench import run

    rows = []
    for row in run.growth(overrides or []) if growth else run.bench(only or [], overrides or [], fast_transformers):
        rows.append(row)
        if json:
            with replacing_ours(json) as draft:
                write_json(draft, rows)
    run.print_table(rows)


def main(*command: str) -> None:
    """`command` goes before the user's arguments; the scripts in tools/ and shards/ use it."""
    start_logging()
    with exit_with_message():
        app([*command, *sys.argv[1:]], prog_name="dist-ad")
