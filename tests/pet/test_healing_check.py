import pytest
import torch

from dist_ad.pet.space.readings import healing


@pytest.mark.parametrize("diseased", [0, 0.2, 0.4])
def test_healed_lesions_do_not_count_as_a_change_to_the_body(diseased):
    random = torch.Generator().manual_seed(0)

    def blocks():
        return torch.rand(20, 20, 20, generator=random).kron(torch.ones(3, 3, 3))

    # Changes spread evenly over 20% either way have a median size of 10%.
    healed = 0.6 * (0.8 + 0.4 * blocks())
    suv = torch.where(blocks() < diseased, 10, 0.6)
    assert healing(suv, healed)["healing"] == pytest.approx(0.1, abs=0.01)


def test_a_scan_without_a_body_has_no_reading():
    assert healing(torch.zeros(6, 6, 6), torch.zeros(6, 6, 6)) == {}
