"""The stage that brings B-scans into the form that a detector's networks see, and the base of a training on them."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from dist_ad.pipeline.job import LISTINGS
from dist_ad.stage import Stage, StageContext
from dist_ad.train.stage import TrainingStage

if TYPE_CHECKING:
    from dist_ad.oct.scan import Arrays, BScan
    from dist_ad.train.task import Samples


class Resample(Stage):
    name, needs, parallel = "resample", LISTINGS, True

    @abstractmethod
    def view(self, scan: "BScan") -> "Arrays": ...

    def run(self, context: StageContext) -> None:
        from dist_ad.oct.samples import write_views

        write_views(self.view, context)


class SquareViews(Resample):
    side: int

    def view(self, scan: "BScan") -> "Arrays":
        from dist_ad.oct.anatomy.roi import square_view

        return square_view(scan, self.side)


class OctTraining(TrainingStage):
    """A batch holds each array of the views as (sample, 1, row, column)."""

    @property
    def needs(self) -> tuple[str, ...]:
        return "resample/train", "resample/val"

    def samples(self, context: StageContext, split: str) -> "Samples":
        from dist_ad.oct.samples import Views

        return Views(context.inputs[f"resample/{split}"])
