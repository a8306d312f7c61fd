"""What a module gets in place of `tensorflow` when it is TF1, or when we cannot tell."""

from __future__ import annotations

import functools
import importlib
import inspect
import types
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
        if old is new:
            value = new
        elif isinstance(new, types.ModuleType):
            value = UndecidedProxy(old, new, owner, reason, f"{prefix}{name}.")
        else:
            value = _guard(prefix + name, old, new, f"{owner} does not show which it is: {reason}")
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return dir(self._proxy_of[1])


def _guard(name: str, old: Any, new: Any, doubt: str) -> Any:
    def refuse_if_different(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        how = call_differences.difference(name, old, new, len(args), kwargs)
        if name == "where" and args and _selects_rows(*args[:2]):
            how = "with a vector as condition, TF1 selects rows and TF2 broadcasts"
        if how:
            raise AmbiguousDialectError(
                f"tf.{name} means different things in TF1 and TF2 ({how}), and {doubt}. "
                "Say which with `--api tf1` or `--api tf2`, or install(api=...)."
            )

    if inspect.isclass(new):
        if not call_differences.difference(name, old, new, 0, ()):
            return new
        return type(new.__name__, (new,), {"__init__": lambda *a, **k: refuse_if_different(a, k)})
    if not callable(new):
        return new

    @functools.wraps(new)
    def call(*args: Any, **kwargs: Any) -> Any:
        refuse_if_different(args, kwargs)
        accepted = parameters(new)
        only_tf1 = accepted is not None and not set(kwargs) <= set(accepted)
        return (old if only_tf1 else new)(*args, **kwargs)

    return call


def _selects_rows(condition: Tensor, x: Tensor | None = None) -> bool:
    def rank(value: Tensor) -> int:
        return tf.convert_to_tensor(value).shape.rank or 0

    return x is not None and rank(condition) == 1 and rank(x) > 1
