"""The forms in which people save a B-scan, and pictures that are not one, for `oct_competence` and the tests."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageDraw, ImageOps
from PIL.Image import Image as Picture
from scipy import ndimage
from skimage import data

Generator = np.random.Generator
CAPTION = "DOE, Jane  01/02/1951  OD  IR 30° ART + OCT 30° (8.7 mm) ART (100) Q: 31 [HS]  " * 3
PHOTOGRAPHS = "astronaut brick camera cell chelsea clock coffee coins grass gravel horse hubble_deep_field"
PHOTOGRAPHS += " immunohistochemistry microaneurysms moon page retina rocket shepp_logan_phantom text"


def _picture(values: np.ndarray) -> Picture:
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _colour(rng: Generator) -> tuple[int, ...]:
    return tuple(rng.integers(0, 256, 3).tolist() if rng.random() < 0.5 else [int(rng.integers(30, 240))] * 3)


def framed(scan: Picture, rng: Generator, colour: Any, sides: str = "ltrb", caption: bool = False) -> Picture:
    widths = [int(length * rng.uniform(0.06, 0.35)) for length in scan.size * 2]
    left, top, right, bottom = (width * (side in sides) for side, width in zip("ltrb", widths, strict=True))
    page = ImageOps.expand(scan.convert("RGB"), (left, top, right, bottom), colour)
    if caption:
        ink = "white" if page.convert("L").getpixel((0, page.height - 1 if bottom else 0)) < 128 else "black"  # type: ignore[operator]
        size, first = min(int(rng.integers(10, 22)), (bottom or top) - 6), top + scan.height if bottom else 0
        ImageDraw.Draw(page).text((8, first + 3), CAPTION[: rng.integers(12, 120)], ink, font_size=max(size, 6))
    return page


def beside_fundus(scan: Picture, rng: Generator) -> Picture:
    fundus = Image.fromarray(data.retina()[::3, ::3])
    if rng.random() < 0.6:
        fundus = fundus.crop((80, 80, 390, 390)).convert("L")
    side, gap = int(scan.height * rng.choice([1, 1, 0.7])), int(rng.choice([0, 0, 4, 20]))
    page, is_left = Image.new("RGB", (side + gap + scan.width, scan.height)), rng.random() < 0.7
    page.paste(fundus.resize((side, side)), (0 if is_left else scan.width + gap, 0))
    page.paste(scan, (side + gap if is_left else 0, 0))
    return framed(page, rng, "black", "b", caption=True) if rng.random() < 0.6 else page


def on_a_screen(scan: Picture, rng: Generator) -> Picture:
    """A viewer's window, with a title, a list beside the scan, and a ruler under it."""
    page = Image.new("RGB", (scan.width + 330, scan.height + 220), (grey := int(rng.choice([45, 200, 255])),) * 3)
    pen, ink = ImageDraw.Draw(page), "white" if grey < 128 else "black"
    pen.rectangle((0, 0, page.width, 28), "navy")
    for top in range(8, page.height - 30, 26):
        pen.text((10, top), CAPTION[top % 30 :][:22], ink, font_size=13)
    for left in range(0, scan.width, 50):
        pen.text((240 + left, scan.height + 80), f"|{left}", ink, font_size=13)
    page.paste(scan, (240, 80))
    return page


def written_on(scan: Picture, rng: Generator) -> Picture:
    page, size = scan.convert("RGB"), int(scan.height * rng.uniform(0.035, 0.06))
    top, ink = int(rng.choice([4, scan.height - size - 6])), str(rng.choice(["white", "yellow"]))
    ImageDraw.Draw(page).text((6, top), CAPTION[: rng.integers(10, 60)], ink, font_size=size)
    return page


def false_colour(scan: Picture, rng: Generator) -> Picture:
    grey = np.array(scan)[..., None] / 255
    rainbow, heat = 1.5 - abs(4 * grey - [3, 2, 1]), 3 * grey - [0, 1, 2]
    return _picture(255 * [rainbow, heat, rainbow * (8 * grey).clip(max=1)][rng.integers(3)].clip(0, 1))


