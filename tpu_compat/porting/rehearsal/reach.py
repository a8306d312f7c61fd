"""The Python values that a function can see, which a script may change between its calls."""

from __future__ import annotations

import functools
import inspect
import types
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from absl import flags

from tpu_compat.porting.tracing.tracer import is_projects

_DEEPEST, _MOST_ITEMS, _SAMPLE = 12, 200, 4096
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic)


class Reach:
    """As they are when it is made. Two with equal `key`s saw equal values."""

    def __init__(self, *roots: object) -> None:
        self._seen: set[int] = set()
        self._setters: list[Callable[[], object]] = []
        self.key = tuple(self._key(each, (), 0) for each in roots)

    def restore(self) -> None:
        """Give each variable, entry and flag the value that it had."""
        for setter in self._setters:
            setter()

    def _key(self, value: Any, names: tuple[str, ...], depth: int) -> Hashable:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            sample = value.flat[:: max(1, value.size // _SAMPLE)]
            return value.shape, zlib.crc32(sample.tobytes())
        is_module = inspect.ismodule(value)  # of which each function sees other names
        if depth > _DEEPEST or (id(value) in self._seen and not is_module):
            return None
        self._seen.add(id(value))
        if isinstance(value, types.FunctionType):
            names = (*_names_in(value.__code__),)
        parts = (self._key(each, names, depth + 1) for each in self._parts(value, names))
        size = len(value) if isinstance(value, dict | list | tuple) else None
        kind = value.__code__ if isinstance(value, types.FunctionType) else type(value).__name__
        return kind, size, *parts

    def _parts(self, value: Any, names: tuple[str, ...]) -> Iterator[object]:
        if isinstance(value, types.FunctionType):
            for cell in value.__closure__ or ():
                if cell != types.CellType():
                    yield self._kept(setattr, cell, "cell_contents", cell.cell_contents)
            yield value.__defaults__
            yield from (
                self._entries(value.__globals__, names) if is_projects(value.__globals__) else ()
            )
        elif inspect.ismodule(value):
            yield from self._entries(vars(value), names) if is_projects(vars(value)) else ()
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif inspect.ismethod(value):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, list | tuple):
            if isinstance(value, list) and len(value) <= _MOST_ITEMS:
                self._kept(list.__setitem__, value, slice(None), [*value])
            yield from value[:_MOST_ITEMS]
        elif isinstance(value, dict):
            yield from self._entries(value, [key for key, _ in zip(value, range(_MOST_ITEMS))])
        elif isinstance(value, flags.FlagValues) or type(value).__name__ == "_FlagValuesWrapper":
            for flag in (value[name] for name in sorted(value)):
                yield self._kept(setattr, flag, "value", flag.value)
        elif isinstance(value, type):
            yield from vars(value).values() if _is_own(value) else ()
        elif _is_own(type(value)) or type(value).__name__ in (
            "Namespace",
            "SimpleNamespace",
            "HParams",
        ):
            yield from (type(value), getattr(value, "__dict__", None))

    def _entries(self, holder: dict[Any, Any], keys: Any) -> Iterator[object]:
        for key in (key for key in keys if key in holder):
            yield self._kept(dict.__setitem__, holder, key, holder[key])

    def _kept(
        self, setter: Callable[..., object], holder: object, key: object, value: object
    ) -> object:
        self._setters.append(functools.partial(setter, holder, key, value))
        return value


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _is_own(cls: type) -> bool:
    module = inspect.getmodule(cls)
    return cls.__module__ == "__main__" or bool(module and is_projects(vars(module)))
