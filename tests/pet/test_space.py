import numpy as np
import pytest
import torch
from torch.testing import assert_close

from dist_ad.imaging.volume import Volume
from dist_ad.pet.phantoms import phantom
from dist_ad.pet.scan import Scan
from dist_ad.pet.settings import Augmentation, FieldOfView, Intensity, TrainingImages
from dist_ad.pet.space.augment import augment, warp
from dist_ad.pet.space.intensity import to_network, to_suv
from dist_ad.pet.space.view import view

SCAN = phantom(1, 20, with_lesions=True)
FIELD = FieldOfView(shape=(24, 16, 44), spacing_mm=(20, 20, 20), registration="none")


def test_a_centred_view_follows_the_body_and_not_the_image():
    padded = Volume(np.pad(SCAN.suv.voxels, [(30, 0), (0, 11), (25, 2)]), SCAN.suv.affine)
    np.testing.assert_array_equal(view(Scan(padded), FIELD, None).suv, view(SCAN, FIELD, None).suv)


@pytest.mark.parametrize("scale", ["log", "linear"])
def test_suv_survives_the_networks_scale(scale):
    intensity, suv = Intensity(suv_scale=scale), torch.tensor([0, 0.5, 4, 15, 40])
    assert_close(to_suv(to_network("pet", suv, intensity), intensity), suv.clamp(max=15))


def test_one_seed_warps_both_modalities_alike_and_air_stays_air():
    volume = to_network("pet", torch.from_numpy(SCAN.suv.voxels), Intensity())
    images = TrainingImages(field_of_view=FIELD, intensity=Intensity(), augmentation=Augmentation(probability=1))
    pet, ct, other = (augment(volume, m, s, images) for m, s in (("pet", 1), ("ct", 1), ("pet", 2)))
    assert torch.equal(pet, augment(volume, "pet", 1, images))
    assert 0 < (pet - ct).abs().max() < 0.25 < (pet - other).abs().max()
    assert pet[0, 0].max() == 0


def test_a_warp_of_no_size_is_a_plain_crop():
    volume, crop = torch.rand(12, 9, 15), (4, 6, 8)
    still = Augmentation(probability=1, shift_mm=0, zoom=0, elastic_mm=0)
    plain = warp(volume, 3, Augmentation(probability=0), (20, 30, 40), crop)
    assert_close(warp(volume, 3, still, (20, 30, 40), crop), plain)
