"""The JSON files that BIDS and dcm2niix put beside a volume, and the SUV that follows from them."""

import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from dist_ad.errors import UserError, reading
from dist_ad.imaging.volume_files import stem_of
from dist_ad.pet.sources.tracers import HALF_LIVES, identify

MOST_BYTES = 1 << 24
_BQ = {"bq": 1, "kbq": 1e3, "mbq": 1e6, "gbq": 1e9, "nci": 37, "uci": 37e3, "μci": 37e3, "mci": 37e6}
_KG = {"kg": 1, "g": 1e-3, "lb": 0.45359237, "lbs": 0.45359237}
_SUV_UNITS = re.compile(r"suv(bw)?|g/ml(\{suvbw\})?|gml")


@lru_cache(maxsize=64)
def _inheritable(folder: Path, _version: int) -> list[Path]:
    return sorted(folder.glob("*pet.json"), key=lambda file: len(file.name))


def sidecars_of(image: Path) -> list[Path]:
    """From the most general, which in BIDS may lie as far up as the data set's own folder, to the image's own."""
    own, parts = image.with_name(f"{stem_of(image)}.json"), set(stem_of(image).split("_"))
    folders = list(image.parents)[:6] if image.name.startswith("sub-") and "pet" in parts else []
    top = next((n for n, folder in enumerate(folders, 1) if (folder / "dataset_description.json").is_file()), 0)
    found = [file for folder in folders[:top][::-1] for file in _inheritable(folder, folder.stat().st_mtime_ns)]
    found = [file for file in found if set(file.stem.split("_")) < parts]
    table = [folders[top - 1] / "participants.tsv"] if top else []
    return [file for file in (*table, *found, own) if file.is_file()]


def read_sidecars(files: Sequence[Path], image: Path) -> dict[str, Any]:
    named = re.search(r"(?i)([km]?bq)[\W_]?(per)?[\W_]?(ml|cc)", image.name)
    merged: dict[str, Any] = {"Units": f"{named[1]}/ml"} if named else {}
    for file in files:
        with reading(file, "sidecar"):
            if file.stat().st_size > MOST_BYTES:
                raise UserError(f"{file} is over {MOST_BYTES >> 20} MiB, too large for a sidecar.")
            if file.suffix == ".tsv":
                rows = csv.DictReader(file.read_text("utf-8-sig").splitlines(), delimiter="\t")
                mine = next((row for row in rows if row.get("participant_id") == image.name.partition("_")[0]), {})
                merged["BodyWeight"] = mine.get("weight") or mine.get("body_weight")
            elif isinstance(content := json.loads(file.read_bytes()), dict):
                merged |= {key: value for key, value in content.items() if value not in (None, "", "n/a")}
                merged |= {"Units": content["Unit"]} if content.get("Unit") else {}
    return merged


def is_uncorrected(sidecar: Mapping[str, Any]) -> bool:
    method = sidecar.get("AttenuationCorrectionMethod") or sidecar.get("AttenuationCorrection", "")
    return str(method).lower() in ("none", "no") or "ATTN" not in str(sidecar.get("CorrectedImage", "ATTN"))


