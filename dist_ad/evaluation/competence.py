"""What a model can judge: readings of a scan, and the limits that they must keep. See docs/competence.md."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: Numbers that say what a scan looks like, by name. One that cannot be taken is left out.
Readings = Mapping[str, float]
#: The lowest and highest value of each reading, as a model's description holds them. None is no limit.
Limits = Mapping[str, Sequence[float | None]]

#: With fewer readings than this, a check keeps the limits that need no training.
LEAST_SCANS = 8
#: A learned limit lies at least so many robust standard deviations from the median.
DEVIATIONS = 5
MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True, kw_only=True)
class Check:
    reading: str
    #: The test's name and what a failure means, with {value} and {limit}.
    complaint: str
    #: The limits that hold without training.
    low: float | None = None
    high: float | None = None
    #: To learn a limit: the least distance that it keeps from the median, so that another scanner's scans pass.
    below: float | None = None
    above: float | None = None
    #: The greatest distance, however much the scans vary.
    widest: float = math.inf
    #: Whether those distances are factors.
    by_ratio: bool = False

    def learn(self, values: Sequence[float]) -> tuple[float | None, float | None]:
        """The median and its absolute deviation are not moved by the odd spoiled scan among `values`."""
        forth, back = (math.log, math.exp) if self.by_ratio else (float, float)
        if len(scaled := [forth(value) for value in values if value > 0 or not self.by_ratio]) < LEAST_SCANS:
            return self.low, self.high
        median = statistics.median(scaled)
        spread = DEVIATIONS * MAD_TO_DEVIATION * statistics.median(abs(value - median) for value in scaled)
        spread = min(spread, forth(self.widest))
        low = self.low if self.below is None else back(median - max(forth(self.below), spread))
        return low, self.high if self.above is None else back(median + max(forth(self.above), spread))

    def doubt(self, value: float, limits: Limits) -> str | None:
        low, high = limits.get(self.reading, (self.low, self.high))
        passed = low if low is not None and value < low else high if high is not None and value > high else None
        return None if passed is None else self.complaint.format(value=value, limit=passed)


def learn(checks: Sequence[Check], scans: Sequence[Readings]) -> Limits:
    learnable = [check for check in checks if (check.below, check.above) != (None, None)]
    return {c.reading: c.learn([own[c.reading] for own in scans if c.reading in own]) for c in learnable}


def reason(checks: Sequence[Check], readings: Readings, limits: Limits) -> str:
    """Each test that a scan fails. It is empty for a scan that the model can judge."""
    doubts = (check.doubt(readings[check.reading], limits) for check in checks if check.reading in readings)
    return " ".join(filter(None, doubts))
