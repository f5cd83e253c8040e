"""From a PET series' rescaled values to body-weight SUV. A missing fact is refused by name, never guessed."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from pydicom.dataset import Dataset
from pydicom.valuerep import DA, DT, TM

from dist_ad.errors import UserError
from dist_ad.pet.sources.tracers import identify

PHILIPS_SUV_FACTOR = (0x7053, 0x1000)
PHILIPS_BQML_FACTOR = (0x7053, 0x1009)
GE_SCAN_TIME = (0x0009, 0x100D)
#: No dose is this low in Bq or this high in MBq.
LEAST_DOSE_BQ = 1e5
MOST_WEIGHT_KG = 700
#: More decay than this between injection and scan means that a date or time is wrong.
MOST_HALF_LIVES = 10
#: So many half-lives make a plausible wait. Where a day more would not, the clock alone tells the wait.
USUAL_HALF_LIVES, DAY_S = 5, 86400
UNDATED = datetime(1900, 1, 2).date()
#: No static scan of a tracer that decays this slowly starts so soon after its injection.
SLOW_HALF_LIFE_S, LEAST_UPTAKE_S = 1800, 120
#: A manifest's columns, with the keyword that each stands for and the factor to that keyword's units.
SUPPLIED = {
    "weight_kg": ("PatientWeight", 1),
    "height_m": ("PatientSize", 1),
    "sex": ("PatientSex", 1),
    "dose_mbq": ("RadionuclideTotalDose", 1e6),
    "half_life_s": ("RadionuclideHalfLife", 1),
    "injection_time": ("RadiopharmaceuticalStartTime", 1),
}
#: The units of Enhanced PET, as the classic Units and SUVType.
ENHANCED_UNITS = {
    "bq/ml": ("BQML", None),
    "g/ml{suvbw}": ("GML", "BW"),
    "{suvbw}g/ml": ("GML", "BW"),
    "g/ml{suvlbm}": ("GML", "LBM"),
    "g/ml{suvlbm(james128)}": ("GML", "LBMJAMES128"),
    "g/ml{suvlbm(janma)}": ("GML", "LBMJANMA"),
    "g/ml{suvibw}": ("GML", "IBW"),
    "cm2/ml{suvbsa}": ("CM2ML", "BSA"),
}


@dataclass(frozen=True)
class SuvConversion:
    #: One for each slice.
    factors: np.ndarray
    rule: str
    #: From the injection to the scan.
    minutes: float | None = None


def _positive(header: Dataset, keyword: str) -> float:
    value = header.get(keyword)
    if value in (None, "") or not 0 < float(value) < math.inf:
        raise UserError(f"SUV needs {keyword}, which is missing or not positive.")
    return float(value)


def _tracer(header: Dataset) -> Dataset:
    if not header.get("RadiopharmaceuticalInformationSequence"):
        header.RadiopharmaceuticalInformationSequence = [Dataset()]
    return header.RadiopharmaceuticalInformationSequence[0]


def tracer_of(header: Dataset) -> str | None:
    tracer = _tracer(header)
    codes = tracer.get("RadiopharmaceuticalCodeSequence", [])
    names = [tracer.get("Radiopharmaceutical"), *(code.get("CodeMeaning") for code in codes)]
    return identify(" ".join(map(str, filter(None, names))), float(tracer.get("RadionuclideHalfLife") or 0))


def facts_in(header: Dataset) -> dict[str, Any]:
    """For the quality page."""
    with suppress(ValueError, TypeError):
        weight, dose = float(header.get("PatientWeight") or 0), float(_tracer(header).get("RadionuclideTotalDose") or 0)
        scanner = " ".join(str(header.get(keyword) or "") for keyword in ("Manufacturer", "ManufacturerModelName"))
        return {
            "weight_kg": weight,
            "dose_mbq": dose / 1e6 if dose >= LEAST_DOSE_BQ else dose,
            "scanner": scanner.strip(),
        }
    return {}


def _weight_kg(header: Dataset) -> float:
    weight = _positive(header, "PatientWeight")
    if weight > MOST_WEIGHT_KG:
        raise UserError(f"SUV needs PatientWeight in kg, and it is over {MOST_WEIGHT_KG}.")
    return weight


def _private_text(header: Dataset, tag: tuple[int, int]) -> str:
    value = header[tag].value if tag in header else None
    # Under implicit VR, a private value arrives as bytes.
    return (value.decode("ascii") if isinstance(value, bytes) else str(value or "")).strip("\0 ")


def _date_time(text: str, header: Dataset) -> datetime:
    """On the clock of the header's other times."""
    moment = DT(text.strip())
    if moment.tzinfo and (offset := header.get("TimezoneOffsetFromUTC")):
        moment = DT(moment.astimezone(datetime.strptime(offset.strip(), "%z").tzinfo))
    return datetime.combine(moment.date(), moment.time())


