"""One rank of a run. `python -m dist_ad.launch.worker RUN` does every unit of the plan that is not finished."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from filelock import FileLock

from dist_ad.distributed import stop
from dist_ad.errors import EXIT_INTERRUPTED, STOPPED, Interrupted, UserError, explain, log
from dist_ad.launch import compiled
from dist_ad.launch.plan import Plan, Unit
from dist_ad.launch.records import Records
from dist_ad.progress import Progress, start_logging

if TYPE_CHECKING:
    from dist_ad.distributed.world import World


def _agree_to_go_on(world: "World", stopping: bool) -> None:
    if any(world.gather(stopping)):
        raise Interrupted


def run_unit(unit: Unit, title: str, world: "World") -> None:
    run, stage = unit.runs[0], unit.stage
    _agree_to_go_on(world, stop.requested.is_set())
    context = run.context(stage)
    context.out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        if world.is_main:
            # Two variants can arrive at one folder, when their different settings gave the same inputs.
            held.enter_context(FileLock(context.out.with_name(f".{context.out.name}.lock")))
        if world.gather(world.is_main and unit.is_done)[0]:
            log.info(f"{title}: already finished")
        else:
            if world.is_main:
                run.keep_edited_outputs(stage)
            world.barrier()
            started, interrupted = time.monotonic(), False
            try:
                if stage.parallel or world.is_main:
                    with compiled.kept_in(run.shared / "compiled", context.out.name, writes=world.is_main):
                        run.work(stage).run(context)
            except Interrupted:
                interrupted = True
            _agree_to_go_on(world, interrupted)
            if world.is_main:
                run.finish(stage, seconds := round(time.monotonic() - started, 1))
                log.info(f"{title}: finished in {seconds:.0f} s")
    if world.is_main:
        unit.publish()
    world.barrier()


def _exit(status: int) -> NoReturn:
    """At once: a tidy exit would wait on threads and on ranks that may be gone."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def work(root: Path, units: Sequence[str] | None, on_stop: Callable[[bool], None] = lambda warned: None) -> None:
    """Returns once the units are finished, and otherwise ends the process. Rank 0 calls `on_stop` after a stop."""
    plan, records = Plan.thaw(root), Records(root)
    names, settings = list(units or plan.runnable(records.has_failed)), plan.execution
    name = names[0]
    start_logging()
    try:
        from dist_ad.distributed.world import joined

        with joined(records.folder, settings.runtime.device, settings.rank_timeout_minutes) as world:
            # On SLURM, what is printed is the job's log.
            start_logging(None if units else root / "logs" / f"rank{world.rank}.log", quiet=not world.is_main)
            try:
                for name in names:
                    if world.is_main:
                        records.failure_file(name).unlink(missing_ok=True)
                        Progress.report_to(records.progress_file(name))
                    run_unit(plan.units[name], plan.title(plan.units[name]), world)
                # A local launch does this itself.
                if units and world.is_main:
                    plan.compare_if_finished()
            except Interrupted:
                warned = any(world.gather(stop.warned.is_set()))
                log.info(STOPPED)
                if world.is_main:
                    on_stop(warned)
                world.barrier()
                _exit(EXIT_INTERRUPTED)
    except Exception as error:
        expected = isinstance(error, UserError | OSError | MemoryError)
        cause = explain(error) if expected else f"{type(error).__name__}: {error}"
        if "out of memory" in cause:
            cause += " Lower training.micro_batch_size, or set runtime.activation_checkpointing=true."
        if records.record_failure(name, cause) or not expected:
            log.error(f"{plan.title(plan.units[name])}: {cause}", exc_info=not expected)
        if stop.warned.is_set() and not expected and os.environ.get("RANK", "0") == "0":
            # The warning reaches helper processes too, such as the compiler's, and kills them.
            on_stop(True)
        _exit(1)


def _end_with_launcher() -> None:
    """The launcher holds the other end of standard input, and the run's lock. Nothing may write without that."""
    os.read(0, 1)
    _exit(1)


if __name__ == "__main__":
    stop.listen()
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    work(Path(sys.argv[1]), None)
