"""One name for each tracer, however a scanner or a person spells it."""

import re

SPELLINGS = {
    "FDG": r"fdg|deoxy.{0,3}gluc",
    "PSMA": r"psma|dcfpyl|piflufolastat|gozetotide|flotufolastat",
    "DOTATATE": r"dota.?(tate|toc|noc)|edotreotide",
    "FAPI": r"fapi",
    "choline": r"cholin|\bfch\b",
    "NaF": r"\bnaf\b|sodium.?fluoride",
    "FLT": r"\bflt\b|thymidine",
    "FDOPA": r"dopa",
    "FET": r"\bfet\b|tyrosine",
    "FES": r"\bfes\b|estradiol",
    "FMISO": r"miso",
    "fluciclovine": r"fluciclovine|facbc|axumin",
    "tau": r"flortaucipir|tauvid|av.?1451|mk.?6240|pi.?2620",
    "flurpiridaz": r"flurpiridaz",
    "amyloid": r"florbeta|flutemetamol|\bpib\b|pittsburgh",
}
#: In seconds.
HALF_LIVES = {"F-18": 6586, "Ga-68": 4062, "C-11": 1222, "N-13": 598, "O-15": 122, "Rb-82": 76}
HALF_LIVES |= {"Cu-64": 45720, "Zr-89": 282280}


def known_tracer(text: str) -> str | None:
    words = text.replace("_", " ").lower()
    return next(
        (name for name, pattern in SPELLINGS.items() if re.search(rf"{pattern}|\b{name.lower()}\b", words)), None
    )


def tracer_name(text: str) -> str:
    return known_tracer(text) or text.strip().upper()


def identify(text: str, half_life_s: float | None) -> str | None:
    """From a header. An unnamed tracer goes by its nuclide, unless that is FDG's."""
    half_life_s = half_life_s or HALF_LIVES["F-18"]
    close = (name for name, own in HALF_LIVES.items() if abs(half_life_s / own - 1) < 0.05)
    nuclide = next(close, f"half-life {half_life_s / 60:.0f} min")
    name = known_tracer(text)
    # Scanners offer FDG as the default, and it is not always changed.
    return name if nuclide == "F-18" or name not in (None, "FDG") else nuclide.upper()
