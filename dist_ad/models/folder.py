"""The model folder: weights in safetensors and a description in JSON. Loading it runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dist_ad import __version__
from dist_ad.config.layers import build, flatten
from dist_ad.config.section import Section
from dist_ad.errors import UserError
from dist_ad.files import digest_path, replacing, write_json
from dist_ad.models.description import DESCRIPTION, FORMAT_VERSION, WEIGHTS, read_description
from dist_ad.stage import StageContext


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    with replacing(path) as draft:
        draft.write_bytes(save({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}))


def load_weights(network: nn.Module, path: Path, prefix: str = "") -> None:
    """Fill all of `network` from the tensors whose names start with `prefix`."""
    try:
        weights = {name.removeprefix(prefix): t for name, t in load_file(path).items() if name.startswith(prefix)}
        network.load_state_dict(weights)
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or belongs to a network of another shape: {str(error)[:300]}") from error


def check_is_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        what = "already holds a model" if (folder / DESCRIPTION).exists() else "is not empty"
        raise UserError(f"{folder} {what}. Give a new folder.")


class Model(nn.Module):
    """What a model folder holds. Each network is an attribute, named after the stage that makes its weights."""

    KIND: ClassVar[str]
    SETTINGS: ClassVar[type[Section]]

    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.settings = settings

    @staticmethod
    def settings_of(description: dict[str, Any]) -> dict[str, Any]:
        return flatten(description["settings"])

    @classmethod
    def load(cls, folder: Path) -> tuple[Self, dict[str, Any]]:
        description = read_description(folder, cls.KIND)
        model = cls(build(cls.SETTINGS, cls.settings_of(description)))
        load_weights(model, folder / WEIGHTS)
        return model.eval(), description

    @classmethod
    def assemble(cls, context: StageContext[Any]) -> Self:
        model = cls(context.settings.detector)
        for name, network in model.named_children():
            load_weights(network, context.inputs[f"{name}/{WEIGHTS}"])
        return model.eval()

    def save(self, folder: Path, description: Mapping[str, Any]) -> None:
        with replacing(folder) as draft:
            save_weights(draft / WEIGHTS, self.state_dict())
            header = {"format_version": FORMAT_VERSION, "kind": self.KIND, "dist_ad": __version__}
            content = {
                "weights_digest": digest_path(draft / WEIGHTS),
                "settings": self.settings.model_dump(mode="json"),
            }
            write_json(draft / DESCRIPTION, dict(description) | header | content)
