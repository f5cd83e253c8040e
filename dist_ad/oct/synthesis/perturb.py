"""Makes negatives from normal scans: swollen or bent layers, dark fluid and bright deposits, all inside the retina."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dist_ad.oct.synthesis.randomness import Randomness, box_blur


@dataclass(frozen=True)
class Negative:
    """Each is (batch, 1, height, width), from 0 to 1."""

    image: Tensor
    retina: Tensor
    fluid: Tensor
    #: Tissue that is abnormal in any other way.
    altered: Tensor


def _bounds(retina: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The retina's first row and its thickness in each column, smoothed."""
    total, thickness = (box_blur(x.sum(2, keepdim=True), 1, 9) for x in (retina * rows, retina))
    return total / thickness.clamp(min=1e-3) - thickness / 2, thickness


def _stretch(
    scan: Negative, random: Randomness, centre: Tensor, reach: Tensor, lift: Tensor
) -> tuple[Negative, Tensor]:
    """Lift what lies above the band `centre` +- `reach`. Also returns each pixel's place in the band, from -1 to 1."""
    height, width = scan.image.shape[2:]
    across = (centre + reach - random.rows) / (2 * reach + lift).clamp(min=1)
    # Whole rows, since interpolation would smooth the speckle and give the change away.
    source = (random.rows + lift * across.clamp(0, 1)).round().clamp(0, height - 1).long()
    layers = torch.cat([scan.image, scan.retina, scan.fluid, scan.altered], 1)
    image, *masks = layers.gather(2, source.expand_as(layers)).split(1, 1)
    # So would repeated rows: in the band, each row borrows its speckle from further along.
    smooth = box_blur(image, 1, 5)
    borrowed = (random.columns + random.uniform(-8, 8, (height, 1))).clamp(0, width - 1).long()
    place = 2 * across - 1
    image = torch.where((place.abs() < 1) & (lift > 1), smooth + (image - smooth).gather(3, borrowed), image)
    return Negative(image, *masks), place


def _bump(random: Randomness, centre: Tensor, half_width: Tensor) -> Tensor:
    """1 at `centre`, and 0 from `half_width` on."""
    return (1 - ((random.columns - centre) / half_width).square()).clamp(min=0)


def _darken(scan: Negative, random: Randomness, field: Tensor, dark: Tensor) -> Negative:
    """Fluid where `field` is above 0. It is between the vitreous and the tissue in grey, and keeps some speckle."""
    fraction = (0.5 + field * random.log_uniform(2, 10)).clamp(0, 1) * scan.retina
    smooth = box_blur(scan.image, 3, 5)
    around = (smooth * fraction).sum((2, 3), keepdim=True) / fraction.sum((2, 3), keepdim=True).clamp(min=1)
    tissue = torch.minimum(smooth, around).lerp(around, random.uniform(0, 0.8))
    fluid = dark.lerp(tissue, random.uniform(-0.1, 0.6).clamp(min=0)) + (scan.image - smooth) * random.uniform(0.3, 1)
    return replace(scan, image=scan.image.lerp(fluid, fraction), fluid=torch.maximum(scan.fluid, fraction))


def _oedema(
    scan: Negative, random: Randomness, at: Tensor, size: Tensor, dark: Tensor, depths: Sequence[float]
) -> Negative:
    """A swollen band, in which cysts may lie between thin walls. `size` is the retina's thickness, or 0 for none."""
    top, thickness = _bounds(scan.retina, random.rows)
    extent, unit = random.log_uniform(0.06, 1), size.clamp(min=1)
    half_width = unit * (0.15 + 3 * extent) * random.uniform(0.6, 1.4)
    bump = _bump(random, at + half_width * random.uniform(-0.3, 0.3), half_width * 1.3) * (thickness > 1)
    lift = size * extent * random.uniform(0.15, 1.3) * bump.square()
    centre, reach = top + thickness * random.uniform(depths[0], depths[1]), thickness * random.uniform(0.04, 0.14)
    scan, place = _stretch(scan, random, centre, reach, lift)
    swollen = (place.abs() < 1) * (lift / unit * 10 - 0.7).clamp(0, 1) * scan.retina
    scan = replace(scan, altered=torch.maximum(scan.altered, swollen))

    cell = unit * (0.06 + 0.35 * extent.sqrt() * random.uniform(0.2, 1))
    rows = (random.rows - centre) / (cell * random.log_uniform(1, 4))
    walls = random.clouds(rows, random.columns / cell + rows * random.uniform(-0.5, 0.5)).abs()
    pocket = (1 - place.square() * random.log_uniform(0.9, 2.5) - (1 - bump) * random.uniform(1, 3)).clamp(min=-2)
    mottle = random.clouds(random.rows / (0.12 * unit), random.columns / (0.08 * unit))
    scan = replace(scan, image=scan.image + (scan.image - dark) * swollen * mottle * random.uniform(0, 0.25))
    field = pocket * 0.7 + (walls.clamp(max=0.7) - 0.7) * random.uniform(0.3, 2.2) + mottle * random.uniform(0, 0.12)
    return _darken(scan, random, torch.where(random.happens(0.85) & (size > 0) & (bump > 0), field, -1), dark)


