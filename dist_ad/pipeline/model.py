"""The model folder: weights in safetensors and a description in JSON. Loading it runs no code from that folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dist_ad import __version__
from dist_ad.config.layers import build, flatten, parse_overrides
from dist_ad.errors import UserError, log
from dist_ad.files import digest_path, replacing, write_json
from dist_ad.networks.weights import load_weights, save_weights
from dist_ad.pipeline.description import DESCRIPTION, FORMAT_VERSION, detector_of, read_description
from dist_ad.pipeline.detector import AnyDetector, ModelSettings
from dist_ad.pipeline.modality import Recipe
from dist_ad.pipeline.predictor import AnyPredictor
from dist_ad.stage import WEIGHTS, key_of
from dist_ad.train.engine import State


class Model:
    """A trained model, with its own options as `overrides` have changed them."""

    def __init__(self, folder: Path, overrides: Sequence[str] = ()) -> None:
        self.description = description = read_description(folder)
        self.detector = detector_of(description, folder)
        self.settings = build(self.detector.Settings, flatten(description["settings"]))
        self.predictor = self.detector.build(self.settings)
        load_weights(self.predictor, folder / WEIGHTS)
        schema, stored = self.predictor.Options, description["settings"] | description
        own = flatten({name: stored[name] for name in schema.model_fields if name in stored})
        self.options = build(schema, own | parse_overrides(schema, overrides))
        self.predictor.configure(self.options)
        if description["detector_version"] != (version := self.detector.version):
            log.warning(f"{folder} was calibrated by another version of its detector. Run 'dist-ad calibrate' on it.")
        self.recipe: Recipe = key_of(self.options, {}) | {"model": description | {"detector_version": version}}


def assemble(detector: AnyDetector, settings: ModelSettings, inputs: Mapping[str, Path]) -> AnyPredictor:
    """From the weights that a job's stages have made."""
    predictor = detector.build(settings)
    for name in dict.fromkeys(tensor.partition(".")[0] for tensor in predictor.state_dict()):
        if f"{name}/{WEIGHTS}" not in inputs:
            raise UserError(f"The predictor of {detector.name} has weights in '{name}', and no stage of that name.")
        load_weights(predictor.get_submodule(name), inputs[f"{name}/{WEIGHTS}"])
    return predictor


def save_model(
    folder: Path, detector: AnyDetector, settings: ModelSettings, weights: State, about: Mapping[str, Any]
) -> None:
    with replacing(folder) as draft:
        save_weights(draft / WEIGHTS, weights)
        header = {"format_version": FORMAT_VERSION, "kind": detector.name, "package": detector.package}
        header |= {"modality": detector.modality.name, "dist_ad": __version__, "detector_version": detector.version}
        content = {"weights_digest": digest_path(draft / WEIGHTS), "settings": settings.model_dump(mode="json")}
        write_json(draft / DESCRIPTION, {**about, **header, **content})
