"""A report as one HTML file that needs no network."""

import base64
import mimetypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader

from dist_ad import __version__
from dist_ad.files import TEXT, replacing

#: The cases after these are rows of a table, so that the page stays small.
MOST_PICTURES = 300


@dataclass(frozen=True)
class CaseCard:
    name: str
    flagged: bool
    facts: Mapping[str, str]
    warnings: Sequence[str]
    table: Sequence[Mapping[str, str]]
    picture: Path


def _data_url(picture: Path) -> str:
    return f"data:{mimetypes.guess_type(picture)[0]};base64,{base64.b64encode(picture.read_bytes()).decode()}"


def render(template: str, path: Path, **values: object) -> None:
    environment = Environment(loader=PackageLoader("dist_ad.report", "."), autoescape=True)
    environment.filters["inline"] = _data_url
    with replacing(path) as draft:
        environment.get_template(template).stream(version=__version__, **values).dump(str(draft), **TEXT)


def write_page(
    path: Path, title: str, sections: Mapping[str, Mapping[str, str]], legend: str, cases: Sequence[CaseCard]
) -> None:
    render(
        "page.html.jinja",
        path,
        title=title,
        sections=sections,
        legend=legend,
        cases=cases[:MOST_PICTURES],
        others=cases[MOST_PICTURES:],
    )
