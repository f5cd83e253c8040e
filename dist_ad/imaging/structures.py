"""Tells from its name whether a drawn structure is a lesion."""

import re

from dist_ad.errors import UserError

_LESION = re.compile(r"gtv|mtv|tumou?r|lesion|mass(?!eter)|neoplasm|metasta|carcinoma|lymphoma|nodule")
_MARGIN = re.compile(r"edema|ptv|ctv|margin")
_ANATOMY = re.compile(
    r"external|organ|avoidance|support|couch|body|anatomical|background|reference|skin|bone|brain|heart|lung|liver"
    r"|spleen|kidney|bladder|bowel|rectum|aorta|blood|cord|muscle"
)


class UnclearMask(UserError):
    """A mask that is whole, but may not be this scan's lesions."""


def is_lesion(name: str) -> bool | None:
    """None where the name does not say."""
    name = name.lower()
    if _MARGIN.search(name):
        return False
    return True if _LESION.search(name) else False if _ANATOMY.search(name) else None
