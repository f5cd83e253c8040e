"""A report as one HTML file that needs no network."""

import base64
import mimetypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader

from dist_ad import __version__
from dist_ad.files import replacing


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


def write_page(
    path: Path, title: str, sections: Mapping[str, Mapping[str, str]], legend: str, cases: Sequence[CaseCard]
) -> None:
    environment = Environment(loader=PackageLoader("dist_ad.report", "."), autoescape=True)
    environment.filters["inline"] = _data_url
    page = environment.get_template("page.html.jinja")
    with replacing(path) as draft:
        page.stream(title=title, sections=sections, legend=legend, cases=cases, version=__version__).dump(str(draft))
