"""Python and NumPy names that TF1 projects use and that have since been removed."""

from __future__ import annotations

import collections
import collections.abc
import fractions
import inspect
import math
import time
from types import ModuleType
from typing import Any

import numpy as np

from tpu_compat import patching

_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")


def _getargspec(function: Any) -> _ArgSpec:
    return _ArgSpec(*inspect.getfullargspec(function)[:4])


# Module, then its lost members. `tpu-compat check` and the support page read this too.
NAMES: dict[ModuleType, dict[str, object]] = {
    collections: {name: getattr(collections.abc, name) for name in collections.abc.__all__},  # type: ignore[attr-defined]
    inspect: {"getargspec": _getargspec, "ArgSpec": _ArgSpec},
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
    },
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
