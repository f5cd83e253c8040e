"""`dist-ad calibrate`: the same weights with thresholds from another site's scans."""

from collections.abc import Sequence
from pathlib import Path

from dist_ad.config.layers import build, parse_overrides
from dist_ad.config.oct import CalibrateOptions
from dist_ad.errors import UserError
from dist_ad.models.description import read_kind
from dist_ad.models.folder import check_is_free
from dist_ad.models.runtime import Device
from dist_ad.oct.calibrate import calibrate
from dist_ad.oct.detector import detector_class
from dist_ad.oct.store import find_cases


def recalibrate(model: Path, source: Path, new_model: Path, overrides: Sequence[str]) -> None:
    options = build(CalibrateOptions, parse_overrides(CalibrateOptions, overrides))
    check_is_free(new_model)
    entries, origin = find_cases(source), str(source.absolute())
    if len({entry.split for entry in entries}) > 1:
        # Training scans would score too low, and test scans must stay unseen.
        entries, origin = [entry for entry in entries if entry.split == "val"], f"the val split of {origin}"
        if not entries:
            raise UserError(f"{source} has splits, but no 'val'. Give the folder of the scans to calibrate on.")
    detector, description = detector_class(read_kind(model)).load(model)
    thresholds = calibrate(detector, entries, options.calibration, Device.choose(options.runtime), origin)
    detector.save(new_model, description | thresholds)
