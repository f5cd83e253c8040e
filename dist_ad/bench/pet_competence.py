"""How often a PET model turns away sound scans, and spoiled ones.

python -m dist_ad.bench.pet_competence MODEL SRC [key=value ...]
"""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dist_ad.bench.pet_spoiling import SOUND, SPOILED
from dist_ad.networks.runtime import Device
from dist_ad.pet.modality import PET
from dist_ad.pet.scan import Scan
from dist_ad.pipeline.model import Model
from dist_ad.pipeline.shard import find_cases


def failed_tests(model: Model, scan: Scan) -> set[str]:
    """By their names. A scan that fails one before the networks have seen it is spared them."""
    predictor = model.predictor
    reason = PET.doubts(predictor.inspect(scan, scan), model.recipe)
    reason = reason or PET.doubts(predictor.predict(scan).readings, model.recipe)
    return {name for check in PET.checks if (name := check.complaint.partition(":")[0]) + ":" in reason}


def main(folder: Path, source: Path, overrides: Sequence[str]) -> None:
    model, scans = Model(folder, overrides), [case.read() for case in find_cases(PET, source)]
    model.predictor.ready(Device.choose(model.options.runtime))
    for title, changes in (("Sound", SOUND), ("Spoiled", SPOILED)):
        total = 0
        for name, change in changes.items():
            changed = (change(scan, scans[n - 1], np.random.default_rng(n)) for n, scan in enumerate(scans))
            failed = [failed_tests(model, scan) for scan in changed]
            total += (count := sum(map(bool, failed)))
            tests = Counter(test for own in failed for test in own).most_common()
            print(f"{count:4} of {len(scans)}  {name}  {dict(tests) or ''}", flush=True)
        print(f"{title}: {total / len(scans) / len(changes):.1%} are turned away\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
