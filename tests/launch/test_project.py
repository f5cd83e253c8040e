import pytest

from dist_ad.config.networks import Backbone
from dist_ad.config.training import Lpips
from dist_ad.errors import UserError
from dist_ad.launch.jobs import init, load_job
from dist_ad.train import pretrained


def test_edited_jobs_and_presets_count_and_are_never_overwritten(tmp_path, monkeypatch):
    written, _ = init(tmp_path / "my work")
    job, preset = (
        tmp_path / "my work" / name for name in ("jobs/pet_performer.yaml", "configs/pet_performer/size/demo.yaml")
    )
    job.write_text(job.read_text() + "seed: 7\n")
    preset.write_text(preset.read_text() + "sampling: {decodes: 9}\n")
    assert written > 30 and init(tmp_path / "my work") == (0, [job, preset])
    for folder, name in ((tmp_path, "my work/jobs/pet_performer.yaml"), (tmp_path / "my work", "pet_performer")):
        monkeypatch.chdir(folder)
        settings = load_job(name, ["size=demo"])
        assert (settings.seed, settings.sampling.decodes) == (7, 9)
    preset.write_text("sampling: {decode: 9}")
    with pytest.raises(UserError, match=r"demo\.yaml: unknown key"):
        load_job("pet_performer", ["size=demo"])


def test_fetched_weights_serve_a_machine_with_no_network(tmp_path, monkeypatch):
    def download(name):
        (tmp_path / name).write_text(name)
        return tmp_path / name

    def offline(*_):
        raise OSError("no route")

    monkeypatch.setattr(pretrained, "_timm", download)
    monkeypatch.setattr(pretrained, "_alexnet", offline)
    with pytest.raises(UserError, match="alexnet could not be downloaded"):
        list(pretrained.fetch([], tmp_path / "weights"))
    monkeypatch.setattr(pretrained, "_timm", offline)
    monkeypatch.setenv("DIST_AD_WEIGHTS", str(tmp_path / "weights"))
    assert pretrained.lpips_weights(Lpips(network="vgg")).read_text() == "vgg16.tv_in1k"
    assert pretrained.backbone_weights(Backbone()).read_text() == "resnet18.tv_in1k"
    with pytest.raises(UserError, match="dist-ad fetch alexnet --to"):
        pretrained.lpips_weights(Lpips())
