"""What the U-Net sees of each voxel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dist_ad.ops.peaks import nearby_peak
from dist_ad.pet.space.atlas import Atlas

#: SUV is also given as a fraction of the highest within each of these distances.
PEAK_REACHES_MM = (6, 18)
INPUTS = 10 + len(PEAK_REACHES_MM)
#: The uptake beneath a lesion is learned, and healed, up to this distance from it.
AROUND_MM = 12


def in_voxels(reach_mm: float, spacing_mm: Sequence[float]) -> list[int]:
    return [max(1, round(reach_mm / side)) for side in spacing_mm]


def guide(atlas: Atlas) -> Tensor:
    """(*field, 5): the usual and the high uptake of each voxel, and where it is."""
    usual = atlas.median.float()
    where = (2 * torch.arange(side, device=usual.device) / side - 1 for side in usual.shape)
    return torch.stack([usual.log1p(), (usual + atlas.spread).log1p(), *torch.meshgrid(*where, indexing="ij")], -1)


def features(suv: Tensor, ct: Tensor, has_ct: Tensor, guides: Tensor, spacing_mm: Sequence[float]) -> Tensor:
    """From (batch, x, y, z) of SUV and HU to (batch, x, y, z, INPUTS), each of about unit size."""
    fractions = [3 * suv / (nearby_peak(suv, in_voxels(reach, spacing_mm)) + 0.5) - 1.5 for reach in PEAK_REACHES_MM]
    given, uptake = has_ct.view(-1, 1, 1, 1).expand_as(suv), suv.log1p()
    density = given * (ct / 500).clamp(-2, 2), given * (ct / 100).clamp(-1.5, 1.5), given
    excess = 2 * (uptake - guides[..., 1]).relu()
    return torch.cat([torch.stack([2 * uptake - 1, excess, *fractions, *density], -1), guides], -1)
