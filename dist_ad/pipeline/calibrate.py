"""Sets a model's thresholds: predictions for the validation scans are kept in a folder, and then weighed together."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from pydantic import create_model
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits

from dist_ad.config.execution import Runtime
from dist_ad.config.layers import build, parse_overrides
from dist_ad.config.section import Section
from dist_ad.data.case import AnyScan, Case, Label
from dist_ad.data.splits import MOST_NAMED
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import ahead, in_helpers
from dist_ad.errors import Interrupted, UserError, list_cases, log, reading, refuse_or_skip
from dist_ad.evaluation.calibration import odd_ones
from dist_ad.evaluation.competence import Limits, Readings, learn, reason
from dist_ad.files import digest, read_json, remove, remove_drafts, replacing, write_json
from dist_ad.networks.runtime import Device
from dist_ad.pipeline.description import check_is_free
from dist_ad.pipeline.detect import predict_missing
from dist_ad.pipeline.detector import ModelSettings
from dist_ad.pipeline.modality import AnyModality, Prediction
from dist_ad.pipeline.model import Model, save_model
from dist_ad.pipeline.predictor import AnyPredictor
from dist_ad.pipeline.report import threshold_texts
from dist_ad.pipeline.shard import find_cases
from dist_ad.progress import Progress
from dist_ad.stage import WEIGHTS
from dist_ad.train.board import Board

#: So many training scans are inspected, evenly chosen.
MOST_INSPECTED = 100


def _file(folder: Path, case: Case[Any], ending: str = "npz.gz") -> Path:
    return folder / f"{case.name}.{ending}"


def _summaries(folder: Path, cases: Sequence[Case[Any]]) -> dict[str, dict[str, Any]]:
    """The label, score and readings of each case that has a prediction."""
    return {case.name: read_json(_file(folder, case, "json")) for case in cases if _file(folder, case).exists()}


def sample(
    predictor: AnyPredictor, runtime: Runtime, cases: Sequence[Case[Any]], folder: Path, cache: Path | None = None
) -> dict[str, str]:
    """Keep a prediction for each case in `folder`. Returns the cause of each failure, by case."""
    if world.current().is_main:
        folder.mkdir(parents=True, exist_ok=True)
        remove_drafts(folder)

    def save(case: Case[Any], scan: AnyScan, prediction: Prediction) -> None:
        members = dict(vars(prediction))
        summary = {"label": case.label_of(scan), "score": prediction.score, "readings": members.pop("readings")}
        write_json(_file(folder, case, "json"), summary)
        np.savez(content := io.BytesIO(), **members)
        with replacing(_file(folder, case)) as draft:
            draft.write_bytes(igzip.compress(content.getbuffer(), compresslevel=1, mtime=0))

    def is_done(case: Case[Any]) -> bool:
        return _file(folder, case).exists()

    failures, stopped = predict_missing("sample", predictor, Device.choose(runtime), cases, is_done, save, cache, True)
    if stopped:
        raise Interrupted
    return failures


def competence(
    modality: AnyModality,
    predictor: AnyPredictor,
    training: Sequence[Case[Any]],
    val: Sequence[Case[Any]],
    folder: Path,
) -> Limits:
    """The limits of the modality's checks, from training scans and from the predictions that `sample` has kept."""

    def inspect(case: Case[Any]) -> Readings:
        with suppress(UserError):
            return predictor.inspect(*predictor.prepared(case.read(False)))
        return {}

    with threadpool_limits(1, "blas"):
        readings = in_helpers(inspect, training[:: -(-len(training) // MOST_INSPECTED)])
    return learn(modality.checks, [*readings, *(own["readings"] for own in _summaries(folder, val).values())])


def _left_out(modality: AnyModality, summaries: dict[str, dict[str, Any]], limits: Limits) -> dict[str, str]:
    """The cause for each scan that must not move a threshold."""
    causes = {name: why for name, own in summaries.items() if (why := reason(modality.checks, own["readings"], limits))}
    if 2 * len(causes) > len(summaries):
        listed = list_cases(dict(list(causes.items())[:MOST_NAMED]))
        raise UserError(
            f"The model cannot judge {len(causes)} of the {len(summaries)} scans to calibrate on.\n{listed}"
        )
    sound = {name: own for name, own in summaries.items() if name not in causes}
    kind = "normal" if any(own["label"] == "normal" for own in sound.values()) else "unknown"
    scores = {name: own["score"] for name, own in sound.items() if own["label"] == kind}
    for name in odd_ones(scores):
        causes[name] = f"Its score, {scores[name]:.3g}, is far above the other normal scans'. Is it normal?"
    for name, cause in causes.items():
        log.warning(f"{name} is left out of calibration. {cause}")
    return causes


def thresholds(
    modality: AnyModality,
    cases: Sequence[Case[Any]],
    folder: Path,
    calibration: Section,
    settings: ModelSettings,
    limits: Limits,
    origin: str,
    board: Board | None = None,
) -> dict[str, Any]:
    """The part of a model's description that holds its thresholds, from the predictions that `sample` has kept."""
    left_out = _left_out(modality, summaries := _summaries(folder, cases), limits)

    def read(case: Case[Any]) -> tuple[Label, AnyScan, Prediction]:
        with reading(_file(folder, case), "prediction"):
            kept = np.load(io.BytesIO(igzip.decompress(_file(folder, case).read_bytes())))
            prediction = modality.prediction_type(**{name: x if x.ndim > 1 else x.tolist() for name, x in kept.items()})
        return case.label_of(scan := case.read()), scan, prediction

    def examples() -> Iterator[tuple[Label, AnyScan, Prediction]]:
        sampled = [case for case in cases if case.name in summaries and case.name not in left_out]
        with Progress("calibrate", len(sampled)) as progress:
            for example in stop.between(ahead(read, sampled)):
                yield example.result()
                if board:
                    board.write(progress.done, example.result()[2].measures())
                progress.advance()

    found = modality.calibrate(examples(), calibration, settings)
    found["calibration"] |= {"left_out": len(left_out), "on": origin}
    for title, text in threshold_texts(found, found).items():
        log.info(f"calibrate: {title.lower()} {text}")
    numbers = (f"{key} {value:.3g}" for key, value in found["calibration"].items() if not isinstance(value, str))
    log.info(f"calibrate: {', '.join(numbers)}")
    return found | {"competence": limits}


def _held_out(cases: Sequence[Case[Any]], source: Path) -> tuple[Sequence[Case[Any]], str]:
    """Training scans would score too low, and test scans must stay unseen."""
    if len({case.split for case in cases}) == 1:
        return cases, str(source.absolute())
    if not (cases := [case for case in cases if case.split == "val"]):
        raise UserError(f"{source} has splits, but no 'val'. Give the folder of the scans to calibrate on.")
    return cases, f"the val split of {source.absolute()}"


def recalibrate(folder: Path, source: Path, new_folder: Path, overrides: Sequence[str]) -> None:
    """`dist-ad calibrate`: the same weights with thresholds from another site's scans. Every rank must call this."""
    check_is_free(new_folder)
    rules = [override for override in overrides if override.startswith("calibration.")]
    others = [override for override in overrides if override not in rules]
    if given := [override for override in others if override.partition("=")[0].endswith("threshold")]:
        raise UserError(f"{given[0]}: calibration sets the thresholds. Give one of your own to 'dist-ad detect'.")
    model, ranks = Model(folder, others), world.current()
    modality, options = model.detector.modality, dict(model.options)
    schema = create_model("Rules", calibration=(modality.calibration_type, modality.calibration_type()))
    calibration = dict(build(schema, parse_overrides(schema, rules)))["calibration"]
    cases, origin = _held_out(find_cases(modality, source), source)
    # It outlasts a stop or a refusal, and its name stands for all that the predictions depend on.
    key = digest([model.recipe, [(c.name, c.stamp if c.problem else c.full_stamp, c.label) for c in cases]])
    kept = new_folder.absolute().with_name(f".{new_folder.name}-predictions-{key}")
    refuse_or_skip(sample(model.predictor, model.options.runtime, cases, kept), len(cases), may_skip=True)
    if ranks.is_main:
        settings = model.settings.model_copy(update={k: options[k] for k, _ in model.settings if k in options})
        about = model.description | {name: options[name] for name in options.keys() & model.description.keys()}
        about |= thresholds(modality, cases, kept, calibration, settings, about["competence"], origin)
        save_model(new_folder, model.detector, settings, load_file(folder / WEIGHTS), about)
        remove(kept)
