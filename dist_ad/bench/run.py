"""`dist-ad bench`: our code beside its peers, and at ten times the size."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from dist_ad.bench.contests import CONTESTS, GROWTH, Contest, Setting
from dist_ad.bench.measure import in_own_process
from dist_ad.config.layers import runtime_of
from dist_ad.errors import UserError, log
from dist_ad.launch.jobs import foreign_keys, load_job
from dist_ad.networks.runtime import Device
from dist_ad.pipeline import registry
from dist_ad.pipeline.detector import JobSettings

Row = dict[str, Any]
FUSED = "fused kernels and CUDA graphs"


def _job(contest: Contest, overrides: Sequence[str]) -> JobSettings:
    sizes = contest.on_a_cpu if Device.choose(runtime_of(overrides)).place.type == "cpu" else []
    foreign = foreign_keys(registry.detector(contest.job).Job)
    own = [override for override in overrides if override.partition("=")[0] not in foreign]
    return load_job(contest.job, [*contest.overrides, *sizes, *own])


def _seconds_of_each(title: str, settings: Iterable[Setting], job: JobSettings) -> dict[str, float]:
    seconds = {}
    for label, build, runtime in settings:
        try:
            found = in_own_process(build, job, runtime)
        except Exception as error:  # Too little memory or no compiler rules out one setting, not the run.
            log.warning(f"{title} ({label}) failed: {str(error).strip()[:200]}")
        else:
            seconds[label] = found.seconds
            log.info(f"{title} ({label}): {found.seconds:.3f} s, {found.peak_gib:.1f} GiB")
    return seconds


def _ours(name: str, job: JobSettings, with_floor: bool) -> Row:
    contest, device = CONTESTS[name], Device.choose(job.runtime)
    found = in_own_process(contest.ours, job, job.runtime, with_floor)
    log.info(f"{name}: ours ({device}): {found.seconds:.3f} s, {found.peak_gib:.1f} GiB")
    return {"name": name, "device": device.place.type, "peer_seconds": None} | vars(found)


def _compare(name: str, overrides: Sequence[str], kernel_source: Path | None) -> Row:
    contest = CONTESTS[name]
    job = _job(contest, overrides)
    row, peer = _ours(name, job, contest.has_floor), {}
    if row["device"] == "cuda" and contest.has_floor:
        runtime = job.runtime.model_copy(update={"kernels": "fused", "cuda_graphs": True})
        row["fused_seconds"] = _seconds_of_each(f"{name}: ours", [(FUSED, contest.ours, runtime)], job).get(FUSED)
    if contest.peer and not find_spec(contest.peer.package):
        log.warning(f"{contest.peer.package} is not installed, so {name} has no peer. Install the 'bench' extra.")
    elif contest.peer:
        peer = _seconds_of_each(
            f"{name}: {contest.peer.package}", contest.peer.settings(job.runtime, kernel_source), job
        )
    fastest = min(peer, key=peer.__getitem__, default=None)
    row |= {"peer_seconds": peer[fastest] if fastest else None, "peer_settings": fastest}
    return row | {"peer_shipped_seconds": peer.get("as shipped")}


def bench(names: Sequence[str], overrides: Sequence[str], kernel_source: Path | None) -> Iterator[Row]:
    if unknown := set(names) - set(CONTESTS):
        raise UserError(f"There is no benchmark '{unknown.pop()}'. Choose from: {', '.join(CONTESTS)}.")
    if kernel_source and not (kernel_source / "fast_transformers" / "causal_product").is_dir():
        raise UserError(f"{kernel_source} is not the unpacked source of pytorch-fast-transformers.")
    for name in names or [name for name, contest in CONTESTS.items() if contest.peer]:
        yield _compare(name, overrides, kernel_source)


def growth(overrides: Sequence[str]) -> Iterator[Row]:
    """Our code alone: pairs of rows, of which the second has ten times the tokens or the samples."""
    for name, sizes in GROWTH:
        for size in sizes:
            yield _ours(name, _job(CONTESTS[name], [*size.split(), *overrides]), with_floor=False)


def print_table(rows: Sequence[Row]) -> None:
    def text(pattern: str, value: float | None, divisor: float = 1) -> str:
        return pattern.format(value / divisor) if value else ""

    cells = [
        {
            "Work (random weights and inputs)": row["work"],
            "Ours": text("{:.3f} s", row["seconds"]),
            "Ours, fused": text("{:.3f} s", row.get("fused_seconds")),
            "Peak": text("{:.1f} GiB", row["peak_gib"]),
            "Fraction of floor": text("{:.0%}", row["floor_seconds"], row["seconds"]),
            "Peer as shipped": text("{:.3f} s", row.get("peer_shipped_seconds")),
            "Peer tuned": text("{:.3f} s", row["peer_seconds"]),
            "Ratio": text("{:.1f}x", row["peer_seconds"], row["seconds"]),
        }
        for row in rows
    ]
    table = Table(*(titles := [title for title in cells[0] if any(row[title] for row in cells)]))
    for row in cells:
        table.add_row(*(row[title] or "-" for title in titles))
    Console().print(table)
