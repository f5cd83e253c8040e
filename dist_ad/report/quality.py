"""A store's quality page: a thumbnail, the main figures and any warning for each case."""

import base64
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from dist_ad.data.store import Tile
from dist_ad.report.page import render

PAGE = "quality.html"


def thumbnail(pixels: np.ndarray, size: tuple[int, int]) -> str:
    Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(content := io.BytesIO(), "jpeg", quality=70)
    return base64.b64encode(content.getvalue()).decode()


def write_quality_page(store: Path, legend: str, tiles: Iterable[Tile], refused: Mapping[str, str]) -> None:
    render("quality.html.jinja", store / PAGE, title="Quality of a store", legend=legend, tiles=tiles, refused=refused)
