"""Looks TensorFlow's lost names up in the table. install(), `check` and the docs all ask here."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Collection
from typing import Any

from tpu_compat.tf1.names import private, table, wheel_files
from tpu_compat.tf1.names.refused import Refused
from tpu_compat.tf1.names.table import ADVICE, MOVED, NAMESPACES

_CONTRIB = "tensorflow.contrib"
_NOTHING: Any = object()


def serves(path: str) -> bool:
    """Whether `path` lies in a part of TensorFlow that only this package provides."""
    return _longest_prefix(path, MOVED) is not None or _lies_in(path, table.IN_WHEEL)


def is_googles(module: str) -> bool:
    """Whether Google's wheel, where it is present and has this module, serves it."""
    if not _lies_in(module, table.IN_WHEEL) or module == _CONTRIB:
        return False
    # Every module has an attribute `__init__`, which the table would take for that file.
    if not _lies_in(module, table.TABLE_FIRST) or module.endswith(".__init__"):
        return True
    return module not in NAMESPACES and _from_table(module) is _NOTHING


def find(path: str) -> Any:
    """Return what the table has for a served name, or raise AttributeError with advice."""
    value = _from_table(path)
    if value is _NOTHING and _lies_in(path, table.TABLE_FIRST):
        value = _left_to_google(path)
    if value is _NOTHING:
        raise AttributeError(advice(path))
    return value


def _from_table(path: str) -> Any:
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
    return _NOTHING


def _left_to_google(path: str) -> Any:
    """A member that the table's module lacks, from the wheel's module of that name."""
    package, _, name = path.rpartition(".")
    if wheel_files.source_of(path):
        return importlib.import_module(path)
    googles = _googles_package(package)
    return getattr(googles, name, _NOTHING) if googles else _NOTHING


def _googles_package(package: str) -> types.ModuleType | None:
    if package not in NAMESPACES or not wheel_files.source_of(f"{package}.__init__"):
        return None
    googles = importlib.import_module(table.FRONTS.get(package, f"{package}.__init__"))
    # One that does not load would answer for any name, a misspelt one too.
    return None if "__load_error__" in vars(googles) else googles


def advice(path: str) -> str:
    """Say why `path` is not there, and what to do."""
    spelled = path.replace("tensorflow", "tf", 1)
    if _lies_in(path, table.IN_WHEEL) and wheel_files.root() is None:
        if existed_in_1_15(path) is not False:
            return f"{spelled} is not set up yet. {wheel_files.HOW_TO_FETCH}"
    if existed_in_1_15(path) is False:
        return f"{spelled} is not in TF 1.15 either. Check its spelling and the release it is for."
    is_listed = _lies_in(path, ["tensorflow.python"]) and not _lies_in(path, table.NOT_LISTED)
    if is_listed and existed_in_1_15(path) is None and "._" not in path:
        return f"{spelled} is not there, and was no function or class of TF 1.15. {instead(path)}"
    return f"{spelled} is not provided by tpu_compat. {instead(path)}"


def instead(path: str) -> str:
    known = _longest_prefix(path, ADVICE)
    return ADVICE[known] if known else "Look for its successor in tf.compat.v1."


def refusal(path: str) -> str | None:
    """Why a name that can be imported cannot be used."""
    if not serves(path):
        return None
    try:
        value = load(path)
    except (AttributeError, ImportError):
        return None
    if isinstance(value, Refused):
        return value.reason
    if not isinstance(value, types.ModuleType):
        home = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
        if _lies_in(home, table.NO_KERNELS):
            spelled = path.replace("tensorflow", "tf", 1)
            return f"{spelled} cannot run here. {table.KERNEL_GONE} {instead(home)}"
    return None


def existed_in_1_15(path: str) -> bool | None:
    """For a contrib or private name that is not found now. None if that is not known."""
    parts = path.split(".")
    if _lies_in(path, [_CONTRIB]) and len(parts) > 2:
        if parts[2] not in table.CONTRIB_PACKAGES:
            return False
        if wheel_files.root() is None:
            return None
        if not _lies_in(path, table.TABLE_FIRST):
            return False
        package, _, name = path.rpartition(".")
        googles = _googles_package(package)
        is_absent = googles and not hasattr(googles, name) and not wheel_files.source_of(path)
        return False if is_absent else None
    module = _longest_prefix(path, private.listing())
    if module is None or _lies_in(path, table.NOT_LISTED):
        return None
    rest = parts[module.count(".") + 1 :]
    if not rest or private.is_gone(module, rest[0]):
        return True
    # The listing leaves out modules that a module imported, and names with a leading underscore.
    return None


def members(namespace: str) -> list[str]:
    """The public names that a namespace offers."""
    offered = {
        path[len(namespace) + 1 :]
        for path in [*NAMESPACES, *MOVED]
        if path.rpartition(".")[0] == namespace
    }
    offered.update(table.STARRED if namespace == _CONTRIB else ())
    for source in map(load, NAMESPACES[namespace]):
        # A package may list only a part of what they offer.
        is_whole = not hasattr(source, "__path__") and hasattr(source, "__all__")
        listed = (
            source.__all__
            if is_whole
            else [
                name
                for name, value in vars(source).items()
                if not isinstance(value, types.ModuleType)
            ]
        )
        offered.update(name for name in listed if f"{namespace}.{name}" not in ADVICE)
    return sorted(name for name in offered if not name.startswith("_"))


def load(dotted: str) -> Any:
    """Follow a dotted name through attributes and submodules. Raises AttributeError."""
    path, *rest = dotted.split(".")
    value: Any = importlib.import_module(path)
    for index, part in enumerate(rest, 1):
        path = f"{path}.{part}"
        if index < len(rest) and path in sys.modules:
            value = sys.modules[path]  # a star import may shadow a subpackage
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


def _lies_in(path: str, parents: Collection[str]) -> bool:
    return _longest_prefix(path, parents) is not None


def _longest_prefix(path: str, table: Collection[str]) -> str | None:
    while path and path not in table:
        path = path.rpartition(".")[0]
    return path or None
