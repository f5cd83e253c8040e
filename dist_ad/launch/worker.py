"""One rank of a run: `python -m dist_ad.launch.worker RUN`. It does the stages that are not finished."""

import logging
import os
import pkgutil
import sys
import threading
import time
from pathlib import Path

from dist_ad.distributed import stop
from dist_ad.errors import exit_with_message
from dist_ad.launch.plan import thaw
from dist_ad.launch.run_folder import RunFolder
from dist_ad.progress import start_logging

log = logging.getLogger("dist_ad.launch.worker")


def run_stages(run: RunFolder) -> None:
    from dist_ad.distributed.world import joined

    with joined(run.settings.runtime.device) as world:
        for stage in stop.between(run.stages.values()):
            if all(world.gather(run.is_done(stage))):
                log.info(f"{stage.name}: already finished")
            else:
                context, started = run.context(stage), time.monotonic()
                context.out.mkdir(parents=True, exist_ok=True)
                if stage.parallel or world.is_main:
                    pkgutil.resolve_name(stage.function)(context)
                world.barrier()
                if world.is_main:
                    run.finish(stage, seconds := round(time.monotonic() - started, 1))
                    log.info(f"{stage.name}: finished in {seconds:.0f} s")
            if world.is_main:
                run.publish(stage)
            world.barrier()


def _end_with_launcher() -> None:
    """The launcher holds the other end of standard input, and the run's lock. Nothing may write without that."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    stop.listen()
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    root, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    start_logging(root / "logs" / f"rank{rank}.log", quiet=rank > 0)
    with exit_with_message():
        run_stages(thaw(root))


if __name__ == "__main__":
    main()
