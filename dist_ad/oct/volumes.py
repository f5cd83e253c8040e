"""B-scans that make up one volume."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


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