def _moment(header: Dataset, event: str) -> datetime:
    dates = (str(header.get(f"{own}Date") or "") for own in (event, "Series", "Acquisition", "Study"))
    date = next((date for date in dates if re.fullmatch(r"[12]\d{3}\.?(0[1-9]|1[012])\.?[0-3]\d", date)), None)
    if not (time := header.get(f"{event}Time")):
        raise UserError(f"SUV needs {event}Time, which is missing.")
    moment = datetime.combine(DA(date) if date else UNDATED, TM(time))
    if date or event == "Series" or not header.get("SeriesTime"):
        return moment
    # Without dates, an acquisition may have run past midnight.
    return moment + timedelta(days=round((_moment(header, "Series") - moment) / timedelta(days=1)))


def _mean_count_time(header: Dataset, decay_rate: float) -> datetime:
    """When the decaying activity equalled its mean over the frame."""
    decay = decay_rate * _positive(header, "ActualFrameDuration") / 1000
    return _moment(header, "Acquisition") + timedelta(seconds=math.log(decay / -math.expm1(-decay)) / decay_rate)


def _scan_start(headers: Sequence[Dataset], decay_rate: float) -> tuple[datetime, str]:
    header = headers[0]
    if text := header.get("DecayCorrectionDateTime"):
        return _date_time(str(text), header), "the stated time of its decay correction"
    if str(header.get("Manufacturer", "")).upper().startswith("GE") and (text := _private_text(header, GE_SCAN_TIME)):
        return _date_time(text, header), "GE's scan time"
    series = _moment(header, "Series")
    first = min(headers, key=lambda header: _moment(header, "Acquisition"))
    # Some scanners round the series time up to a whole second.
    if series <= _moment(first, "Acquisition") + timedelta(seconds=1):
        return series, "the series time"
    if first.get("FrameReferenceTime") in (None, ""):
        raise UserError("SUV needs FrameReferenceTime, since SeriesTime is after the first acquisition.")
    if not (offset_ms := float(first.FrameReferenceTime)):
        return _moment(first, "Acquisition"), "the first acquisition"
    return _mean_count_time(first, decay_rate) - timedelta(milliseconds=offset_ms), "the start, from frame times"


def _seconds_since_injection(header: Dataset, moment: datetime) -> tuple[float, bool]:
    """And whether the dates had to be ignored, as anonymisers shift some and not others."""
    tracer = _tracer(header)
    half_life, text = float(tracer.RadionuclideHalfLife), str(tracer.get("RadiopharmaceuticalStartDateTime") or "")
    if is_dated := bool(re.match(r"[12]\d{3}(0[1-9]|1[012])[0-3]\d{5}", text)):
        seconds = (moment - _date_time(text, header)).total_seconds()
    elif time := tracer.get("RadiopharmaceuticalStartTime") or re.sub(r"^\d{8}|[+-]\d{4}$", "", text):
        seconds = (moment - datetime.combine(moment.date(), TM(time))).total_seconds()
    else:
        raise UserError("SUV needs RadiopharmaceuticalStartDateTime or RadiopharmaceuticalStartTime; both are missing.")
    if is_dated and 0 <= seconds <= MOST_HALF_LIVES * half_life:
        return seconds, False
    if MOST_HALF_LIVES * half_life > DAY_S:
        raise UserError("The date of the injection is missing or cannot be right, and this tracer lasts for days.")
    if seconds % DAY_S > (USUAL_HALF_LIVES if is_dated else MOST_HALF_LIVES) * half_life:
        hours = (seconds if is_dated else seconds % DAY_S) / 3600
        raise UserError(f"The injection time lies {hours:.1f} hours before the scan, which cannot be.")
    return seconds % DAY_S, is_dated or moment.year == UNDATED.year


