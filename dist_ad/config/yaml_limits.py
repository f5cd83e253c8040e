"""A few lines of YAML can stand for gigabytes, through aliases or ${...}. These refuse that as it begins."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import yaml

from dist_ad.errors import UserError

MAX_VALUES = 100_000
MAX_CHARACTERS = 16 << 20
#: What working out a file's ${...} may take: Python's calls and returns, and the text that is returned on the way.
MAX_STEPS, MAX_RETURNED_CHARACTERS = 4_000_000, 256 << 20


def check_aliases(text: str | bytes, origin: object) -> None:
    @cache
    def expanded(node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1, len(node.value)
        items = node.value if isinstance(node, yaml.SequenceNode) else [own for pair in node.value for own in pair]
        return 1 + sum(expanded(item)[0] for item in items), sum(expanded(item)[1] for item in items)

    values, characters = expanded(root) if (root := yaml.compose(text, yaml.SafeLoader)) else (0, 0)
    if values > MAX_VALUES or characters > MAX_CHARACTERS:
        limits = f"{MAX_VALUES:,} values or {MAX_CHARACTERS >> 20} MiB"
        raise UserError(f"{origin} holds over {limits} once its aliases are written out, too much for settings.")


class _Spent(BaseException):
    """OmegaConf would wrap or swallow an Exception."""


@contextmanager
def within_budget(origin: object) -> Iterator[None]:
    """OmegaConf has no limit and no hook for one, and its resolvers can nest in many ways, so its work is counted."""
    steps = characters = 0

    def count(_frame: object, event: str, value: object) -> None:
        nonlocal steps, characters
        steps, characters = steps + 1, characters + (len(value) if type(value) is str else 0)
        if steps > MAX_STEPS or characters > MAX_RETURNED_CHARACTERS:
            raise _Spent

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        yield
    except _Spent:
        raise UserError(f"The ${{...}} in {origin} are too many, or grow too large. Write the values out.") from None
    finally:
        sys.setprofile(before)
