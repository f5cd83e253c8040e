"""A store's quality page: a thumbnail, the main figures and any warning for each case."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dist_ad.report.page import render

PAGE = "quality.html"


@dataclass(frozen=True)
class Tile:
    name: str
    #: A JPEG in base 64.
    thumbnail: str
    facts: Mapping[str, str]
    warnings: Sequence[str] = ()


def thumbnail(pixels: np.ndarray, size: tuple[int, int]) -> str:
    Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(content := io.BytesIO(), "jpeg", quality=70)
    return base64.b64encode(content.getvalue()).decode()


def write_quality_page(store: Path, legend: str, tiles: Iterable[Tile], refused: Mapping[str, str]) -> None:
    render("quality.html.jinja", store / PAGE, title="Quality of a store", legend=legend, tiles=tiles, refused=refused)