def _uptake_seconds(headers: Sequence[Dataset], start: datetime) -> float:
    """Until the first acquisition. A late frame of a dynamic study is corrected to a start at the injection."""
    timed = (header for header in headers if header.get("AcquisitionTime") and header.get("AcquisitionDate"))
    first = min((_moment(header, "Acquisition") for header in timed), default=start)
    return _seconds_since_injection(headers[0], max(start, first))[0]


def _from_activity(headers: Sequence[Dataset]) -> SuvConversion:
    header = headers[0]
    tracer = _tracer(header)
    dose = _positive(tracer, "RadionuclideTotalDose")
    factor = 1000 * _weight_kg(header) / (dose if dose >= LEAST_DOSE_BQ else dose * 1e6)
    correction = header.get("DecayCorrection")
    if correction == "ADMIN":
        return SuvConversion(np.full(len(headers), factor), "Bq/ml at the injection")
    half_life = _positive(tracer, "RadionuclideHalfLife")
    decay_rate = math.log(2) / half_life
    if correction == "START":
        start, rule = _scan_start(headers, decay_rate)
        moments = [start] * len(headers)
    elif correction == "NONE":
        moments, rule = [_mean_count_time(header, decay_rate) for header in headers], "each slice's own time"
    else:
        raise UserError(f"SUV needs DecayCorrection to be START, ADMIN or NONE, and it is {correction!r}.")
    seconds, by_clock = np.array([_seconds_since_injection(header, moment) for moment in moments]).T
    waited = _uptake_seconds(headers, min(moments))
    if half_life > SLOW_HALF_LIFE_S and waited < LEAST_UPTAKE_S:
        raise UserError("The injection time is that of the scan, which would leave out the decay between them.")
    rule += ", by clock times alone as its dates are broken" * bool(by_clock.any())
    return SuvConversion(factor * np.exp(decay_rate * seconds), f"Bq/ml at {rule}", round(waited / 60, 1))


def _normalising_mass_kg(header: Dataset, kind: str) -> float:
    """What a ready-made SUV of this kind used in the place of body weight."""
    weight, height_cm = _weight_kg(header), 100 * _positive(header, "PatientSize")
    if kind == "BSA":
        return 10 * 0.007184 * height_cm**0.725 * weight**0.425
    ratio, bmi = (weight / height_cm) ** 2, weight / (height_cm / 100) ** 2
    male_and_female = {
        "LBM": (1.10 * weight - 120 * ratio, 1.07 * weight - 148 * ratio),
        "LBMJAMES128": (1.10 * weight - 128 * ratio, 1.07 * weight - 148 * ratio),
        "LBMJANMA": (9270 * weight / (6680 + 216 * bmi), 9270 * weight / (8780 + 244 * bmi)),
        "IBW": (48 + 1.06 * (height_cm - 152), 45.5 + 0.91 * (height_cm - 152)),
    }
    if kind not in male_and_female:
        raise UserError(f"SUVType {kind} is not known.")
    male, female = male_and_female[kind]
    by_sex = {"M": male, "F": female, "O": (male + female) / 2}
    if header.get("PatientSex") not in by_sex:
        raise UserError(f"SUV from SUVType {kind} needs PatientSex, which is missing.")
    return by_sex[header.PatientSex]


