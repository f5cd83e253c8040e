"""What `detect` writes for an OCT model. See docs/outputs.md."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from dist_ad.errors import reading
from dist_ad.keeping import replacing_ours
from dist_ad.oct.anatomy.roi import resize
from dist_ad.oct.figures import heat, overview
from dist_ad.oct.judge import OctJudge, by_volume, volume_score
from dist_ad.oct.scan import BScan, OctCase
from dist_ad.oct.sources.files import Spacing
from dist_ad.pipeline.modality import FAILED, OK, UNRELIABLE, Result
from dist_ad.pipeline.results import Record, Results

OVERVIEW = "overview.jpg"
#: Holds the en-face maps. No case's name starts with this character.
VOLUMES = "_volumes"
VOLUME_COLUMNS = ["volume", "source", "score", "flagged", "b_scans", "flagged_b_scans"]
VOLUME_COLUMNS += ["en_face_area_mm2", "volume_mm3", "status", "reason"]


def _write_map(path: Path, values: np.ndarray) -> None:
    tifffile.imwrite(path, values.astype(np.float32), compression="zlib", compressionargs={"level": 1}, metadata=None)


def _areas(mask: np.ndarray, spacing: Spacing | None) -> Record:
    area = int(mask.sum())
    return {"area_pixels": area, "area_mm2": spacing and round(area * spacing[0] * spacing[1], 6)}


class OctResults(Results[OctCase, BScan, Result]):
    columns, pictures = ("frame", "volume", "area_pixels", "area_mm2"), (OVERVIEW,)
    totals, mask_file = ("area_pixels", "area_mm2"), "mask.png"
    legend = "Each B-scan lies beside its map, in orange. Turquoise marks the true mask, where there is one."

    def write(self, folder: Path, case: OctCase, scan: BScan, result: Result) -> Record:
        _write_map(folder / "anomaly.tif", result.map)
        Image.fromarray(result.mask.astype(np.uint8) * 255).save(folder / "mask.png", compress_level=1)
        overview(scan, result.map, self.recipe["pixel_threshold"]).save(folder / OVERVIEW, quality=80)
        return {"spacing_mm": scan.spacing_mm} | _areas(result.mask, scan.spacing_mm)

    def identity(self, case: OctCase) -> Record:
        return super().identity(case) | {"frame": case.frame, "volume": case.volume, "position": case.position}

    def measured_again(self, record: Record) -> Record:
        areas = _areas(self.mask(record["case"]), record["spacing_mm"])
        return {} if areas.items() <= record.items() else areas

    def map(self, name: str) -> np.ndarray:
        with reading(path := self.root / name / "anomaly.tif", "map"):
            return tifffile.imread(path)

    def mask(self, name: str) -> np.ndarray:
        with reading(path := self.root / name / "mask.png", "mask"):
            return np.array(Image.open(path).convert("L")) > 0

    def facts(self, record: Record) -> tuple[dict[str, str], list[dict[str, str]], list[str]]:
        area = f"{record['area_pixels']} pixels" if record["area_mm2"] is None else f"{record['area_mm2']:.3f} mm²"
        return {"Score": f"{record['score']:.3g}", "Marked": area}, [], []

    def judge(self) -> OctJudge:
        return OctJudge()

    def _write_en_face(self, name: str, b_scans: Sequence[Record], lateral: float, between: float | None) -> np.ndarray:
        """A B-scan without a verdict leaves its row empty."""
        peaks = [self.map(own["case"]).max(0) if own["status"] == OK else np.zeros(1) for own in b_scans]
        width = next(len(row) for row in peaks if len(row) > 1)
        en_face = np.concatenate([resize(row[None], (1, width)) for row in peaks])
        with replacing_ours(self.root / VOLUMES / name) as folder:
            folder.mkdir()
            _write_map(folder / "en_face.tif", en_face)
            height = round(len(en_face) * between / lateral) if between else width
            picture = Image.fromarray(heat(np.zeros_like(en_face), en_face, self.recipe["pixel_threshold"]))
            picture.resize((width, min(max(height, 1), 4096)), Image.Resampling.NEAREST).save(folder / "en_face.png")
        return en_face

    def _write_volume(self, name: str, b_scans: Sequence[Any]) -> Record:
        """It has a verdict if no scores of the B-scans that lack one could change it."""
        row = {"volume": name, "source": b_scans[0]["source"], "b_scans": len(b_scans)}
        ok = [own for own in b_scans if own["status"] == OK]
        row["reason"] = f"{len(b_scans) - len(ok)} of its B-scans have no verdict." if len(ok) < len(b_scans) else ""
        if not ok:
            return row | {"status": FAILED if all(own["status"] == FAILED for own in b_scans) else UNRELIABLE}
        least, most = (volume_score([b["score"] if b["status"] == OK else x for b in b_scans]) for x in (0, math.inf))
        _, lateral, between = ok[0]["spacing_mm"] or (0, 0, None)
        marked = self._write_en_face(name, b_scans, lateral, between) >= self.recipe["pixel_threshold"]
        if least <= self.recipe["threshold"] < most:
            return row | {"score": least, "status": UNRELIABLE}
        return row | {
            "score": least,
            "flagged": int(least > self.recipe["threshold"]),
            "flagged_b_scans": sum(own["flagged"] for own in ok),
            "en_face_area_mm2": between and round(float(marked.sum()) * lateral * between, 6),
            "volume_mm3": between and round(sum(own["area_mm2"] or 0 for own in ok) * between, 6),
            "status": OK,
        }

    def write_tables(
        self, cases: Sequence[OctCase], failures: Mapping[str, str], skipped: Sequence[Record]
    ) -> list[Record]:
        records = super().write_tables(cases, failures, skipped)
        # A volume that was offered again is made of its present B-scans, in their present order.
        by_name, given = {own["case"]: own for own in records}, {case.volume for case in cases}
        members = [by_name[case.name] | self.identity(case) for case in cases]
        members += [own for own in records if own.get("volume") and own["volume"] not in given]
        rows = [self._write_volume(name, own) for name, own in by_volume(members).items()]
        if rows or (self.root / "volumes.csv").exists():
            self.write_table("volumes.csv", VOLUME_COLUMNS, rows)
        return records