def _detachment(scan: Negative, random: Randomness, at: Tensor, size: Tensor, dark: Tensor, depth: float) -> Negative:
    """A dome of fluid that lifts the retina off the epithelium."""
    top, thickness = _bounds(scan.retina, random.rows)
    extent = random.log_uniform(0.15, 1)
    bump = _bump(random, at, size.clamp(min=1) * extent * random.uniform(1, 2.5)) * (thickness > 1)
    lift = size * extent * random.uniform(0.3, 0.7) * bump**1.5
    scan, place = _stretch(scan, random, top + thickness * depth, torch.ones_like(lift), lift)
    return _darken(scan, random, torch.where(lift > 1.5, (1 - place.abs()) * lift / 10, -1), dark)


def _bends(scan: Negative, random: Randomness, at: Tensor, size: Tensor, depth: float) -> Negative:
    """Humps in the layers, from the epithelium up."""
    top, thickness = _bounds(scan.retina, random.rows)
    unit = size.clamp(min=1)
    humps = random.clouds(torch.zeros_like(at), random.columns / (unit * random.log_uniform(0.12, 0.8))).abs()
    bump = _bump(random, at, unit * random.log_uniform(0.4, 2.5)) * (thickness > 1)
    lift = size * random.uniform(0.08, 0.3) * humps.clamp(max=1.5) * bump
    scan, place = _stretch(scan, random, top + thickness * depth, thickness * 0.02, lift)
    moved = (place > -1) & (place < 1 + 0.3 * unit / lift.clamp(min=1)) & (lift > 0.05 * unit)
    scan = replace(scan, altered=torch.maximum(scan.altered, moved.float()))
    # The outer nuclear layer gives way, so the inner layers follow only in part.
    sinking = (lift - box_blur(lift, 1, 21) * random.uniform(0.3, 1)) * random.uniform(0.5, 1.5).clamp(max=1)
    middle = top + thickness * depth * 0.6 - lift
    return _stretch(scan, random, middle, 0.25 * depth * thickness, -sinking)[0]


def _deposits(scan: Negative, random: Randomness, at: Tensor, size: Tensor) -> Negative:
    """Bright specks and clumps, with their shadows."""
    top, thickness = _bounds(scan.retina, random.rows)
    unit = size.clamp(min=1)
    depth = (random.rows - top) / thickness.clamp(min=1)
    near = _bump(random, at, unit * random.log_uniform(0.4, 3)) - ((depth - random.uniform(0.4, 0.65)) / 0.25).square()
    grain = unit * random.log_uniform(0.04, 0.12)
    field = random.clouds(random.rows / grain, random.columns / grain) + 1.5 * near - random.uniform(2.2, 3.2)
    fraction = (0.5 + 1.5 * field).clamp(0, 1) * (near > -0.3) * (size > 0) * scan.retina
    bright = box_blur(scan.image, 1, 5).amax((2, 3), keepdim=True) * random.uniform(0.7, 1.05)
    shade = (-fraction.cumsum(2) / unit * random.uniform(0, 5)).exp()
    image = (scan.image * shade).lerp(bright, fraction)
    return replace(scan, image=image, fluid=scan.fluid * (1 - fraction), altered=torch.maximum(scan.altered, fraction))


@torch.no_grad()
def perturb(
    images: Tensor, retinas: Tensor, seeds: Sequence[int], epithelium: float, deposits: bool, spare: float = 0
) -> Negative:
    """`epithelium` is that layer's depth, as a fraction of the mask's. A fraction `spare` of the images are left."""
    with torch.autocast(images.device.type, enabled=False):
        random, nothing = Randomness(seeds, "perturb", images), torch.zeros_like(images)
        scan = Negative(images, retinas.float(), nothing, nothing)
        top, thickness = _bounds(scan.retina, random.rows)
        size = thickness.quantile(0.6, dim=3, keepdim=True) * epithelium * ~random.happens(spare)
        vitreous = ((random.rows - top + 8).abs() < 5) * (thickness > 1)
        dark = (images * vitreous).sum((2, 3), keepdim=True) / vitreous.sum((2, 3), keepdim=True).clamp(min=1)
        # Of a few random columns, the one with the plainest epithelium: no lesion is put on the optic disc.
        outermost = (random.rows - top - thickness * epithelium).abs() < 0.12 * thickness
        plainness = box_blur((images * outermost).amax(2, keepdim=True), 1, 21)
        offered = (images.shape[3] * random.uniform(0.1, 0.9, (1, 3))).long()
        enough = plainness.gather(3, offered).minimum(0.8 * plainness.amax(3, keepdim=True))
        at, kind = offered.gather(3, enough.argmax(3, keepdim=True)).float(), random.uniform(0, 1)

        def either(main: Tensor, otherwise: float) -> Tensor:
            return size * (main | random.happens(otherwise))

        outer, inner = ([epithelium * depth for depth in band] for band in ((0.5, 0.7), (0.3, 0.5)))
        scan = _bends(scan, random, at, either(kind < 0.12, 0.02), epithelium)
        scan = _detachment(scan, random, at, either((kind >= 0.12) & (kind < 0.2), 0.05), dark, 0.87 * epithelium)
        scan = _oedema(scan, random, at, either((kind >= 0.2) & (kind < 0.65), 0.1), dark, outer)
        scan = _oedema(scan, random, at, either(kind >= 0.65, 0.3), dark, inner)
        return _deposits(scan, random, at, size * random.happens(0.4)) if deposits else scan
