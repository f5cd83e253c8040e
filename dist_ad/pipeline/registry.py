"""The tables of modalities and detectors. Each is imported when it is first asked for."""

import pkgutil
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from dist_ad.errors import UserError

if TYPE_CHECKING:
    from dist_ad.pipeline.detector import AnyDetector
    from dist_ad.pipeline.modality import AnyModality

#: The first is the default.
MODALITIES = {"pet": "dist_ad.pet.modality:PET", "oct": "dist_ad.oct.modality:OCT"}
DETECTORS = {
    "pet_performer": "dist_ad.pet.detectors.performer:PerformerDetector",
    "pet_unet": "dist_ad.pet.detectors.unet:UnetDetector",
    "pet_baseline": "dist_ad.pet.detectors.baselines:BaselineDetector",
    "oct_vqgan": "dist_ad.oct.detectors.vqgan:VqganDetector",
    "oct_features": "dist_ad.oct.detectors.features:FeaturesDetector",
    "oct_baseline": "dist_ad.oct.detectors.baselines:BaselineDetector",
}
#: Under this group of entry points, other packages offer theirs.
GROUP = "dist_ad.detectors"


def modality(name: str = next(iter(MODALITIES))) -> "AnyModality":
    return pkgutil.resolve_name(MODALITIES[name])


def modality_of_store(root: Path) -> "AnyModality":
    from dist_ad.data.store import content_of

    if found := [own for own in map(modality, MODALITIES) if own.store_content == content_of(root)]:
        return found[0]
    raise UserError(f"{root} is not a store of scans. 'dist-ad shard' makes one.")


def detector_names() -> list[str]:
    return list(dict.fromkeys([*DETECTORS, *sorted(entry_points(group=GROUP).names)]))


@cache
def detector(name: str) -> "AnyDetector":
    from dist_ad.pipeline.detector import Detector

    if name in DETECTORS:
        return pkgutil.resolve_name(DETECTORS[name])(name, "dist_ad")
    offers = {entry.dist.name: entry for entry in entry_points(group=GROUP, name=name) if entry.dist}
    if not offers:
        raise UserError(f"There is no detector '{name}'. Install its package, or use: {', '.join(detector_names())}.")
    if len(offers) > 1:
        raise UserError(f"The packages {' and '.join(offers)} each offer a detector '{name}'. Uninstall one.")
    [(package, entry)] = offers.items()
    try:
        kind = entry.load()
    except Exception as error:  # One broken package must not stop the other detectors.
        raise UserError(f"The detector '{name}' of the package {package} cannot be imported: {error}") from error
    if not (isinstance(kind, type) and issubclass(kind, Detector)):
        raise UserError(f"The package {package} offers {entry.value} as '{name}', which is no subclass of Detector.")
    return kind(name, package)
