"""Looks TensorFlow's lost names up in the table. install(), `check` and the docs all ask here."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Collection
from typing import Any

from tpu_compat.tf1.names.table import ADVICE, MOVED, NAMESPACES

__all__ = ["NAMESPACES", "advice", "find", "load", "members", "serves"]

_CONTRIB = "tensorflow.contrib"


def serves(path: str) -> bool:
    """Whether `path` lies in a part of TensorFlow that only this package provides."""
    return _longest_prefix(path, MOVED) is not None or _longest_prefix(path, [_CONTRIB]) is not None


def find(path: str) -> Any:
    """Return what a served dotted name stands for, or raise AttributeError with advice."""
    moved, namespace = _longest_prefix(path, MOVED), _longest_prefix(path, NAMESPACES)
    if moved and len(moved) > len(namespace or ""):
        candidates = [MOVED[moved] + path[len(moved) :]]
    elif namespace and (path not in ADVICE or path in NAMESPACES):
        candidates = [source + path[len(namespace) :] for source in NAMESPACES[namespace]]
    else:
        candidates = []
    for candidate in candidates:
        try:
            return load(candidate)
        except AttributeError:
            continue
    raise AttributeError(advice(path))


def advice(path: str) -> str:
    """Say that `path` is not provided, and what to use instead."""
    known = _longest_prefix(path, ADVICE)
    instead = ADVICE[known] if known else "Look for its successor in tf.compat.v1."
    return f"{path.replace('tensorflow', 'tf', 1)} is not provided by tpu_compat. {instead}"


def members(namespace: str) -> list[str]:
    """The public names that a namespace offers."""
    offered = {
        path[len(namespace) + 1 :]
        for path in [*NAMESPACES, *MOVED]
        if path.rpartition(".")[0] == namespace
    }
    for source in map(load, NAMESPACES[namespace]):
        listed = getattr(source, "__all__", None) or [
            name for name, value in vars(source).items() if not isinstance(value, types.ModuleType)
        ]
        offered.update(name for name in listed if f"{namespace}.{name}" not in ADVICE)
    return sorted(name for name in offered if not name.startswith("_"))


def load(dotted: str) -> Any:
    """Follow a dotted name through attributes and submodules. Raises AttributeError."""
    path, *rest = dotted.split(".")
    value: Any = importlib.import_module(path)
    for index, part in enumerate(rest, 1):
        path = f"{path}.{part}"
        if index < len(rest) and path in sys.modules:
            value = sys.modules[path]  # tf-slim's star imports shadow its own subpackages
            continue
        try:
            value = getattr(value, part)
        except AttributeError as missing:
            if not hasattr(value, "__path__"):
                raise
            try:
                value = importlib.import_module(path)
            except ImportError as error:
                if error.name != path:
                    raise
                raise missing from None
    return value


def _longest_prefix(path: str, table: Collection[str]) -> str | None:
    while path and path not in table:
        path = path.rpartition(".")[0]
    return path or None
