"""Reads what finished runs have published."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dist_ad.errors import UserError, log
from dist_ad.evaluation.metrics import as_counted
from dist_ad.files import RESULTS_MARKER, read_json
from dist_ad.pipeline import registry, upgrade
from dist_ad.pipeline.modality import AnyModality
from dist_ad.pipeline.upgrade import PLAN, read_plan

#: Each validation figure's key in a model's `calibration`.
CALIBRATED = {"dice": "validation_dice", "auroc": "auroc", "pooled_dice": "dice"}


@dataclass(frozen=True)
class Run:
    label: str
    metrics: dict[str, Any]
    #: What calibration measured on the validation scans, which is what to choose by.
    validation: dict[str, float | None]
    embedding: list[dict[str, Any]]

    @property
    def modality(self) -> AnyModality:
        return registry.modality(self.metrics["modality"])

    @property
    def cases(self) -> list[dict[str, Any]]:
        """In an order that does not depend on their names, and as they count."""
        return sorted(as_counted(self.metrics["cases"]), key=lambda case: case["image"])


def _optional(path: Path) -> Any:
    return read_json(path) if path.is_file() else None


def _read(label: str, folder: Path) -> Run:
    if "cases" not in (metrics := upgrade.metrics(read_json(folder / "metrics.json"))):
        raise UserError(f"{folder} has no figures for each case. Launch it again, or run 'dist-ad evaluate' on it.")
    model = _optional(folder / "model/model.json") or (_optional(folder / RESULTS_MARKER) or {}).get("model", {})
    calibration = model.get("calibration", {})
    validation = {figure: calibration.get(key) for figure, key in CALIBRATED.items()}
    return Run(label, metrics, validation, _optional(folder / "embedding.json") or [])


def _variants(folder: Path) -> Iterator[tuple[str, Path]]:
    labels = list(read_plan(folder).get("variants", [""])) if (folder / PLAN).is_file() else [""]
    if labels == [""] and not (folder / "metrics.json").is_file():
        raise UserError(f"{folder} has no metrics.json. Give finished runs, or folders that 'evaluate' has seen.")
    for label in labels:
        if (own := folder / "sweep" / label if label else folder).joinpath("metrics.json").is_file():
            yield label or folder.absolute().name, own
        else:
            log.warning(f"{own} is not finished, and is left out.")


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A study stands for all its variants."""
    found = [variant for folder in folders for variant in _variants(folder)]
    uses = Counter(label for label, _ in found)
    runs = [_read(label if uses[label] == 1 else str(folder), folder) for label, folder in found]
    if len(titles := sorted({run.modality.title for run in runs})) != 1:
        raise UserError(f"{' and '.join(titles)} runs cannot be compared." if runs else "None of them is finished.")
    return runs
