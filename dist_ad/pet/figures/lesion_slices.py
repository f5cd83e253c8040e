"""Two slices through each lesion: the scan, its healed form and the map."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw
from scipy import ndimage

from dist_ad.imaging.volume import Volume, transform
from dist_ad.pet.figures.overview import DISPLAY_SUV, FOUND, UNSEEN
from dist_ad.pet.scan import BODY_SUV

MOST_LESIONS = 20
WIDTH, HEIGHT, TITLE_HEIGHT, PIXEL_MM = 180, 130, 16, 2.3
PANELS = {"suv": "PET", "healed": "Healed", "anomaly": "Map"}
#: The patient's axis that points up in each plane, and its letter. The patient's right is on the left.
PLANES = {"axial": (1, "A"), "coronal": (2, "H")}


def _plane(volume: Volume, centre_mm: np.ndarray, up: int) -> np.ndarray:
    rows, columns = np.indices((HEIGHT, WIDTH))
    points = np.tile(centre_mm, (HEIGHT, WIDTH, 1))
    points[..., 0] += (WIDTH / 2 - 0.5 - columns) * PIXEL_MM
    points[..., up] += (HEIGHT / 2 - 0.5 - rows) * PIXEL_MM
    indices = np.moveaxis(transform(np.linalg.inv(volume.affine), points), -1, 0)
    return ndimage.map_coordinates(volume.voxels, indices, np.float32, order=1, mode="grid-constant")


def _towards(middle_mm: np.ndarray, lesion_mm: np.ndarray) -> np.ndarray:
    """As near to the body's middle as keeps the lesion well inside the picture."""
    reach = 0.35 * PIXEL_MM * np.array([WIDTH, HEIGHT, 0])
    return np.clip(middle_mm, lesion_mm - reach, lesion_mm + reach)


def lesion_slices(volumes: Mapping[str, Volume], table: Sequence[Mapping[str, float]], threshold: float) -> bytes:
    """A JPEG with a row for each of the first lesions of `table`."""
    table, suv = table[:MOST_LESIONS], volumes["suv"]
    sheet = Image.new("RGB", (6 * WIDTH, TITLE_HEIGHT + HEIGHT * len(table)), "white")
    pen = ImageDraw.Draw(sheet)
    middle_mm = transform(suv.affine, np.array(ndimage.center_of_mass(suv.voxels > BODY_SUV)))
    for row, lesion in enumerate(table):
        lesion_mm, top = np.array([lesion[f"{axis}_mm"] for axis in "xyz"]), TITLE_HEIGHT + row * HEIGHT
        for side, (plane, (up, letter)) in enumerate(PLANES.items()):
            centre_mm = np.where(np.isin(range(3), (0, up)), _towards(middle_mm, lesion_mm), lesion_mm)
            inside = ndimage.binary_dilation(_plane(volumes["mask"], centre_mm, up) >= 0.5)
            for column, (name, title) in enumerate(PANELS.items(), 3 * side):
                colours, most = ("magma", 2 * threshold) if name == "anomaly" else ("gray_r", DISPLAY_SUV)
                panel = colormaps[colours](_plane(volumes[name], centre_mm, up) / most, bytes=True)[..., :3]
                sheet.paste(Image.fromarray(panel), (left := column * WIDTH, top))
                if name == "suv":
                    pen.bitmap((left, top), Image.fromarray(inside ^ ndimage.binary_erosion(inside)), FOUND)
                for text, x, y in (("R", 6, HEIGHT - 8), ("L", WIDTH - 6, HEIGHT - 8), (letter, WIDTH / 2, 7)):
                    pen.text((left + x, top + y), text, UNSEEN, anchor="mm")
                if row == 0:
                    place = left + WIDTH / 2, TITLE_HEIGHT / 2
                    pen.text(place, f"{title}, {plane}", "black", anchor="mm", font_size=12)
        pen.text((3, top + 2), f"Lesion {lesion['lesion']}", FOUND, font_size=12)
    sheet.save(jpeg := io.BytesIO(), "jpeg", quality=85, subsampling=0)
    return jpeg.getvalue()
