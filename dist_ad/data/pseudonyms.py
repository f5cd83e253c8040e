"""Keys for patients that cannot be found by trial, as they depend on a secret that no store or run holds."""

import hmac
import os
import re
import secrets
from functools import cache
from pathlib import Path

from filelock import FileLock

from dist_ad.errors import log
from dist_ad.files import DIGEST_LENGTH, replacing

VARIABLE = "DIST_AD_SECRET"


def secret_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "dist_ad", "secret")  # noqa: PTH111


def _kept_in(file: Path) -> str:
    try:
        if not file.is_file():
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # The parts of an array start together, and must agree.
            with FileLock(file.with_suffix(".lock")):
                if not file.is_file():
                    with replacing(file) as draft:
                        draft.touch(0o600)
                        draft.write_text(secrets.token_hex() + "\n")
        if secret := file.read_text().strip():
            return secret
        raise OSError("it is empty")
    except OSError as error:
        log.warning(f"{file} cannot be used ({error}), so patients get new keys in each command. Set {VARIABLE}.")
        return secrets.token_hex()


@cache
def _secret(given: str | None, *_folders: str | None) -> bytes:
    return os.fsencode(given.strip() if given else _kept_in(secret_file()))


def _keyed(text: str) -> str:
    secret = _secret(*map(os.environ.get, (VARIABLE, "XDG_CONFIG_HOME", "HOME")))
    return hmac.digest(secret, text.encode(), "sha256").hex()[:DIGEST_LENGTH]


def own_mark() -> str:
    return _keyed("")[:6]


def mark_of(key: str) -> str:
    """Tells whose secret made a key. It is empty for a plain digest."""
    return key.rpartition("-")[0]


def is_pseudonym(text: str) -> bool:
    return bool(re.fullmatch(rf"[0-9a-f]{{6}}-[0-9a-f]{{{DIGEST_LENGTH}}}", text))


def pseudonym(key: str) -> str:
    """The form in which a digest that depends on a patient's id is written down. A pseudonym stays as it is."""
    return key if mark_of(key) else f"{own_mark()}-{_keyed(key)}"
