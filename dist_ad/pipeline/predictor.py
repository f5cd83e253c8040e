"""A detector's networks, and the way from a scan through them to a prediction."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import PositiveFloat
from torch import nn

from dist_ad.config.execution import Runtime
from dist_ad.config.section import NOT_IN_KEY, Section
from dist_ad.data.case import AnyScan
from dist_ad.distributed.world import ALONE, World
from dist_ad.errors import UserError
from dist_ad.evaluation.competence import Readings
from dist_ad.networks.runtime import PLAIN, Device
from dist_ad.pipeline.modality import Prediction


class Options(Section):
    """What `dist-ad detect` lets a user change. Each starts from the model's value of the same name."""

    threshold: PositiveFloat
    runtime: Annotated[Runtime, NOT_IN_KEY] = Runtime()


class Predictor[S: AnyScan, View, Output, P: Prediction](nn.Module, ABC):
    """Each network is an attribute, named after the stage that makes its weights.

    Scoring has three steps, so that the first and the last can run in threads around one batch on the device.
    """

    Options: ClassVar[type[Options]]
    batch_size: ClassVar[int] = 1
    #: Whether the ranks of `team` can divide the work on one scan.
    divides_a_scan: ClassVar[bool] = False
    device: Device = PLAIN
    team: World = ALONE

    def configure(self, options: Any) -> None:
        """Take up the options other than thresholds."""

    def ready(self, device: Device, team: World = ALONE, cache: Path | None = None) -> Self:
        """For scoring alone. `cache` is a folder in which to keep work for a study's other variants."""
        self.device, self.team = device, team
        return device.prepare(self).eval()

    @abstractmethod
    def view(self, scan: S) -> View: ...

    @abstractmethod
    def infer(self, views: Sequence[View]) -> Sequence[Output]: ...

    @abstractmethod
    def conclude(self, scan: S, view: View, output: Output) -> P: ...

    def inspect(self, scan: S, view: View) -> Readings:
        """For the modality's checks. It needs no trained network, so training scans are inspected too."""
        return {}

    def part_to_score(self, scan: S) -> S:
        """The scan without whatever surrounds it. The three steps see only this."""
        return scan

    def on_whole_scan(self, scan: S, part: S, prediction: P) -> P:
        return prediction

    def prepared(self, scan: S) -> tuple[S, View]:
        return (part := self.part_to_score(scan)), self.view(part)

    def checked(self, scan: S, part: S, view: View, output: Output) -> P:
        prediction = self.conclude(part, view, output)
        if prediction.map.shape != part.image.shape:
            raise UserError(f"The detector gave a map of {prediction.map.shape} for a scan of {part.image.shape}.")
        extremes = prediction.score, prediction.map.min(), prediction.map.max()
        if not all(map(math.isfinite, extremes)):
            raise UserError("The model gave a score that is not finite. Try runtime.precision=fp32.")
        if min(extremes) < 0:
            raise UserError("The detector gave a negative score. Scores and maps must count up from 0.")
        readings = prediction.readings or self.inspect(part, view)
        return self.on_whole_scan(scan, part, replace(prediction, score=float(prediction.score), readings=readings))

    @torch.no_grad()
    def predict(self, scan: S) -> P:
        part, view = self.prepared(scan)
        return self.checked(scan, part, view, self.infer([view])[0])


AnyPredictor = Predictor[Any, Any, Any, Any]
