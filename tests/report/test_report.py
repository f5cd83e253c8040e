import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from dist_ad.imaging.volume import Volume
from dist_ad.pet.figures import lesion_slices as slices
from dist_ad.pet.lesions import measure
from dist_ad.pet.modality import PET
from dist_ad.pet.phantoms import phantom, write_scan
from dist_ad.pipeline.report import write_report
from dist_ad.pipeline.shard import find_cases
from dist_ad.report import page
from tests.support import detect, read_csv

HOSTILE = '<img src=x onerror="document.title=1">'


@pytest.mark.parametrize("directions", [np.eye(3), -np.eye(3)[:, [2, 0, 1]]])
def test_slices_show_the_patients_right_front_on_the_upper_left(directions):
    suv = np.full((30, 30, 30), 0.5, np.float32)
    suv[23:26, 20:23, 5:8] = 9
    scan = Volume(suv, np.diag([8, 8, 8, 1.0])).aligned_with(directions)
    hot = scan.voxels > 1
    arrays = {
        "suv": scan.voxels,
        "healed": scan.voxels.clip(max=0.5),
        "anomaly": 10 * hot.astype(np.float32),
        "mask": hot,
    }
    volumes = {name: Volume(voxels, scan.affine) for name, voxels in arrays.items()}
    sheet = Image.open(io.BytesIO(slices.lesion_slices(volumes, measure(hot, scan, arrays["anomaly"]), 5)))
    panels = np.split(np.array(sheet.convert("L"))[slices.TITLE_HEIGHT :], 6, 1)
    axial, coronal = (np.argwhere(panels[n] < 20).mean(0) - [slices.HEIGHT / 2, slices.WIDTH / 2] for n in (0, 3))
    np.testing.assert_allclose(np.array([axial, coronal]) * slices.PIXEL_MM, [[-52, -76], [0, -76]], atol=4)
    assert not (panels[1] < 20).any() and (panels[2] > 230).sum() > 30


def test_thousands_of_cases_are_all_ranked_and_the_pictures_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_PICTURE_BYTES", 100_000)
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (99, 99), np.uint8)).save(tmp_path / "a.png")
    cases = [page.CaseCard(f"case{n}", "", "", {"Score": "1"}, "", [], [], [tmp_path / "a.png"]) for n in range(5000)]
    page.write_page(tmp_path / "report.html", "", {}, {}, "", cases)
    text = (tmp_path / "report.html").read_text()
    assert "<td>5000</td><td>case4999</td>" in text and len(text) < 600_000
    assert re.findall(r'href="#(case-\d+)', text) == re.findall(r'id="(case-\d+)', text) != []


@pytest.fixture(scope="module")
def awkward(tiny_run, tmp_path_factory):
    """Results of cases whose names and paths try to be code, or to leave the folder."""
    root = tmp_path_factory.mktemp("é ü") / HOSTILE
    names = ["=1+1", "<script>alert(1)</script>", "../../escaped", "/absolute", "Zoë Ö"]
    write_scan(root / "study", phantom(3, 25, with_lesions=True))
    rows = [f'"{name}",study/SUV.nii.gz,study/CTres.nii.gz' for name in names]
    (root / "list.csv").write_text("\n".join(["case,image,ct", *rows]), encoding="utf-8")
    results = detect(tiny_run / "model", find_cases(PET, root / "list.csv"), root / "a/b/out", ["threshold=1"])
    write_report(results.root / "report.html", PET, results, {})
    return results.root


def test_names_stay_text_and_inside_the_folder(awkward):
    cases = [row["case"] for row in read_csv(awkward / "scores.csv")]
    assert len(cases) == 5 and "Zoë_Ö" in cases and all(re.fullmatch(r"\w[\w.-]*", case) for case in cases)
    assert sorted(path.parent for path in awkward.parents[2].rglob("result.json")) == sorted(awkward / c for c in cases)
    text = (awkward / "report.html").read_text()
    assert "<script" not in text and "<img src=x" not in text and not re.search(r'(src|href)="(?!data:|#)', text)


def test_a_browser_shows_every_picture_and_runs_nothing(awkward, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    # Run at the load event, which waits for every picture that is not lazy.
    probe = """<script>onload = () => document.body.textContent = [document.title,
            [...document.images].filter(image => image.naturalWidth).length, document.body.scrollWidth < 1100].join("|")
        </script>"""
    (tmp_path / "probe.html").write_text((awkward / "report.html").read_text().replace(' loading="lazy"', "") + probe)
    offline = ["--proxy-server=127.0.0.1:9", "--disable-background-networking", "--disable-component-update"]
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--window-size=1100,800"]
    command = [
        browser,
        *options,
        *offline,
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (tmp_path / "probe.html").as_uri(),
    ]
    assert (
        "PET/CT anomaly report|10|true" in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    )
