"""What `detect` writes for an OCT model. See docs/outputs.md."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from dist_ad.errors import reading
from dist_ad.files import replacing, write_csv
from dist_ad.oct.anatomy.roi import resize
from dist_ad.oct.figures import heat, overview
from dist_ad.oct.judge import OctJudge, by_volume, volume_score
from dist_ad.oct.scan import BScan, OctCase
from dist_ad.pipeline.modality import Result
from dist_ad.pipeline.results import Record, Results

OVERVIEW = "overview.jpg"
#: Holds the en-face maps. No case's name starts with this character.
VOLUMES = "_volumes"
VOLUME_COLUMNS = ["volume", "source", "score", "flagged", "b_scans", "flagged_b_scans"]
VOLUME_COLUMNS += ["en_face_area_mm2", "volume_mm3"]


def _write_map(path: Path, values: np.ndarray) -> None:
    tifffile.imwrite(path, values.astype(np.float32), compression="zlib", compressionargs={"level": 1}, metadata=None)


class OctResults(Results[OctCase, BScan, Result]):
    columns, pictures = ("frame", "volume", "area_pixels", "area_mm2"), (OVERVIEW,)
    legend = "Each B-scan lies beside its map, in orange. Turquoise marks the true mask, where there is one."

    def write(self, folder: Path, case: OctCase, scan: BScan, result: Result) -> Record:
        _write_map(folder / "anomaly.tif", result.map)
        Image.fromarray(result.mask.astype(np.uint8) * 255).save(folder / "mask.png", compress_level=1)
        overview(scan, result.map, self.recipe["pixel_threshold"]).save(folder / OVERVIEW, quality=80)
        area, spacing = int(result.mask.sum()), scan.spacing_mm
        areas = {"area_pixels": area, "area_mm2": spacing and round(area * spacing[0] * spacing[1], 6)}
        return {"frame": case.frame, "volume": case.volume, "position": case.position, "spacing_mm": spacing} | areas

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

    def _write_volume(self, name: str, b_scans: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        peaks = [self.map(result["case"]).max(0) for result in b_scans]
        en_face = np.concatenate([resize(row[None], (1, len(peaks[0]))) for row in peaks])
        threshold, score = self.recipe["pixel_threshold"], volume_score([result["score"] for result in b_scans])
        _, lateral, between = b_scans[0]["spacing_mm"] or (0, 0, None)
        with replacing(self.root / VOLUMES / name) as folder:
            folder.mkdir()
            _write_map(folder / "en_face.tif", en_face)
            height = round(len(en_face) * between / lateral) if between else len(peaks[0])
            picture = Image.fromarray(heat(np.zeros_like(en_face), en_face, threshold))
            size = len(peaks[0]), min(max(height, 1), 4096)
            picture.resize(size, Image.Resampling.NEAREST).save(folder / "en_face.png")
        return {
            "volume": name,
            "source": b_scans[0]["source"],
            "score": score,
            "flagged": int(score > self.recipe["threshold"]),
            "b_scans": len(b_scans),
            "flagged_b_scans": sum(result["flagged"] for result in b_scans),
            "en_face_area_mm2": between and round(float((en_face >= threshold).sum()) * lateral * between, 6),
            "volume_mm3": between and round(sum(result["area_mm2"] or 0 for result in b_scans) * between, 6),
        }

    def write_tables(self, cases: Sequence[OctCase]) -> list[Record]:
        current = super().write_tables(cases)
        # Part of a volume would pass for the whole, with too low a score.
        done, given = {result["case"]: result for result in current}, {case.volume for case in cases}
        partial = {case.volume for case in cases if case.name not in done}
        members = [done[e.name] | {"position": e.position} for e in cases if e.volume not in partial]
        members += [result for result in current if result["volume"] not in given]
        rows = [self._write_volume(name, own) for name, own in by_volume(members).items()]
        if rows or (self.root / "volumes.csv").exists():
            write_csv(self.root / "volumes.csv", VOLUME_COLUMNS, rows)
        return current
