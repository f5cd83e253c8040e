"""`python -m dist_ad.bench.oct_competence MODEL SOURCE...`: whether an OCT model gives only sound verdicts.

It gives the scans of each source that are turned away, the verdicts on some of them in other forms, the verdicts on
pictures of other things, and the time that repairs and checks add to `detect`.
"""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from dist_ad.bench.oct_pictures import PAGES, SPOILED, other_pictures, save_encodings
from dist_ad.errors import UserError
from dist_ad.files import array_digest
from dist_ad.networks.runtime import Device
from dist_ad.oct.anatomy.cutout import cut_out
from dist_ad.oct.modality import OCT
from dist_ad.oct.predictor import OctPredictor
from dist_ad.oct.scan import OctCase
from dist_ad.pipeline.detect import detect
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.predictor import Predictor
from dist_ad.pipeline.shard import find_cases

SCANS_IN_EACH_FORM, VARIANTS_OF_OTHER_PICTURES, TIMED_SCANS, ROUNDS = 30, 24, 20, 3
_scores: dict[str, float] = {}


def verdict(model: Model, case: OctCase | Path) -> bool | None:
    """The networks run only where the checks pass, and once for the same pixels."""
    try:
        part = cut_out(scan := (find_cases(OCT, case)[0] if isinstance(case, Path) else case).read())
        if OCT.doubts(part.readings(), model.recipe):
            return None
        if (key := array_digest(part.pixels)) not in _scores:
            _scores[key] = model.predictor.predict(scan).score
    except UserError:
        return None
    return _scores[key] > model.recipe["threshold"]


def _evenly(cases: Sequence[OctCase], count: int) -> list[OctCase]:
    return [cases[index] for index in np.unique(np.linspace(0, len(cases) - 1, count).astype(int))]


def _saved(picture: Image.Image, path: Path, rng: np.random.Generator) -> Path:
    """A third are compressed."""
    picture.save(path := path.with_suffix(rng.choice([".png", ".png", ".jpg"])), quality=90, compress_level=1)
    return path


def _print_forms(model: Model, cases: Sequence[OctCase], folder: Path, rng: np.random.Generator) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        clean, scan = verdict(model, case), Image.fromarray(case.read().pixels)
        files = {name: _saved(form(scan, rng), folder / name, rng) for name, form in (PAGES | SPOILED).items()}
        for name, path in (files | save_encodings(scan, folder)).items():
            found = verdict(model, path)
            counts[name]["clean" if found == clean else "none" if found is None else "wrong"] += 1
    print("Clean   None  Wrong")
    for name, own in (counts | {"all forms": sum(counts.values(), Counter[str]())}).items():
        print(f"{own['clean']:5d}  {own['none']:5d}  {own['wrong']:5d}  {name}", flush=True)


def _print_time(model: Model, cases: Sequence[OctCase], folder: Path) -> None:
    plain = {name: getattr(Predictor, name) for name in ("part_to_score", "inspect", "on_whole_scan")}
    seconds = np.zeros((ROUNDS, 2))
    for turn, is_on in np.ndindex(ROUNDS, 2):
        with nullcontext() if is_on else patch.multiple(OctPredictor, **plain):
            start = time.process_time()
            detect(model, cases, folder / f"detections-{turn}-{is_on}")
            seconds[turn, is_on] = time.process_time() - start
    off, on = 1000 * np.median(seconds, axis=0) / len(cases)
    print(
        f"detect: {off:.1f} ms of CPU a scan without repairs and checks, and {on:.1f} with them ({on / off - 1:+.1%})"
    )


def main(folder: Path, sources: Sequence[Path]) -> None:
    model, rng, cases = Model(folder), np.random.default_rng(0), []
    model.predictor.ready(Device.choose(model.options.runtime))
    for source in sources:
        cases += (own := find_cases(OCT, source))
        away = [case.name for case in own if verdict(model, case) is None]
        print(f"{source}: {len(away)} of {len(own)} turned away", *away[:10], flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        _print_forms(model, _evenly(cases, SCANS_IN_EACH_FORM), Path(scratch), rng)
        others = other_pictures(VARIANTS_OF_OTHER_PICTURES, rng)
        verdicts = [(name, verdict(model, _saved(picture, Path(scratch, name), rng))) for name, picture in others]
        judged = [name for name, found in verdicts if found is not None]
        print(f"Other pictures: {len(judged)} of {len(verdicts)} get a verdict", *judged, flush=True)
        _print_time(model, _evenly(cases, TIMED_SCANS), Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(argument) for argument in sys.argv[2:]])
