"""The U-Net in a job, and the scans that it lets a model take."""

import shutil

import numpy as np
import pytest

from dist_ad.api import UserError, load_model
from dist_ad.files import read_json
from dist_ad.imaging.volume import Volume
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pet.scan import BODY_SUV, Scan
from tests.support import TINY, board, dist_ad, only, read_csv, weights

SMALL = "size=demo", "cluster=local", "field_of_view.shape=16,12,32", "unet.training.steps=3", "runtime.device=cpu"


@pytest.fixture(scope="module")
def joined_run(tiny_run, once):
    """Fine-tuned from a model that has no U-Net."""

    def launch(run):
        done = dist_ad("launch", *TINY, f"run_dir={run}", "method=default", f"init_from={tiny_run / 'model'}")
        assert done.stderr.count("has no such network") == 1

    return once("joined", launch)


def cohort(folder, with_ct, masked=("train", "val", "test")):
    for number, split in enumerate(["train"] * 4 + ["val"] * 3 + ["test"] * 2):
        scan = phantom(number, 25, with_lesions=number % 2 == 0)
        mask = scan.mask if split in masked else None
        write_scan(folder / split / str(number), Scan(scan.suv, scan.ct if number in with_ct else None, mask))
    return f"data.source={folder}"


def test_scans_with_and_without_ct_train_one_model_and_true_masks_play_no_part(tmp_path):
    options = "launch", "pet_unet", *SMALL, f"run_dir={tmp_path / 'run'}"
    dist_ad(*options, cohort(tmp_path / "scans", {0, 1, 2, 4, 7}))
    assert [row["score"] != "" for row in read_csv(tmp_path / "run/detections/scores.csv")] == [True, True]
    assert "unet: already finished" in dist_ad(*options, cohort(tmp_path / "other", {0, 1, 2, 4, 7}, ["train"])).stderr
    for folder in (*tmp_path.glob("run/stages/unet-*"), *tmp_path.glob("run/checkpoints/*")):
        shutil.rmtree(folder)
    for folder in tmp_path.glob("run/stages/resample-*/masks/*/"):
        shutil.move(folder, folder.with_name(f"not-{folder.name}"))
    before = weights(tmp_path / "run")
    assert "unet: finished" in dist_ad(*options, f"data.source={tmp_path / 'scans'}").stderr
    assert weights(tmp_path / "run") == before


def test_the_ceiling_trains_on_true_masks(tmp_path):
    options = "launch", "pet_unet", *SMALL, f"run_dir={tmp_path / 'run'}"
    unmasked = cohort(tmp_path / "unmasked", range(9), ["val"])
    assert "needs training scans with lesions" in dist_ad(*options, unmasked, "method=supervised", status=1).stderr
    assert "unet: finished" in dist_ad(*options, cohort(tmp_path / "scans", range(9)), "method=supervised").stderr


def test_a_cohort_that_mostly_lacks_ct_is_told_how_to_do_without(tmp_path):
    done = dist_ad(
        "launch", "pet_unet", *SMALL, cohort(tmp_path / "scans", {0}), f"run_dir={tmp_path / 'run'}", status=1
    )
    assert "Only 1 of the 4 training scans have a CT. Add more, or set unet.use_ct=false." in done.stderr


def test_the_performers_model_takes_a_scan_without_ct_and_assesses_it_to_the_edge_of_the_body(joined_run):
    model, scan = load_model(joined_run / "model"), phantom(0, 25, with_lesions=False)
    whole, alone = model.score(scan), model.score(Scan(scan.suv))
    assert (
        whole.marked_fraction > 0 == alone.marked_fraction and "has no CT" in alone.warnings[-1] not in whole.warnings
    )
    # An arm that is held out, beyond the field's 400 mm.
    suv = np.pad(scan.image, [(0, 6), (0, 0), (0, 0)])
    suv[10:, 5:7, 20:22] = 0.6
    result = model.score(Scan(Volume(suv, scan.suv.affine)))
    assert result.assessed[..., 20:22][suv[..., 20:22] > BODY_SUV].all()


def test_a_performer_without_a_unet_still_refuses_a_scan_without_ct(tiny_run):
    with pytest.raises(UserError, match="This model attends to CT"):
        load_model(tiny_run / "model").score(Scan(phantom(0, 25, with_lesions=False).suv))


def test_tensorboard_shows_healed_pictures_and_dice_of_both_networks(joined_run):
    for stage in ("unet", "performer"):
        events = board(only(joined_run.glob(f"tensorboard/{stage}-*")))
        assert events.Images("validation/picture/healed") and 0 <= events.Scalars("validation/dice")[-1].value <= 1


@pytest.mark.slow
def test_it_learns_to_find_lesions_that_other_code_made_and_needs_no_masks_for_its_thresholds(tmp_path):
    options = "launch", "pet_unet", "size=demo", "cluster=local", "data.source=phantoms", f"run_dir={tmp_path}"
    dist_ad(*options)
    with_masks = read_json(tmp_path / "metrics.json")
    assert with_masks["dice"] > 0.7 and with_masks["auprc"] > 3 * with_masks["suv_threshold_auprc"]
    dist_ad(*options, "calibration.rule=unlabelled")
    assert read_json(tmp_path / "metrics.json")["dice"] > 0.9 * with_masks["dice"]
