"""Keeps passwords and tokens out of the reports and the source that we write."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

MASK = "***"
_SECRET = re.compile(
    r"(?:^|[\W_])(?:pass(?:word|wd|phrase)|pwd|secret|credentials?|auth|bearer"
    r"|(?:api|access|secret|private|license|wandb)[\W_]?key)(?:$|[\W_])"
    r"|(?:^|[\W_])token$",
    re.I,
)
# A vocabulary's special words.
_NO_SECRET = re.compile(
    r"(eos|bos|sos|pad|unk|oov|start|end|stop|mask|cls|sep)[\W_]token$|^PWD$", re.I
)
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*:)[^/@\s]+(?=@)")


def is_secret(name: str) -> bool:
    """Whether a flag, a key or an environment variable of this name is likely to hold one."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", name)
    return bool(_SECRET.search(name)) and not _NO_SECRET.search(name)


def masked(words: Sequence[str]) -> list[str]:
    """A command line without the values of such flags, also inside JSON and `a=1,b=2` lists."""
    result = []
    for before, word in zip(["", *words], words):
        is_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        result.append(MASK if is_value and is_secret(before) else _within(word))
    return result


def _within(word: str) -> str:
    flag, sign, value = word.partition("=") if word.startswith("-") else ("", "", word)
    if sign and is_secret(flag):
        return f"{flag}={MASK}"
    try:
        parsed = json.loads(value)
    except ValueError:
        value = re.sub(
            r"([\w.-]+)=([^,&\s]*)", lambda m: f"{m[1]}={MASK}" if is_secret(m[1]) else m[0], value
        )
    else:
        value = value if _entries(parsed) == parsed else json.dumps(_entries(parsed))
    return flag + sign + _URL_PASSWORD.sub(rf"\1{MASK}", value)


def _entries(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: MASK if is_secret(key) else _entries(item) for key, item in value.items()}
    return [*map(_entries, value)] if isinstance(value, list) else value
