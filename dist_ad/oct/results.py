"""What `detect` writes for an OCT model. See docs/outputs.md."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from dist_ad.data.results import ResultsFolder
from dist_ad.errors import reading
from dist_ad.files import array_digest, replacing, write_csv
from dist_ad.oct.overview import heat, overview
from dist_ad.oct.roi import resize
from dist_ad.oct.scan import BScan, Entry

OVERVIEW = "overview.jpg"
#: Holds the en-face maps. No case's name starts with this character.
VOLUMES = "_volumes"
SCORE_COLUMNS = ("case", "source", "score", "flagged", "frame", "volume", "area_pixels", "area_mm2")
VOLUME_COLUMNS = (
    "volume",
    "source",
    "score",
    "flagged",
    "b_scans",
    "flagged_b_scans",
    "en_face_area_mm2",
    "volume_mm3",
)


def _write_map(path: Path, values: np.ndarray) -> None:
    tifffile.imwrite(path, values.astype(np.float32), compression="zlib", compressionargs={"level": 1}, metadata=None)


def volume_score(scores: Sequence[float]) -> float:
    """As high as it scores over a few B-scans in a row, so that one odd B-scan among many does not flag it."""
    length = 1 if len(scores) < 4 else 2 if len(scores) < 20 else 3
    return float(np.lib.stride_tricks.sliding_window_view(np.array(scores), length).min(1).max())


def by_volume(results: Sequence[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    volumes = defaultdict(list)
    for result in sorted(results, key=lambda result: result["position"]):
        if result["volume"]:
            volumes[result["volume"]].append(result)
    return dict(sorted(volumes.items()))


class Results(ResultsFolder):
    def is_done(self, entry: Entry) -> bool:
        return self.holds(entry, lambda: array_digest(entry.read().pixels))

    def write(self, entry: Entry, scan: BScan, score: float, values: np.ndarray) -> None:
        mask, spacing = values >= self.recipe["pixel_threshold"], scan.spacing_mm
        result = {
            "case": entry.name,
            **{key: getattr(entry, key) for key in ("source", "frame", "stamp", "volume", "position")},
            "image": array_digest(scan.pixels),
            "score": score,
            "flagged": int(score > self.recipe["threshold"]),
            "spacing_mm": spacing,
            "area_pixels": int(mask.sum()),
            "area_mm2": spacing and round(float(mask.sum()) * spacing[0] * spacing[1], 6),
        }
        with self.writing(result) as folder:
            _write_map(folder / "anomaly.tif", values)
            Image.fromarray(mask.astype(np.uint8) * 255).save(folder / "mask.png", compress_level=1)
            overview(scan, values, self.recipe["pixel_threshold"]).save(folder / OVERVIEW, quality=80)

    def map(self, case: str) -> np.ndarray:
        with reading(path := self.root / case / "anomaly.tif", "map"):
            return tifffile.imread(path)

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
            picture.resize((len(peaks[0]), min(max(height, 1), 4096)), Image.Resampling.NEAREST).save(
                folder / "en_face.png"
            )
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

    def write_scores(self, entries: Sequence[Entry]) -> None:
        current = self.retire_outdated(entries)
        write_csv(self.root / "scores.csv", SCORE_COLUMNS, current)
        # Part of a volume would pass for the whole, with too low a score.
        done, given = {result["case"]: result for result in current}, {entry.volume for entry in entries}
        partial = {entry.volume for entry in entries if entry.name not in done}
        members = [done[e.name] | {"position": e.position} for e in entries if e.volume not in partial]
        members += [result for result in current if result["volume"] not in given]
        rows = [self._write_volume(name, own) for name, own in by_volume(members).items()]
        if rows or (self.root / "volumes.csv").exists():
            write_csv(self.root / "volumes.csv", VOLUME_COLUMNS, rows)