def _convert(headers: Sequence[Dataset]) -> SuvConversion:
    header = headers[0]
    units = header.get("Units")
    if units == "BQML":
        return _from_activity(headers)
    if units in ("GML", "CM2ML"):
        kind = "BSA" if units == "CM2ML" else header.get("SUVType") or "BW"
        factor = 1.0 if kind == "BW" else _weight_kg(header) / _normalising_mass_kg(header, kind)
        return SuvConversion(np.full(len(headers), factor), f"stored as SUV ({kind})")
    if units == "CNTS":
        tags = PHILIPS_SUV_FACTOR, PHILIPS_BQML_FACTOR
        to_suv, to_bqml = (np.array([float(_private_text(one, tag) or 0) for one in headers]) for tag in tags)
        if (to_suv > 0).all():
            return SuvConversion(to_suv, "counts, by Philips' SUV factor")
        if (to_bqml > 0).all():
            activity = _from_activity(headers)
            return SuvConversion(to_bqml * activity.factors, f"counts, by Philips' factor to {activity.rule}")
        raise UserError("SUV from counts needs Philips' scale factor (7053,1000) or (7053,1009); both are missing.")
    raise UserError(f"There is no SUV for Units {units!r}, which are not calibrated. Use a series in BQML.")


def _restate_times(header: Dataset) -> None:
    """A multi-frame file names a frame's times otherwise than a slice does."""
    if text := header.get("FrameAcquisitionDateTime"):
        header.AcquisitionDate, header.AcquisitionTime = f"{_date_time(str(text), header):%Y%m%d %H%M%S.%f}".split()
    if milliseconds := header.get("FrameAcquisitionDuration"):
        header.ActualFrameDuration = round(milliseconds)


def _as_classic(header: Dataset) -> None:
    """Restate an Enhanced PET frame's units and decay under the keywords of a classic slice."""
    codes = header.get("MeasurementUnitsCodeSequence") or [Dataset()]
    stated = str(codes[0].get("CodeValue") or codes[0].get("LongCodeValue") or header.get("RescaleType") or "")
    header.Units, header.SUVType = ENHANCED_UNITS.get(stated.lower(), (stated.upper()[:16], None))
    if header.DecayCorrected == "NO":
        header.DecayCorrection = "NONE"
    elif header.get("DecayCorrectionDateTime"):
        header.DecayCorrection = "START"
    elif header.Units == "BQML":
        raise UserError("SUV needs DecayCorrectionDateTime, which is missing.")


def _supply(header: Dataset, facts: Mapping[str, Any]) -> None:
    for column in facts.keys() & SUPPLIED.keys():
        (keyword, factor), value = SUPPLIED[column], facts[column]
        if column == "injection_time":
            _tracer(header).pop("RadiopharmaceuticalStartDateTime", None)
            keyword = keyword if len(value) == len("HHMMSS") else "RadiopharmaceuticalStartDateTime"
        text = value if isinstance(value, str) else f"{value * factor:.10g}"
        setattr(_tracer(header) if keyword.startswith("Radio") else header, keyword, text)


def suv_conversion(headers: Sequence[Dataset], facts: Mapping[str, Any] | None = None) -> SuvConversion:
    """`facts` come from a manifest, and outrank the headers."""
    try:
        for header in headers:
            _restate_times(header)
            if "Units" not in header and "DecayCorrected" in header:
                _as_classic(header)
        _supply(headers[0], facts or {})
        return _convert(headers)
    except (ValueError, TypeError) as error:
        raise UserError(f"A time or number that SUV needs is malformed: {error}") from error
    except UserError as error:
        column = next((column for column, (keyword, _) in SUPPLIED.items() if keyword in str(error)), "suv_factor")
        column = "injection_time" if "injection" in str(error) else column
        raise UserError(f"{error} A manifest's {column} can supply it.") from error
