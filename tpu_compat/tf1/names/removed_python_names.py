"""Python and NumPy names that TF1 projects use and that have since been removed."""

from __future__ import annotations

import array
import base64
import collections
import collections.abc
import ctypes
import fractions
import gc
import inspect
import math
import threading
import time
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from tpu_compat import patching

_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")


def _getargspec(function: Any) -> _ArgSpec:
    return _ArgSpec(*inspect.getfullargspec(function)[:4])


class _Casts:
    """`np.cast["float32"](x)`"""

    def __getitem__(self, dtype: Any) -> Any:
        return lambda values: np.asarray(values).astype(dtype)


def _asfarray(a: Any, dtype: Any = float) -> np.ndarray:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else float)


def _itemset(self: np.ndarray, *args: Any) -> None:
    *index, value = args
    if not index and self.size != 1:
        raise ValueError("itemset needs an index, unless the array has one element")
    where = index[0] if len(index) == 1 else tuple(index)
    (self if isinstance(where, tuple) and where else self.flat)[where or 0] = value


def _tostring(self: Any, *args: Any, **kwargs: Any) -> bytes:
    return self.tobytes(*args, **kwargs)


def _newbyteorder(self: np.ndarray, new_order: Any = "S") -> np.ndarray:
    return self.view(self.dtype.newbyteorder(new_order))


_EXCEPTIONS = "AxisError ComplexWarning RankWarning TooHardError VisibleDeprecationWarning".split()
# Module, then its lost members. `tpu-compat check` and the support page read this too.
NAMES: dict[ModuleType, dict[str, object]] = {
    collections: {name: getattr(collections.abc, name) for name in collections.abc.__all__},  # type: ignore[attr-defined]
    inspect: {"getargspec": _getargspec, "ArgSpec": _ArgSpec},
    base64: {"encodestring": base64.encodebytes, "decodestring": base64.decodebytes},
    fractions: {"gcd": math.gcd},
    time: {"clock": time.process_time},
    np: {
        "float": float,
        "int": int,
        "object": object,
        "str": str,
        "unicode": str,
        "complex": complex,
        "float_": np.float64,
        "string_": np.bytes_,
        "unicode_": np.str_,
        "Inf": np.inf,
        "Infinity": np.inf,
        "infty": np.inf,
        "NINF": -np.inf,
        "NaN": np.nan,
        "NAN": np.nan,
        "product": np.prod,
        "cumproduct": np.cumprod,
        "alltrue": np.all,
        "sometrue": np.any,
        "round_": np.round,
        "PINF": np.inf,
        "math": math,
        "mat": np.asmatrix,
        "trapz": getattr(np, "trapezoid", None),  # NumPy 1 has trapz itself
        "in1d": lambda elements, *args, **kwargs: np.isin(np.ravel(elements), *args, **kwargs),
        "asscalar": lambda array: array.item(),
        "asfarray": _asfarray,
        "alen": lambda a: len(np.atleast_1d(a) if np.isscalar(a) else a),
        "msort": lambda a: np.sort(a, axis=0),
        "bool8": np.bool_,
        "int0": np.intp,
        "uint0": np.uintp,
        "complex_": np.complex128,
        "cfloat": np.complex128,
        "singlecomplex": np.complex64,
        "longfloat": np.longdouble,
        "NZERO": -0.0,
        "PZERO": 0.0,
        "typeDict": np.sctypeDict,
        "cast": _Casts(),
        "warnings": warnings,
        **{name: getattr(np.exceptions, name, None) for name in _EXCEPTIONS},
    },
}
# Class, then its lost methods.
METHODS: dict[type, dict[str, object]] = {
    np.ndarray: {
        "tostring": _tostring,
        "itemset": _itemset,
        "ptp": lambda self, *args, **kwargs: np.ptp(np.asarray(self), *args, **kwargs),
        "newbyteorder": _newbyteorder,
    },
    np.generic: {"tostring": _tostring},
    array.array: {"tostring": _tostring, "fromstring": array.array.frombytes},
    threading.Thread: {"isAlive": threading.Thread.is_alive},
}

MODULES = {module.__name__: module for module in NAMES}


def provides(module: str, name: str) -> bool:
    """Whether `module.name` works under `tpu-compat run`."""
    return name in NAMES[MODULES[module]] or hasattr(MODULES[module], name)


def restore_python_names() -> None:
    for module, members in NAMES.items():
        for name, value in members.items():
            if name not in vars(module):
                patching.permanent(module, name, value)
    for cls, methods in METHODS.items():
        # A class that is written in C refuses setattr, so the method goes into its dictionary.
        [namespace] = gc.get_referents(vars(cls))
        for name, method in methods.items():
            if not callable(namespace.get(name)):  # early NumPy 2 left a property that raises
                patching.permanent_item(namespace, name, method)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
