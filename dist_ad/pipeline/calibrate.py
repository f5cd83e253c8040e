"""Sets a model's thresholds: predictions for the validation scans are kept in a folder, and then weighed together."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from pydantic import create_model
from safetensors.torch import load_file

from dist_ad.config.execution import Runtime
from dist_ad.config.layers import build, parse_overrides
from dist_ad.config.section import Section
from dist_ad.data.case import AnyScan, Case, Label
from dist_ad.distributed import stop, world
from dist_ad.distributed.threads import ahead
from dist_ad.errors import UserError, log, reading, refuse_or_skip
from dist_ad.files import digest, remove, remove_drafts, replacing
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


def _file(folder: Path, case: Case[Any]) -> Path:
    return folder / f"{case.name}.npz.gz"


def sample(
    predictor: AnyPredictor, runtime: Runtime, cases: Sequence[Case[Any]], folder: Path, cache: Path | None = None
) -> dict[str, str]:
    """Keep a prediction for each case in `folder`. Returns the cause of each failure, by case."""
    if world.current().is_main:
        folder.mkdir(parents=True, exist_ok=True)
        remove_drafts(folder)

    def save(case: Case[Any], _: object, prediction: Prediction) -> None:
        members: dict[str, Any] = vars(prediction) | {"readings": json.dumps(prediction.readings)}
        np.savez(content := io.BytesIO(), **members)
        with replacing(_file(folder, case)) as draft:
            draft.write_bytes(igzip.compress(content.getbuffer(), compresslevel=1, mtime=0))

    device = Device.choose(runtime)
    return predict_missing("sample", predictor, device, cases, lambda c: _file(folder, c).exists(), save, cache, True)


def thresholds(
    modality: AnyModality,
    cases: Sequence[Case[Any]],
    folder: Path,
    calibration: Section,
    settings: ModelSettings,
    origin: str,
    board: Board | None = None,
) -> dict[str, Any]:
    """The part of a model's description that holds its thresholds, from the predictions that `sample` has kept."""

    def read(case: Case[Any]) -> tuple[Label, AnyScan, Prediction]:
        with reading(_file(folder, case), "prediction"):
            kept = np.load(io.BytesIO(igzip.decompress(_file(folder, case).read_bytes())))
            own = {name: values if values.ndim > 1 else values.tolist() for name, values in kept.items()}
            prediction = modality.prediction_type(**own | {"readings": json.loads(own["readings"])})
        return case.label_of(scan := case.read()), scan, prediction

    def examples() -> Iterator[tuple[Label, AnyScan, Prediction]]:
        sampled = [case for case in cases if _file(folder, case).exists()]
        with Progress("calibrate", len(sampled)) as progress:
            for example in stop.between(ahead(read, sampled)):
                yield example.result()
                if board:
                    board.write(progress.done, example.result()[2].measures())
                progress.advance()

    found = modality.calibrate(examples(), calibration, settings)
    found["calibration"]["on"] = origin
    for title, text in threshold_texts(found, found).items():
        log.info(f"calibrate: {title.lower()} {text}")
    numbers = (f"{key} {value:.3g}" for key, value in found["calibration"].items() if not isinstance(value, str))
    log.info(f"calibrate: {', '.join(numbers)}")
    return found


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
    key = digest([model.recipe, [(case.name, case.stamp) for case in cases]])
    kept = new_folder.absolute().with_name(f".{new_folder.name}-predictions-{key}")
    refuse_or_skip(sample(model.predictor, model.options.runtime, cases, kept), len(cases), may_skip=True)
    if ranks.is_main:
        settings = model.settings.model_copy(update={k: options[k] for k, _ in model.settings if k in options})
        about = model.description | {name: options[name] for name in options.keys() & model.description.keys()}
        about |= thresholds(modality, cases, kept, calibration, settings, origin)
        save_model(new_folder, model.detector, settings, load_file(folder / WEIGHTS), about)
        remove(kept)
