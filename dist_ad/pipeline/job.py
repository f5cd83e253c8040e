"""A job's stages: the detector's own, between those that every job has. Building them imports no torch."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from dist_ad.config.data import PHANTOMS, Phantoms, origin_of
from dist_ad.config.section import Section
from dist_ad.data.listings import Listings
from dist_ad.data.splits import Cohort
from dist_ad.data.stamps import source_key
from dist_ad.errors import UserError, log, refuse_or_skip
from dist_ad.files import files_under, read_json, write_json
from dist_ad.imaging.archives import on_disk
from dist_ad.pipeline import registry, upgrade
from dist_ad.pipeline.detector import AnyDetector, JobSettings, ModelSettings
from dist_ad.pipeline.modality import AnyModality
from dist_ad.pipeline.shard import find_cases, listed, stored
from dist_ad.sources.manifest import is_manifest, read_manifest
from dist_ad.stage import WEIGHTS, Contents, Stage, StageContext

LISTINGS = TRAIN, VAL = "shard/train.json", "shard/val.json"
MODEL, DETECTIONS = "calibrate/model", "detect/detections"


@dataclass(frozen=True)
class Source:
    """A user's scans. Reading them all would take too long, so a key has their files' names, sizes and times."""

    setting: str
    path: Path
    modality: AnyModality

    def _files(self) -> list[Path]:
        if is_manifest(self.path):
            paths = {on_disk(path) for row in read_manifest(self.path, self.modality.columns) for path in row.paths()}
            return [self.path, *(file for path in paths for file in files_under(path))]
        if not self.path.is_dir():
            raise UserError(
                f"{self.setting}: there is no folder {self.path}. Set {self.setting}= to a folder of scans, a manifest "
                f"or a store, or to '{PHANTOMS}' for synthetic ones."
            )
        if not (files := files_under(self.path)):
            raise UserError(f"{self.setting}: {self.path} holds no files.")
        return files

    def as_key(self, contents: Contents) -> str:
        if str(self.path) not in contents:
            contents[str(self.path)] = source_key(chain.from_iterable(map(self.modality.files_of, self._files())))
        return contents[str(self.path)]


class WritePhantoms(Stage):
    name = "phantoms"
    modality: AnyModality
    phantoms: Phantoms

    def run(self, context: StageContext) -> None:
        self.modality.write_phantoms(context.out / "scans", self.phantoms, external=False)


class Shard(Stage):
    name = "shard"
    modality: AnyModality
    cohort: Cohort[Any]
    #: None takes the phantoms.
    source: Source | None

    @property
    def needs(self) -> tuple[str, ...]:
        return () if self.source else ("phantoms/scans",)

    def preview(self) -> None:
        if self.source:
            find_cases(self.modality, self.source.path)

    def check(self) -> None:
        """All that can be told from names and headers."""
        if self.source:
            Cohort(self.cohort.data).divide(self.cohort.sort_out(find_cases(self.modality, self.source.path))[0])

    def run(self, context: StageContext) -> None:
        source = self.source.path if self.source else context.inputs["phantoms/scans"]
        cases, refused, store = stored(self.modality, source, context.shared)
        names = [case.name for case in cases]
        earlier = upgrade.earlier_listings(context.shared, self.cohort.data, names, self.modality.store)
        Listings(context.out, store).write_splits(self.cohort, cases, refused, earlier)


class External(Stage):
    name, needs = "external", LISTINGS
    modality: AnyModality
    cohort: Cohort[Any]
    source: Source | None

    def run(self, context: StageContext) -> None:
        source = self.source.path if self.source else context.out / "scans"
        if not self.source:
            self.modality.write_phantoms(source, self.cohort.data.phantoms, external=True)
        cases, refused, store = stored(self.modality, source, context.shared)
        training, validation = (listed(self.modality, context.inputs[need]) for need in LISTINGS)
        cases, skipped = self.cohort.sort_out(cases, training)
        Listings(context.out, store).write_external(cases, skipped + refused, training + validation)


class _Assembling(Stage):
    detector: AnyDetector
    settings: ModelSettings
    weights: tuple[str, ...]


class Sample(_Assembling):
    """Scores the validation scans. It is apart from `calibrate`, so that a new rule costs no new scoring."""

    name, parallel = "sample", True
    skip_bad_cases: bool = field(compare=False)

    @property
    def needs(self) -> tuple[str, ...]:
        return VAL, *self.weights

    def run(self, context: StageContext) -> None:
        from dist_ad.pipeline.calibrate import sample
        from dist_ad.pipeline.model import assemble

        modality, predictor = self.detector.modality, assemble(self.detector, self.settings, context.inputs)
        cases = listed(modality, context.inputs[VAL])
        failures = sample(predictor, context.execution.runtime, cases, context.out / "predictions", context.shared)
        refuse_or_skip(failures, len(cases), self.skip_bad_cases or modality.calibrates_on_the_rest)


class Calibrate(_Assembling):
    name, publishes = "calibrate", ("model",)
    cohort: Cohort[Any]
    calibration: Section
    #: For the model's description: the scans' source, and the presets.
    origin: str
    presets: str

    @property
    def needs(self) -> tuple[str, ...]:
        return *LISTINGS, "sample/predictions", *self.weights

    def run(self, context: StageContext) -> None:
        from dist_ad.pipeline.calibrate import competence, thresholds
        from dist_ad.pipeline.model import assemble, save_model
        from dist_ad.train.board import Board

        modality, kept = self.detector.modality, context.inputs["sample/predictions"]
        training, cases = (listed(modality, context.inputs[need]) for need in LISTINGS)
        about = {"trained_on": f"{len(training)} scans from {self.origin}, at {self.presets}"}
        predictor, origin = assemble(self.detector, self.settings, context.inputs), f"the val split of {self.origin}"
        limits = competence(modality, predictor, training, cases, kept)
        with Board(context.tensorboard) as board:
            about |= thresholds(modality, cases, kept, self.calibration, self.settings, limits, origin, board)
        about |= self.cohort.describe(training)
        save_model(context.out / "model", self.detector, self.settings, predictor.state_dict(), about)


def _skipped(listing: Path) -> list[tuple[str, dict[str, Any]]]:
    return list(read_json(listing).get("skipped", {}).items())


class Detect(Stage):
    name, publishes, parallel = "detect", ("detections",), True
    detector: AnyDetector
    listing: str
    skip_bad_cases: bool = field(compare=False)

    @property
    def needs(self) -> tuple[str, ...]:
        return self.listing, MODEL

    def run(self, context: StageContext) -> None:
        from dist_ad.pipeline.detect import detect
        from dist_ad.pipeline.model import Model

        model = Model(context.inputs[MODEL], context.execution.runtime.as_overrides())
        cases = listed(self.detector.modality, listing := context.inputs[self.listing])
        skipped = [{"case": name, "source": own["source"], "reason": own["reason"]} for name, own in _skipped(listing)]
        failures, counts = detect(model, cases, context.out / "detections", context.shared, skipped)
        log.info(f"detect: {counts}")
        refuse_or_skip(failures, len(cases), self.skip_bad_cases)


class Evaluate(Stage):
    name, publishes = "evaluate", ("metrics.json",)
    modality: AnyModality
    listing: str
    origin: str

    @property
    def needs(self) -> tuple[str, ...]:
        return self.listing, DETECTIONS

    def run(self, context: StageContext) -> None:
        from dist_ad.evaluation.metrics import summary
        from dist_ad.pipeline.evaluate import evaluate
        from dist_ad.train.board import Board

        results, listing = self.modality.results(context.inputs[DETECTIONS]), context.inputs[self.listing]
        metrics = evaluate(self.modality, results, listed(self.modality, listing), dict(_skipped(listing)))
        titles = results.judge().titles
        part = "external scans" if (split := read_json(listing)["split"]) == "external" else f"{split} split"
        write_json(context.out / "metrics.json", {"data": f"the {part} of {self.origin}"} | metrics)
        for title, value in summary(metrics, titles).items():
            log.info(f"evaluate: {value}  {title}")
        with Board(context.tensorboard) as board:
            board.write(0, {f"{split}/{key}": metrics[key] for key in titles if metrics[key] is not None})


class Report(Stage):
    name, publishes, needs = "report", ("report.html",), (DETECTIONS, "evaluate/metrics.json")
    modality: AnyModality

    def run(self, context: StageContext) -> None:
        from dist_ad.pipeline.report import write_report

        detections, metrics = (context.inputs[need] for need in self.needs)
        write_report(context.out / "report.html", self.modality, self.modality.results(detections), read_json(metrics))


def stages(job: JobSettings) -> dict[str, Stage]:
    """By name, in an order that can be run."""
    detector, data, cohort = registry.detector(job.job), job.data, job.cohort
    modality, own, listing, skip = detector.modality, list(detector.stages(job)), data.test_listing, data.skip_bad_cases
    weights = tuple(f"{stage.name}/{WEIGHTS}" for stage in own if stage.makes_weights)

    def source(key: str, location: str) -> Source | None:
        return None if location == PHANTOMS else Source(f"data.{key}", Path(location), modality)

    graph: list[Stage] = [WritePhantoms(modality=modality, phantoms=data.phantoms)] if data.source == PHANTOMS else []
    graph.append(Shard(modality=modality, cohort=cohort, source=source("source", data.source)))
    graph += [stage for stage in own if MODEL not in stage.needs]
    model, presets, origin = job.model, f"size={job.size} and method={job.method}", origin_of(data.source)
    graph.append(Sample(detector=detector, settings=model.before_thresholds(), weights=weights, skip_bad_cases=skip))
    graph.append(Calibrate.of(job, detector=detector, settings=model, weights=weights, origin=origin, presets=presets))
    if data.external:
        graph.append(External(modality=modality, cohort=cohort, source=source("external", data.external)))
    graph += [
        Detect(detector=detector, listing=listing, skip_bad_cases=skip),
        Evaluate(modality=modality, listing=listing, origin=origin_of(data.external or data.source)),
        Report(modality=modality),
        *(stage for stage in own if MODEL in stage.needs),
    ]
    found: dict[str, Stage] = {}
    for stage in graph:
        if stage.name in found or not {need.partition("/")[0] for need in stage.needs} <= found.keys():
            raise UserError(f"{job.job}: the stage '{stage.name}' needs a name of its own, and must follow its needs.")
        found[stage.name] = stage
    return found