def with_lines(scan: Picture, rng: Generator) -> Picture:
    """As a viewer draws its segmentation."""
    rows = ndimage.gaussian_filter(np.array(scan) % 245, 4).argmax(0)
    page = scan.convert("RGB")
    for shift, colour in ((0, "red"), (-scan.height // 10, "lime")):
        ImageDraw.Draw(page).line(list(enumerate((ndimage.median_filter(rows, 41) + shift).tolist())), colour)
    return page


def tiled(scan: Picture, rng: Generator) -> Picture:
    tile = np.pad(np.array(scan), rng.choice([0, 0, 6]), constant_values=rng.choice([0, 255]))
    return _picture(np.tile(tile, [(2, 1), (1, 2), (2, 2), (3, 1)][rng.integers(4)]))


#: Each of these can be put right.
PAGES: dict[str, Callable[[Picture, Generator], Picture]] = {
    "white margins": lambda scan, rng: framed(scan, rng, "white"),
    "black margins": lambda scan, rng: framed(scan, rng, "black"),
    "coloured margins": lambda scan, rng: framed(scan, rng, _colour(rng)),
    "black side bars": lambda scan, rng: framed(scan, rng, "black", "lr"),
    "black letterbox": lambda scan, rng: framed(scan, rng, "black", "tb"),
    "one bar": lambda scan, rng: framed(scan, rng, _colour(rng), rng.choice(list("ltrb"))),
    "black footer": lambda scan, rng: framed(scan, rng, "black", "b", caption=True),
    "white header": lambda scan, rng: framed(scan, rng, "white", "t", caption=True),
    "captioned page": lambda scan, rng: framed(scan, rng, _colour(rng), caption=True),
    "window in a page": lambda scan, rng: framed(framed(scan, rng, "black", caption=True), rng, _colour(rng)),
    "screenshot": on_a_screen,
    "fundus panel": beside_fundus,
    "inverted": lambda scan, _: ImageOps.invert(scan),
    "inverted, black footer": lambda scan, rng: framed(ImageOps.invert(scan), rng, "black", "b", caption=True),
    "inverted, margins": lambda scan, rng: framed(ImageOps.invert(scan), rng, _colour(rng)),
    "coloured lines": with_lines,
}
#: And these cannot.
SPOILED: dict[str, Callable[[Picture, Generator], Picture]] = {
    "upside down": lambda scan, rng: scan.rotate(180) if rng.random() < 0.5 else ImageOps.flip(scan),
    "on its side": lambda scan, rng: scan.rotate(int(rng.choice([90, 270])), expand=True),
    "written on": written_on,
    "false colour": false_colour,
    "several B-scans": tiled,
}


def save_encodings(scan: Picture, folder: Path) -> dict[str, Path]:
    """Files that every viewer shows as `scan`."""
    grey, exif, paths = np.array(scan), Image.Exif(), {}

    def path(name: str, suffix: str) -> Path:
        paths[name] = folder / f"{name}.{suffix}"
        return paths[name]

    exif[ExifTags.Base.Orientation] = 6
    scan.rotate(90, expand=True).save(path("EXIF tag", "png"), exif=exif)
    scan.save(path("thumbnail page", "tif"), save_all=True, append_images=[scan.reduce(4)])
    scan.convert("LA").save(path("alpha", "png"))
    tifffile.imwrite(path("16 bits", "tif"), grey.astype(np.uint16) * 257)
    for low, high, kind in ((-0.01, 1, "f4"), (0, 1.02, "f4"), (-1, 1, "f8"), (-2, 258, "f8")):
        tifffile.imwrite(path(f"floats {low} to {high}", "tif"), (low + grey / 255 * (high - low)).astype(kind))
    return paths


def _drawings(rng: Generator) -> Iterator[tuple[str, Picture]]:
    (width, height), (paper, ink) = rng.integers(250, 700, 2).tolist(), rng.permutation([0, 255]).tolist()
    text, line, area, bars = (Image.new("L", (width, height), paper) for _ in range(4))
    lines = "\n".join(CAPTION[start:] for start in rng.integers(0, 60, rng.choice([1, 2, 4, 30])))
    ImageDraw.Draw(text).text((4, height * rng.uniform(0, 0.4)), lines, ink, font_size=int(rng.integers(10, 40)))
    rows = height * (0.5 + ndimage.gaussian_filter1d(rng.normal(size=width), rng.uniform(5, 40)))
    ImageDraw.Draw(line).line(list(enumerate(rows.tolist())), ink, int(rng.integers(1, 12)))
    for shift in np.cumsum(rng.uniform(6, 20, rng.integers(1, 7))):
        outline = [*enumerate((rows + shift).tolist()), *reversed(list(enumerate((rows + 120).tolist())))]
        ImageDraw.Draw(area).polygon(outline, int(rng.integers(40, 215)))
    for left in range(10, width, 40):
        ImageDraw.Draw(bars).rectangle((left, rows[left].clip(0, height - 30), left + 30, height - 30), 128)
    yield from {"text": text, "line chart": line, "area chart": area, "bar chart": bars}.items()
    noise = ndimage.gaussian_filter(rng.normal(size=(height, width)), rng.choice([0, 1, 4, 16], 2))
    yield "noise", _picture(rng.uniform(20, 128) + rng.uniform(10, 60) * noise / noise.std())
    yield "gradient", _picture(np.linspace(paper, ink, height)[:, None] + rng.normal(0, 8, (height, width)))


def other_pictures(count: int, rng: Generator) -> Iterator[tuple[str, Picture]]:
    """`count` variants of each, in grey, so that colour gives none away. The first is whole."""
    import pydicom.examples

    pictures = {name: _picture(255.0 * (x := getattr(data, name)()) / x.max()) for name in PHOTOGRAPHS.split()}
    for name in ("ct", "mr", "overlay", "palette_color"):
        pictures[f"DICOM {name}"] = _picture(255.0 * (x := getattr(pydicom.examples, name).pixel_array) / x.max())
    for number in range(count):
        yield from _drawings(rng)
        for name, whole in pictures.items():
            cut = rng.uniform(0, 0.3, 4) * (whole.size * 2) * bool(number)
            part = ImageOps.crop(whole.convert("L"), tuple(cut.astype(int).tolist()))
            part = part.rotate(90 * number, expand=True).resize(rng.integers(250, 700, 2).tolist())
            yield name, framed(part, rng, "black", "tb").convert("L") if number % 3 == 2 else part
