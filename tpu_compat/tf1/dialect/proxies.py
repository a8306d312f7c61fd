"""What a module gets in place of `tensorflow` when it is TF1, or when we cannot tell."""

from __future__ import annotations

import functools
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat.errors import AmbiguousDialectError
from tpu_compat.tf1.dialect import call_differences
from tpu_compat.tf1.dialect.detect import MISSING, NEUTRAL, parameters
from tpu_compat.types import Tensor

TF1_VERSION = "1.15.5"


class Tf1Proxy(types.ModuleType):
    """TensorFlow 1.15, as far as tf.compat.v1 and our table go."""

    def __init__(self) -> None:
        super().__init__("tensorflow")
        self.__version__ = self.VERSION = TF1_VERSION
        self.version = types.SimpleNamespace(**{**vars(tf.version), "VERSION": TF1_VERSION})
        self.__spec__ = tf.__spec__

    def __getattr__(self, name: str) -> Any:
        if name == "contrib":
            return importlib.import_module("tensorflow.contrib")
        if name in NEUTRAL or name in ("__file__", "__path__"):
            return getattr(tf, name)
        return getattr(tf.compat.v1, name)

    def __dir__(self) -> list[str]:
        return [*dir(tf.compat.v1), "contrib", "estimator"]


class UndecidedProxy(types.ModuleType):
    """Serves what both dialects agree on, and refuses a call whose meaning differs."""

    def __init__(self, old: Any, new: Any, owner: str, reason: str, prefix: str = "") -> None:
        super().__init__(f"tensorflow.{prefix}".rstrip("."))
        self.__spec__ = new.__spec__
        self._proxy_of = (old, new, owner, reason, prefix)

    def __getattr__(self, name: str) -> Any:
        old_module, new_module, owner, reason, prefix = self._proxy_of
        new = getattr(new_module, name, MISSING)
        if new is MISSING:
            return getattr(old_module, name)
        if name.startswith("__") or (not prefix and name in (*NEUTRAL, "version")):
            return new
        old = getattr(old_module, name, new)
        if isinstance(new, types.ModuleType):
            same = old is new
            value = new if same else UndecidedProxy(old, new, owner, reason, f"{prefix}{name}.")
        elif old is new and not (
            callable(new) and call_differences.can_differ(prefix + name, old, new)
        ):
            value = new
        else:
            value = _guard(prefix + name, old, new, f"{owner} does not show which it is: {reason}")
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return dir(self._proxy_of[1])


def _guard(name: str, old: Any, new: Any, doubt: str) -> Any:
    def refuse(how: str | None) -> None:
        if how:
            raise AmbiguousDialectError(
                f"tf.{name} means different things in TF1 and TF2 ({how}), and {doubt}. "
                "Say which with `--api tf1` or `--api tf2`, or install(api=...)."
            )

    def refuse_if_different(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        refuse(call_differences.difference(name, old, new, len(args), kwargs))
        if name == "where" and args and _selects_rows(*args[:2]):
            refuse("with a vector as condition, TF1 selects rows and TF2 broadcasts")

    def call(*args: Any, **kwargs: Any) -> Any:
        refuse_if_different(args, kwargs)
        accepted = parameters(new)
        only_tf1 = accepted is not None and not set(kwargs) <= set(accepted)
        result = (old if only_tf1 else new)(*args, **kwargs)
        if name in ("cond", "case") and isinstance(result, list | tuple) and len(result) == 1:
            refuse(None if "strict" in kwargs else "TF1 unpacks a list of one")
        return result

    if not inspect.isclass(new):
        return functools.wraps(new)(call) if callable(new) else new
    # An `except` clause would not take the guard for the class itself.
    if issubclass(new, BaseException) or not call_differences.can_differ(name, old, new):
        return new
    return _guarded_class(new, call, refuse_if_different)


def _guarded_class(real: Any, make: Callable[..., Any], check: Callable[..., None]) -> type:
    """Stands for `real`: it makes real instances, passes isinstance, and can be subclassed."""

    class Standing(type(real)):  # type: ignore[misc]
        """Subclasses of the guard behave as any class does."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (make if cls is guard else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return (
                isinstance(instance, real) if cls is guard else super().__instancecheck__(instance)
            )

        def __subclasscheck__(cls, other: type) -> bool:
            return real in other.__mro__ if cls is guard else super().__subclasscheck__(other)

    @functools.wraps(real.__init__)
    def initialize(self: object, *args: Any, **kwargs: Any) -> None:
        check(args, kwargs)
        super(guard, self).__init__(*args, **kwargs)

    guard: Any = Standing(real.__name__, (real,), {"__init__": initialize})
    return guard


def _selects_rows(condition: Tensor, x: Tensor | None = None) -> bool:
    def rank(value: Tensor) -> int:
        return tf.convert_to_tensor(value).shape.rank or 0

    return x is not None and rank(condition) == 1 and rank(x) > 1
