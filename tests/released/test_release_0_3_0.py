"""What commit b9a6619 wrote, from a tiny study of each modality on phantoms, still opens and gives the same results."""

import numpy as np
import pytest

from dist_ad.comparison.page import compare
from dist_ad.data.tar_shards import TarShards
from dist_ad.files import read_json
from dist_ad.launch.plan import Plan
from dist_ad.oct.modality import OCT
from dist_ad.pet.modality import PET
from dist_ad.pipeline.evaluate import evaluate
from dist_ad.pipeline.shard import find_cases
from tests.support import detect, only

ARCHIVE = "release-0.3.0.tar.xz"
EXACT = ["runtime.precision=fp32"]


@pytest.mark.parametrize("variant", ["performer", "z_score", "f_anogan"])
def test_a_pet_model_gives_its_results_again_and_their_folder_takes_more(old, variant):
    run, studies = old / "pet" / variant, find_cases(PET, old / "pet/store")
    earlier, name = PET.results(run / "detections"), only(studies).name
    expected = {kind: earlier.voxels(name, kind) for kind in ("anomaly", "mask")}
    (earlier.root / name).rename(old / "earlier")
    new = detect(run / "model", studies, earlier.root, EXACT)
    for kind, voxels in expected.items():
        np.testing.assert_allclose(new.voxels(name, kind), voxels, atol=1e-3, rtol=1e-3)
    figures, published = evaluate(PET, new, studies), read_json(run / "metrics.json")
    for figure in ("dice", "best_dice_upper_bound", "auprc"):
        assert figures[figure] == pytest.approx(published[figure])


def test_an_oct_baseline_gives_its_scores_again(old):
    new = detect(old / "oct/vae/model", find_cases(OCT, old / "oct/scans"), old / "new", EXACT)
    found, expected = (
        [row["score"] for row in results.all()] for results in (new, OCT.results(old / "oct/vae/detections"))
    )
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_plans_the_suspects_and_the_figures_open(old):
    assert [list(Plan.thaw(old / modality).runs) for modality in ("pet", "oct")] == [
        ["performer", "z_score", "f_anogan"],
        ["vae", "vqgan"],
    ]
    assert TarShards(old / "pet/suspects")[0]["suspect"].shape == (4, 3, 8)
    assert "0.333" in compare([old / "pet/performer", old / "pet/z_score"], old / "page.html")
