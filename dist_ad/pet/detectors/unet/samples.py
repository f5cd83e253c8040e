"""What the U-Net trains and is watched on."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from dist_ad.data.order import Draw
from dist_ad.errors import UserError
from dist_ad.files import seed_from
from dist_ad.networks.weights import load_weights
from dist_ad.pet.scan import AIR_HU
from dist_ad.pet.space.atlas import Atlas
from dist_ad.pet.space.augment import crop_box, warp
from dist_ad.pet.space.volumes import Masks, Volumes, with_spacing
from dist_ad.pet.stages import ATLAS_WEIGHTS
from dist_ad.stage import StageContext
from dist_ad.train.task import Batch
from . import TrainUnet
from .features import AROUND_MM, guide, in_voxels
from .synthesis import add_lesions, smooth_noise

#: This often, a crop is the pick of so many by their unusual uptake, where a network has most to learn.
PICKING_PROBABILITY, CANDIDATES = 0.7, 4
WITHOUT_CT_PROBABILITY = 0.25
#: A multiple of the warps of `augmentation`. The network must know an organ that is out of its usual place.
WIDER_WARPS = 2
#: Uptake above this varies far more between patients than that of the other tissue.
HOT_SUV = 2
#: A voxel counts for less where lesions fill more of the cube of this side around it, so that small ones matter too.
BALANCE_MM, BALANCE = 60, 10


class WholeScans:
    """As they are, with their true masks, and those that have lesions first."""

    def __init__(self, stage: TrainUnet, context: StageContext, split: str) -> None:
        self.stage, self.scans = stage, Volumes(context, split, ("pet", "ct") if stage.use_ct else ("pet",), None)
        self.masks = Masks(context, self.scans.names, stage.images.field_of_view.shape)
        self.spacing_mm = with_spacing(stage.images, context).field_of_view.known_spacing_mm
        load_weights(atlas := Atlas(stage.images.field_of_view.shape), context.inputs[ATLAS_WEIGHTS])
        self.usual, self.guide = atlas.median.float().numpy(), guide(atlas)

    def __len__(self) -> int:
        return len(self.scans)

    def _sample(self, suv: np.ndarray, ct: np.ndarray | None, guides: Tensor, outline: np.ndarray) -> Batch:
        crowding = ndimage.uniform_filter(outline.astype(np.float32), in_voxels(BALANCE_MM, self.spacing_mm))
        arrays = {"pet": suv, "ct": np.zeros_like(suv) if ct is None else ct, "has_ct": ct is not None}
        arrays |= {"outline": outline, "weight": 1 / (1 + BALANCE * crowding)}
        return {name: torch.as_tensor(values).float() for name, values in arrays.items()} | {"guide": guides}

    def _images(self, index: int) -> tuple[Tensor, Tensor | None]:
        ct = (scan := self.scans[index]).get("ct")
        return scan["pet"], ct if ct is not None and ct.max() > AIR_HU else None

    def draw(self, draw: Draw) -> Batch:
        suv, ct = self._images(index := self.masks.with_lesions_first[draw.index])
        return self._sample(suv.numpy(), None if ct is None else ct.numpy(), self.guide, self.masks[index].numpy())


class Crops(WholeScans):
    """Bent, made hotter or noisier, and given made-up lesions. The scans' own lesions have no labels."""

    def __init__(self, stage: TrainUnet, context: StageContext, split: str) -> None:
        super().__init__(stage, context, split)
        self.crop = np.minimum(stage.crop, self.usual.shape).tolist()
        usual = stage.images.augmentation
        wider = {name: WIDER_WARPS * getattr(usual, name) for name in ("shift_mm", "zoom", "elastic_mm")}
        self.bending = usual.model_copy(update=wider)
        if not stage.lesions and not self.masks.outlined:
            raise UserError("method=supervised needs training scans with lesions in their masks, and there is none.")

    def _seed_of_crop(self, rng: np.random.Generator, suv: Tensor, seed: int) -> int:
        seeds, weights = [seed_from(seed, number) for number in range(CANDIDATES)], np.ones(CANDIDATES)
        for number in range(CANDIDATES if rng.random() < PICKING_PROBABILITY else 0):
            box = crop_box(seeds[number], suv.shape, self.crop)
            weights[number] += (suv.numpy()[box][::2, ::2, ::2] - self.usual[box][::2, ::2, ::2] - 1).clip(0, 2).sum()
        return seeds[rng.choice(CANDIDATES, p=weights / weights.sum())]

    def draw(self, draw: Draw) -> Batch:
        rng, (whole, whole_ct), most = np.random.default_rng(draw.seed), self._images(draw.index), self.stage.lesions
        seed = self._seed_of_crop(rng, whole, draw.seed)

        def cropped(volume: Tensor) -> np.ndarray:
            return warp(volume, seed, self.bending, self.spacing_mm, self.crop).numpy()

        suv = cropped(whole)
        ct = None if whole_ct is None or rng.random() < WITHOUT_CT_PROBABILITY else cropped(whole_ct)
        if rng.random() < 0.5:
            axes_mm = [np.arange(side) * mm for side, mm in zip(suv.shape, self.spacing_mm, strict=True)]
            patches = rng.uniform(0, 0.35) * smooth_noise(rng, axes_mm, rng.uniform(15, 40))
            suv = suv + (suv - HOT_SUV).clip(min=0) * np.expm1(rng.uniform(-0.5, 0.7) + patches)
        suv = suv * math.exp(rng.uniform(-0.25, 0.25))
        if most:
            beneath = suv.copy()
            outline = add_lesions(rng, suv, ct, np.array(self.spacing_mm), int(rng.integers(-(-most // 3), most + 1)))
        else:
            # What lies beneath a true lesion is unknown, so a filter that removes small peaks stands in.
            beneath = ndimage.grey_opening(suv, in_voxels(BALANCE_MM, self.spacing_mm))
            outline = cropped(self.masks[draw.index]) > 0.5
        if rng.random() < 0.4:
            suv = (suv + np.sqrt(suv) * rng.uniform(0, 0.12) * rng.standard_normal(suv.shape, np.float32)).clip(min=0)
        around = ndimage.maximum_filter(outline, [2 * reach + 1 for reach in in_voxels(AROUND_MM, self.spacing_mm)])
        # The guide is not bent along, so the network learns not to trust the registration too far.
        sample = self._sample(suv, ct, self.guide[crop_box(seed, whole.shape, self.crop)], outline)
        return sample | {"beneath": torch.from_numpy(beneath), "around": torch.from_numpy(around)}
