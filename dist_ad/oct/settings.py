"""The settings that all OCT detectors share."""

from typing import Literal

from pydantic import Field, PositiveInt

from dist_ad.config.data import Data, Phantoms
from dist_ad.config.section import Fraction, Section
from dist_ad.oct.cohort import OctCohort
from dist_ad.pipeline.detector import JobSettings, ModelSettings


class OctPhantoms(Phantoms):
    train: PositiveInt = 160
    val: int = Field(32, ge=2)
    test: int = Field(32, ge=2)


class OctData(Data):
    phantoms: OctPhantoms = OctPhantoms()


class Calibration(Section):
    #: auto uses labels and masks where the scans have them; normal uses the normal scans alone.
    rule: Literal["auto", "normal"] = "auto"
    #: The fraction of normal scans to leave unflagged, and the fraction of their pixels to leave unmarked.
    specificity: float = Field(0.95, gt=0, le=1)
    pixel_specificity: float = Field(0.9999, gt=0, le=1)


class Score(Section):
    #: l1 is the mean error over the image; peak is the highest mean error in a patch of the retina.
    kind: Literal["l1", "peak"] = "peak"
    error: Literal["absolute", "squared"] = "absolute"
    #: The map is (1 - this) x the error + this x (1 - SSIM).
    ssim_share: Fraction = 0.4


class ReconstructionSettings(ModelSettings):
    #: Scans are resized to this square.
    side: PositiveInt
    score: Score


class OctJob(JobSettings):
    data: OctData
    calibration: Calibration = Calibration()

    @property
    def cohort(self) -> OctCohort:
        return OctCohort(self.data)
