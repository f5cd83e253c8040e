"""The end of every job's evaluate stage."""

import logging
from collections.abc import Mapping
from typing import Any

from dist_ad.config.common import origin_of
from dist_ad.distributed import world
from dist_ad.evaluation.metrics import summary
from dist_ad.files import read_json, write_json
from dist_ad.stage import StageContext
from dist_ad.train.board import Board

log = logging.getLogger(__name__)


def publish_metrics(context: StageContext[Any], metrics: dict[str, Any], titles: Mapping[str, str]) -> None:
    split, data = read_json(context.tested)["split"], context.settings.data
    origin = (
        f"the external scans of {origin_of(data.external)}" if data.external else f"the {split} split of {data.origin}"
    )
    write_json(context.out / "metrics.json", {"data": origin} | metrics)
    for title, value in summary(metrics, titles).items():
        log.info(f"evaluate: {value}  {title}")
    with Board(context.tensorboard, world.current()) as board:
        board.write(0, {f"{split}/{key}": metrics[key] for key in titles if metrics[key] is not None})
