"""A detector in a package of its own: how it is found, frozen and missed. test_contract.py runs it."""

import re
import shutil
import sys

import pytest

from dist_ad.errors import UserError
from dist_ad.files import read_json, write_json, write_text
from dist_ad.launch.jobs import load_job
from dist_ad.pipeline import registry
from tests.support import REPOSITORY, dist_ad, in_a_process, only

EXAMPLE = REPOSITORY / "examples/own_detector"
SMALL = "size=demo", "cluster=local", "data.source=phantoms", "field_of_view.shape=16,12,32", "training.steps=2"
FEW = "data.phantoms.train=2", "data.phantoms.val=2", "data.phantoms.test=2", "data.phantoms.spacing_mm=40"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package with one entry point where Python finds it."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def package(name, entry):
        write_text(tmp_path / f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        write_text(tmp_path / f"site/{name}-1.dist-info/entry_points.txt", f"[dist_ad.detectors]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path / "site")
        registry.detector.cache_clear()

    yield package
    registry.detector.cache_clear()
    for name in [name for name in sys.modules if name.startswith("lab")]:
        del sys.modules[name]


def test_the_example_is_short_and_its_page_quotes_it_as_it_is():
    code = (EXAMPLE / "pet_example.py").read_text()
    assert len((code + (EXAMPLE / "pyproject.toml").read_text()).splitlines()) < 100
    quoted = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/own-detector.md").read_text(), re.DOTALL)
    assert len(quoted) > 3 and [block for block in quoted if block not in code] == []


def test_a_package_is_frozen_with_its_run_has_presets_and_is_named_when_it_is_gone(install, tmp_path):
    write_text(tmp_path / "site/lab/__init__.py", "")
    write_text(tmp_path / "site/lab/mine/__init__.py", (EXAMPLE / "pet_example.py").read_text())
    write_text(tmp_path / "site/lab/mine/size/demo.yaml", "width: 3")
    install("lab", "mine = lab.mine:ExampleDetector")
    job = load_job("mine", ["size=demo", "resources.denoiser.minutes=7"])
    assert (job.width, job.field_of_view.shape, job.resources["denoiser"].minutes) == (3, (40, 28, 80), 7)
    dist_ad("launch", "mine", *SMALL, *FEW, cwd=tmp_path)
    run = tmp_path / "runs/mine"
    assert only(run.glob("code/*/lab/mine/__init__.py")) and read_json(run / "model/model.json")["package"] == "lab"

    # Nothing in a model's folder is imported, whatever it is called.
    (run / "model/lab.py").write_text("raise SystemExit('it ran')")
    shutil.rmtree(tmp_path / "site")
    scans = only(run.glob("stages/phantoms-*/scans"))
    done = in_a_process("detect", ".", scans, tmp_path / "out", status=1, cwd=run / "model")
    assert "Install the package lab." in done.stderr
    # Its run and its results need no package.
    registry.detector.cache_clear()
    assert "denoiser" in dist_ad("status", run).stdout and "Report" in dist_ad("report", run).stdout


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("mine = lab_absent:Detector", "of the package lab cannot be imported: No module named 'lab_absent'"),
        ("mine = json:JSONDecoder", "no subclass of Detector"),
        ("other = json:JSONDecoder", "no detector 'mine'. Install its package"),
    ],
)
def test_a_broken_package_is_named_and_spares_the_other_jobs(install, tmp_path, entry, cause):
    install("lab", entry)
    write_text(tmp_path / "job.yaml", "job: mine")
    with pytest.raises(UserError, match=cause):
        load_job(str(tmp_path / "job.yaml"))
    write_text(tmp_path / "site.yaml", "backbone.network: resnet50.tv_in1k\nresources.outline.minutes: 5\nnodes: 2")
    assert load_job("pet_performer", [f"cluster={tmp_path / 'site.yaml'}"]).nodes == 2


def test_a_model_is_not_given_to_another_packages_detector_of_the_same_name(tiny_run, tmp_path):
    description = shutil.copytree(tiny_run / "model", tmp_path / "model") / "model.json"
    write_json(description, read_json(description) | {"package": "lab"})
    assert "of the package lab" in dist_ad("detect", tmp_path / "model", tmp_path, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("map=excess,", "map=excess[::2],", "must have the model's shape"),
        ("map=excess,", "map=excess - 1,", "negative score"),
        ("map=excess,", "map=excess.where(suv < 1, torch.nan),", "not finite"),
        (".flatten(1).mean(1)", ".flatten(1).mean(1, keepdim=True)", "one value for each sample"),
        ('name = "denoiser"', 'name, needs = "denoiser", ("resample/training",)', "has only made: .*train"),
        ('name = "denoiser"', 'name = "unet"', "weights in 'denoiser', and no stage of that name"),
        ("class Train(", "class (", "cannot be imported"),
    ],
)
def test_a_mistake_in_a_detector_is_named(install, tmp_path, right, wrong, cause):
    write_text(tmp_path / "site/lab.py", (EXAMPLE / "pet_example.py").read_text().replace(right, wrong))
    install("lab", "mine = lab:ExampleDetector")
    assert re.search(cause, dist_ad("launch", "mine", *SMALL, *FEW, cwd=tmp_path, status=1).stderr)


def test_a_new_version_of_a_detector_does_not_add_to_the_old_ones_results(tiny_run, tmp_path, monkeypatch):
    model, scans = (
        shutil.copytree(tiny_run / "model", tmp_path / "model"),
        only(tiny_run.glob("stages/phantoms-*/scans")),
    )
    arguments = "detect", model, scans / "test", tmp_path / "out"
    dist_ad(*arguments)
    write_json(model / "model.json", read_json(model / "model.json") | {"dist_ad": "9", "trained_on": "the same"})
    assert "0 of 3" in dist_ad(*arguments).stderr
    monkeypatch.setattr(registry.detector("pet_performer"), "version", 2)
    said = dist_ad(*arguments, status=1).stderr
    assert "calibrated by another version" in said and "results of another model" in said


def test_a_study_says_when_a_setting_reaches_no_stage(install, tmp_path):
    code = (EXAMPLE / "pet_example.py").read_text().replace("int = 8", "int = 8\n    gain: list[int] = []")
    write_text(tmp_path / "site/lab.py", code)
    install("lab", "mine = lab:ExampleDetector")
    assert load_job("mine", ["gain=3,4"]).gain == [3, 4]
    done = dist_ad("launch", "mine", *SMALL, *FEW, "sweep.gain=[[1],[2]]", cwd=tmp_path)
    assert "gain=1 and gain=2 differ in no setting" in done.stderr and "Is the map too faint?" in done.stderr
