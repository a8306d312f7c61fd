"""Names that can be imported, subclassed and passed around, and are refused when they are used."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from tpu_compat.errors import UnsupportedError


class Refused(type):
    """The type of such a name. Its attributes are refused likewise."""

    reason: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(cls.reason)

    def __getattr__(cls, name: str) -> Refused:
        if name.startswith("_"):
            raise AttributeError(name)
        return refused(name, cls.reason)


def refused(name: str, reason: str) -> Refused:
    return Refused(name, (), {"reason": reason})


def fill(
    module: types.ModuleType, names: Iterable[str], why: str, working: Mapping[str, object]
) -> None:
    """Refuse each of a module's names, but for those in `working`. `names` serve `import *`."""

    def member(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        spelled = f"{module.__name__}.{name}".replace("tensorflow", "tf", 1)
        value = working.get(name) or refused(name, f"{spelled} cannot run here. {why}")
        return vars(module).setdefault(name, value)

    vars(module).update(__all__=[n for n in names if not n.startswith("_")], __getattr__=member)
