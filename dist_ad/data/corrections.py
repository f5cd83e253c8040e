"""Tells a source's corrections from a source that is emptied or unmounted. See docs/stores.md."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from dist_ad.data.case import Case
from dist_ad.data.ledger import Ledger
from dist_ad.data.store import Store

#: A source that loses most of its cases, and more than this many, has been emptied.
MOST_CORRECTIONS = 10


def _is_behind_a_broken_link(file: str) -> bool:
    return any(path.is_symlink() and not path.exists() for path in (Path(file), *Path(file).parents))


def departures(
    store: Store[Any], held: Mapping[str, Case[Any]], source: Path, offered: Mapping[str, str]
) -> tuple[set[str], set[str], set[str]]:
    """Of the held cases that `source` no longer offers: those now held under another name, the removed, and the kept.

    `offered` has the file of each case that it does offer.
    """
    ledger, exists, files = Ledger(store.root), cache(os.path.exists), set(offered.values())
    (own, others), refused = ledger.offered(source), ledger.refused()
    own = (own & held.keys()) - ledger.newly_offered(source) - (refused.keys() - ledger.outdated().keys())
    by_image = {held[name].image_digest: name for name in sorted((offered.keys() & held.keys()) - refused.keys())}
    renamed, corrected, gone, kept = set[str](), set[str](), set[str](), set[str]()
    for name in held.keys() - offered.keys():
        case, is_only_ours = held[name], name in own and name not in others
        if (new_name := by_image.get(case.image_digest)) and (is_only_ours or not exists(case.source)):
            is_whole = is_only_ours and store.record(name)["digests"] == store.record(new_name)["digests"]
            (renamed if is_whole else corrected).add(name)
        elif name in own and case.frame is not None and case.source in files:
            corrected.add(name)
        elif is_only_ours or (name in own and not exists(case.source)):
            (kept if _is_behind_a_broken_link(case.source) else gone).add(name)
    remaining = len(own) - len(gone) - len(kept)
    if not remaining or len(gone) > max(remaining, MOST_CORRECTIONS):
        return renamed, corrected, kept | gone
    return renamed, corrected | gone, kept
