"""The report and a store's quality page, each as one HTML file that needs no network."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

from dist_ad import __version__
from dist_ad.data.store import Tile
from dist_ad.errors import reading
from dist_ad.files import TEXT, replacing

#: Past either limit a case is only a row of the table, so that the page stays quick and can be sent on.
MOST_CARDS, MOST_PICTURE_BYTES = 300, 20 << 20
MOST_UNJUDGED_CARDS = 30


@dataclass(frozen=True)
class CaseCard:
    name: str
    #: "flagged" or nothing, unless there is a reason for no verdict. Then it is the case's status.
    verdict: str
    reason: str
    #: The columns of the ranking. Every case has the same.
    facts: Mapping[str, str]
    source: str
    warnings: Sequence[str]
    table: Sequence[Mapping[str, str]]
    pictures: Sequence[Path]


def _data_url(picture: Path) -> str:
    with reading(picture, "picture"):
        content = io.BytesIO(picture.read_bytes())
        if picture.suffix != ".jpg":
            Image.open(content).convert("RGB").save(content := io.BytesIO(), "jpeg", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _with_pictures(cases: Sequence[CaseCard]) -> Iterator[tuple[CaseCard, list[str]]]:
    room = MOST_PICTURE_BYTES
    for case in cases[:MOST_CARDS]:
        urls = [_data_url(picture) for picture in case.pictures if picture.is_file()]
        if (room := room - sum(map(len, urls))) < 0:
            return
        yield case, urls


def render(template: str, path: Path, **values: object) -> None:
    environment = Environment(loader=PackageLoader("dist_ad.report", "."), autoescape=True)
    with replacing(path) as draft:
        environment.get_template(template).stream(version=__version__, **values).dump(str(draft), **TEXT)


def write_page(
    path: Path,
    title: str,
    sections: Mapping[str, Mapping[str, str]],
    metrics: Mapping[str, Any],
    legend: str,
    cases: Sequence[CaseCard],
) -> None:
    from dist_ad.report.curves import curves, data_url

    ranked, unjudged = ([case for case in cases if bool(case.reason) == lacking] for lacking in (False, True))
    shown = [case for case in unjudged if case.pictures][:MOST_UNJUDGED_CARDS]
    cards = list(_with_pictures([*shown, *ranked]))
    values: dict[str, object] = {
        "curves": data_url(lambda: curves({"": metrics})),
        "cases": ranked,
        "unjudged": unjudged,
    }
    values |= {"cards": cards[len(shown) :], "unjudged_cards": cards[: len(shown)]}
    render("page.html.jinja", path, title=title, sections=sections, legend=legend, **values)


def thumbnail(pixels: np.ndarray, size: tuple[int, int]) -> str:
    Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(content := io.BytesIO(), "jpeg", quality=70)
    return base64.b64encode(content.getvalue()).decode()


def write_quality_page(page: Path, legend: str, tiles: Iterable[Tile], refused: Mapping[str, str]) -> None:
    render("quality.html.jinja", page, title="Quality of a store", legend=legend, tiles=tiles, refused=refused)