def _number(sidecar: Mapping[str, Any], *keys: str) -> float | None:
    texts = (str(sidecar.get(key)) for key in keys)
    return next((float(text) for text in texts if re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", text)), None)


def _in_units(sidecar: Mapping[str, Any], key: str, units: Mapping[str, float], default: str = "") -> float | None:
    if (value := _number(sidecar, key)) is None:
        return None
    if (unit := str(sidecar.get(f"{key}Units", default)).casefold()) not in units:
        raise UserError(f"Its sidecar gives {key} in '{unit}', which is not a known unit.")
    return value * units[unit]


def _half_life(sidecar: Mapping[str, Any]) -> float | None:
    stated = sorted(re.findall(r"\d+|[a-z]+", str(sidecar.get("TracerRadionuclide")).lower()))
    named = (
        seconds
        for name, seconds in HALF_LIVES.items()
        if len(stated) == 2 and stated[0] == name.partition("-")[2] and stated[1][0] == name[0].lower()
    )
    return _number(sidecar, "RadionuclideHalfLife") or next(named, None)


def _clock(text: object) -> float | None:
    found = re.search(r"(\d\d):?(\d\d):?(\d\d(\.\d*)?)$", str(text))
    return found and 3600 * int(found[1]) + 60 * int(found[2]) + float(found[3])


def _decay_seconds(sidecar: Mapping[str, Any], injection_time: str | None) -> float | None:
    """From the injection to the moment that the values are corrected to."""
    if sidecar.get("DecayCorrection") == "ADMIN":
        return 0
    if sidecar.get("ImageDecayCorrected") is False or sidecar.get("DecayCorrection") == "NONE":
        raise UserError("Its sidecar says that it is not corrected for decay. Give a manifest's suv_factor.")
    moment = _number(sidecar, "ImageDecayCorrectionTime")
    if moment is None and sidecar.get("DecayCorrection") == "START":
        moment = _number(sidecar, "ScanStart") or 0
    if moment is None:
        return None
    if not injection_time and (injected := _number(sidecar, "InjectionStart")) is not None:
        return moment - injected
    zero = _clock(sidecar.get("TimeZero") or sidecar.get("SeriesTime"))
    injected = _clock(injection_time or sidecar.get("RadiopharmaceuticalStartTime"))
    return None if zero is None or injected is None else (zero + moment - injected) % 86400


def tracer_in(sidecar: Mapping[str, Any]) -> str | None:
    return identify(f"{sidecar.get('TracerName', '')} {sidecar.get('Radiopharmaceutical', '')}", _half_life(sidecar))


def suv_factor(sidecar: Mapping[str, Any], facts: Mapping[str, Any]) -> tuple[float, str, dict[str, Any]]:
    """With its rule, and what it rests on. `facts` come from a manifest, and outrank the sidecar."""
    units = str(sidecar.get("Units", "suv")).casefold().replace(" ", "").replace("bqml", "bq/ml")
    if _SUV_UNITS.fullmatch(units):
        return 1, "stored as SUV", {}
    activity, _, volume = units.partition("/")
    if activity not in _BQ or volume not in ("ml", "cc", "cm3", "cm^3"):
        raise UserError(f"There is no SUV for its sidecar's Units, '{sidecar['Units']}'. Give a manifest's suv_factor.")
    dose = _in_units(sidecar, "InjectedRadioactivity", _BQ) or _number(sidecar, "RadionuclideTotalDose")
    known = {
        "weight_kg": _in_units(sidecar, "BodyWeight", _KG, "kg") or _number(sidecar, "PatientWeight"),
        "dose_mbq": dose and dose / 1e6,
        "half_life_s": _half_life(sidecar),
    }
    known |= {column: facts[column] for column in known if column in facts}
    seconds = _decay_seconds(sidecar, facts.get("injection_time"))
    weight, dose, half_life = known.values()
    if not weight or not dose or not half_life or seconds is None:
        missing = [column for column, value in known.items() if not value] + ["injection_time"] * (seconds is None)
        raise UserError(
            f"The PET is in {sidecar['Units'].replace('mL', 'ml')}, and its sidecar lacks what SUV needs. "
            f"Give a manifest's {', '.join(missing)}, or its suv_factor."
        )
    if min(weight, dose) < 0 or not 0 <= seconds <= 10 * half_life:
        raise UserError("Its sidecar's weight, dose or time of injection cannot be right. A manifest can give them.")
    factor = _BQ[activity] * 1000 * weight / (dose * 1e6) * math.exp(math.log(2) * seconds / half_life)
    about = {"weight_kg": weight, "dose_mbq": dose, "uptake_minutes": round(seconds / 60, 1) if seconds else None}
    return factor, f"{sidecar['Units']}, by its sidecar", about
