"""What the stage graphs of all jobs have in common. It imports no torch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dist_ad.config.common import PHANTOMS, JobSettings
from dist_ad.config.layers import flatten
from dist_ad.data.manifest import is_manifest, read_manifest
from dist_ad.errors import UserError
from dist_ad.files import digest_path, files_under, stamp
from dist_ad.models.description import read_description
from dist_ad.stage import Stage

#: Raised when metrics.json gains figures, so that a launch works them out for a finished run.
FIGURES = 3
#: The endings of the settings that decide the shapes of the weights, or what their inputs mean.
SHAPING = (
    *(".shape", ".widths", ".residual_blocks", ".codes", ".dimension", ".layers", ".heads", ".width", ".head_size"),
    *(".feed_forward_ratio", ".features", ".use_ct", ".local_ct", "backbone", "method", "with_ct"),
    *(".bottleneck_width", ".latent_size", ".vit", ".convnext", ".suv_scale"),
)


def _source_stamp(job: JobSettings, key: str) -> str:
    source = Path(getattr(job.data, key))
    if is_manifest(source):
        paths = {path for row in read_manifest(source) for path in row.paths()}
        return stamp([source, *(file for path in paths for file in files_under(path))])
    if not source.is_dir():
        raise UserError(
            f"data.{key}: there is no folder {source}. Set data.{key}= to a folder of scans, a manifest or a store, "
            f"or to '{PHANTOMS}' for synthetic ones."
        )
    if Path(job.run_dir).resolve().is_relative_to(source.resolve()):
        raise UserError(f"run_dir lies inside data.{key} ({source}). Choose a folder outside it.")
    if not (files := files_under(source)):
        raise UserError(f"data.{key}: {source} holds no files.")
    return stamp(files)


def _initial_weights(job: JobSettings) -> str | None:
    if job.init_from is None:
        return None
    model = Path(job.init_from)
    if model.resolve() == Path(job.run_dir, "model").resolve():
        raise UserError("init_from is this run's own model, which the run would replace. Give another run_dir.")
    description = read_description(model, job.job)
    theirs = flatten(description["settings"])
    for key, value in flatten(job.detector.model_dump(mode="json")).items():
        if key.endswith(SHAPING) and not key.startswith("memory.") and theirs.get(key) != value:
            raise UserError(f"init_from: the model's {key} is {theirs.get(key)}, and this job's is {value}.")
    return str(description["weights_digest"])


class Planning:
    def __init__(self, job: JobSettings) -> None:
        self.job = job
        #: Every setting as a JSON value, with each file of weights named by its content.
        self.every = job.model_dump(mode="json")
        for name, section in self.every.items():
            if isinstance(section, dict):
                # It changes memory and not the result, so work carries over when it is lowered.
                section.get("training", {}).pop("micro_batch_size", None)
                if file := section.get("weights"):
                    if not Path(file).is_file():
                        raise UserError(f"{name}.weights: there is no file {file}.")
                    section["weights"] = digest_path(Path(file))
        self.every["init_from"] = _initial_weights(job)
        self.about = {"data": job.data.source, "size": job.size, "method": job.method}

    def settings(self, *keys: str, **more: Any) -> dict[str, Any]:
        return {key: self.every[key] for key in keys} | more

    def sharding(self, module: str, own: Mapping[str, Any], check: Callable[[], object]) -> list[Stage]:
        data = self.every["data"]
        splitting = {key: data[key] for key in ("val_share", "test_share", "skip_bad_cases")} | dict(own)
        if self.job.data.source != PHANTOMS:
            return [
                Stage(
                    "shard", f"{module}:shard", splitting | {"source": _source_stamp(self.job, "source")}, check=check
                )
            ]
        return [
            Stage("phantoms", f"{module}:phantoms", data["phantoms"]),
            Stage("shard", f"{module}:shard", splitting, ("phantoms/scans",)),
        ]

    def reporting(self, preparing: str, finding: str, **suitable: Any) -> list[Stage]:
        """The stages after calibration. The first need of `detect` lists the scans to test on.

        `suitable` are the settings that decide which external scans can be used.
        """
        data, graph, tested = self.every["data"], [], "shard/test.json"
        if external := data["external"]:
            source = data["phantoms"] if external == PHANTOMS else _source_stamp(self.job, "external")
            own = {"source": source, "skip_bad_cases": data["skip_bad_cases"]} | suitable
            graph.append(Stage("external", f"{preparing}:external", own, ("shard/train.json", "shard/val.json")))
            tested = "external/test.json"
        results = "detect/detections"
        return [
            *graph,
            Stage("detect", f"{finding}:detect", {}, (tested, "calibrate/model"), ("detections",), parallel=True),
            Stage("evaluate", f"{finding}:evaluate", {"figures": FIGURES}, (tested, results), ("metrics.json",)),
            Stage("report", f"{finding}:report", {}, (results, "evaluate/metrics.json"), ("report.html",)),
        ]
