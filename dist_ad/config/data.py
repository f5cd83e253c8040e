"""Where a job's scans come from."""

from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt

from dist_ad.config.section import NOT_IN_KEY, Section, absolute

PHANTOMS = "phantoms"


Location = Annotated[str, Field(min_length=1), AfterValidator(lambda s: s if s == PHANTOMS else absolute(s))]


def origin_of(source: str) -> str:
    return "synthetic phantoms" if source == PHANTOMS else source


class Phantoms(Section):
    """How many synthetic scans each split gets."""

    train: PositiveInt
    val: PositiveInt
    test: PositiveInt


class Data(Section):
    #: The stage that reads a source has that source's files in its key.
    source: Annotated[Location, NOT_IN_KEY]
    #: Another site's scans, all of which take the place of the test split.
    external: Annotated[Location | None, NOT_IN_KEY] = None
    #: Fractions of the patients, where the source has no split folders.
    val_share: float = Field(0.13, gt=0, lt=0.5)
    test_share: float = Field(0.12, ge=0, lt=0.5)
    #: Carry on without the cases that cannot be read or scored.
    skip_bad_cases: bool = False
    phantoms: Phantoms

    @property
    def test_listing(self) -> str:
        return "external/test.json" if self.external else "shard/test.json"
