"""NumPy's functions as a project of TF 1.15's time calls them.

Libraries know NumPy's functions by identity, so the real module keeps its own. A module of the
project gets OLD_NUMPY in its place.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

_Function = Callable[..., Any]
# The files and lines that have made an array of uneven rows, for a port's README.
UNEVEN: set[tuple[str, int]] = set()


def _uneven_rows(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Rows of unequal length make an array of objects."""
    try:
        return function(*args, **kwargs)
    except ValueError as error:
        if "inhomogeneous" not in str(error) or args[1:] or kwargs.get("dtype") is not None:
            raise
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    UNEVEN.add((frame.f_code.co_filename, frame.f_lineno))
    return function(*args, **{**kwargs, "dtype": object})


def _array(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("copy") is False and np.lib.NumpyVersion(np.__version__).major > 1:
        kwargs["copy"] = None  # only where needed
    return _uneven_rows(function, *args, **kwargs)


def _shape(function: _Function, /, a: Any) -> tuple[int, ...]:
    return function(_uneven_rows(np.asarray, a) if isinstance(a, list | tuple) else a)


def _save(
    function: _Function, /, file: Any, arr: Any, allow_pickle: bool = True, fix_imports: bool = True
) -> None:
    """`fix_imports` only chose names that Python 2 could read back."""
    function(file, _uneven_rows(np.asanyarray, arr), allow_pickle)


def _renaming(old: str, new: str) -> _Function:
    def call(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if old in kwargs and new not in kwargs:
            kwargs[new] = kwargs.pop(old)
        return function(*args, **kwargs)

    return call


def _reshape(function: _Function, /, a: Any, *args: Any, **kwargs: Any) -> Any:
    if "newshape" in kwargs:
        args = (*args, kwargs.pop("newshape"))
    return function(a, *args, **kwargs)


def _histogram(function: _Function, /, *args: Any, normed: bool = False, **kwargs: Any) -> Any:
    counts, edges = function(*args, **kwargs)
    if normed and kwargs.get("density") is None:
        # Unlike `density`, this does not divide each count by the width of its own bin.
        counts = counts / (counts * np.diff(edges).astype(float)).sum()
    return counts, edges


def _corrcoef(
    function: _Function, /, *args: Any, bias: Any = None, ddof: Any = None, **kwargs: Any
) -> Any:
    """`bias` and `ddof` cancel out of a correlation."""
    return function(*args[:3], **kwargs)


def _fromstring(
    function: _Function, /, string: Any, dtype: Any = float, count: int = -1, sep: str = ""
) -> np.ndarray:
    if sep:
        return function(string, dtype, count, sep=sep)
    content = string.encode() if isinstance(string, str) else string
    return np.frombuffer(content, dtype, count).copy()


def _stack(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Generators, map() and a dict's values are taken too."""
    if args and not hasattr(args[0], "__getitem__") and hasattr(args[0], "__iter__"):
        args = (list(args[0]), *args[1:])
    return function(*args, **kwargs)


def _sum(function: _Function, /, a: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(a, types.GeneratorType) and not args and not kwargs:
        return sum(a)
    return function(a, *args, **kwargs)


# What comes back, the functions that it concerns, and what stands between them and their callers.
RESTORED: list[tuple[str, str, _Function]] = [
    ("`copy=False` copies where it must, and uneven rows make an object array", "array", _array),
    ("uneven rows make an object array", "asarray asanyarray", _uneven_rows),
    ("uneven rows", "shape", _shape),
    ("uneven rows, `fix_imports=`", "save", _save),
    ("`newshape=`", "reshape", _reshape),
    (
        "`interpolation=`",
        "percentile quantile nanpercentile nanquantile",
        _renaming("interpolation", "method"),
    ),
    ("`normed=`", "histogram", _histogram),
    ("`normed=`", "histogram2d histogramdd", _renaming("normed", "density")),
    ("`bias=`, `ddof=`", "corrcoef", _corrcoef),
    ("binary data", "fromstring", _fromstring),
    ("any iterable", "stack hstack vstack dstack column_stack", _stack),
    ("a generator", "sum", _sum),
]


def _wrapped(function: _Function, handler: _Function) -> _Function:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return handler(function, *args, **kwargs)

    # Pickle then finds it here, on its way to a worker process.
    call.__module__, call.__qualname__ = __name__, f"OLD_NUMPY.{function.__name__}"
    return call


_REAL = {name: getattr(np, name) for _, names, _ in RESTORED for name in names.split()}
FUNCTIONS = {
    name: _wrapped(_REAL[name], handler) for _, names, handler in RESTORED for name in names.split()
}


class _OldNumpy(types.ModuleType):
    """Reads and writes the real module, except that it hands out FUNCTIONS."""

    def __getattribute__(self, name: str) -> Any:
        value = getattr(np, name)
        return FUNCTIONS[name] if name in _REAL and value is _REAL[name] else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(np, name, _REAL[name] if name in _REAL and value is FUNCTIONS[name] else value)

    def __delattr__(self, name: str) -> None:
        delattr(np, name)


OLD_NUMPY = _OldNumpy("numpy")
