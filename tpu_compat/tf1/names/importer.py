"""Serves the modules of table.py to Python's import system."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from tpu_compat import patching
from tpu_compat.tf1.names import lookup, old_protos, private
from tpu_compat.tf1.names.table import NAMESPACES
from tpu_compat.tf1.names.wheel_files import source_of
from tpu_compat.types import Nest


class Namespace(types.ModuleType):
    """A tf.contrib module, whose members are looked up in the table on first use."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return lookup.members(self.__name__)
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        is_module = path in NAMESPACES or (lookup.is_googles(path) and source_of(path))
        value = importlib.import_module(path) if is_module else lookup.find(path)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return lookup.members(self.__name__)


class _Loader(importlib.abc.Loader):
    """Makes an import yield `module`, without touching that module's own name or spec."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def exec_module(self, placeholder: types.ModuleType) -> None:
        sys.modules[placeholder.__name__] = self._module


class _Finder(importlib.abc.MetaPathFinder):
    """Answers for tf.contrib, moved modules, old protos and Google's Estimator."""

    def __init__(self, on_estimator_loaded: Callable[[], None]) -> None:
        self._on_estimator_loaded = on_estimator_loaded

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name == "tensorflow_estimator":
            return _spec_then(name, path, lambda _: self._on_estimator_loaded())
        if name.endswith("_pb2") and not name.startswith(
            ("tensorflow.", "google.", "tensorboard.")
        ):
            return old_protos.find_spec(name, path)
        if not lookup.serves(name):
            return _private_spec(name, path) if name in private.changed_modules() else None
        if name in NAMESPACES:
            module: Any = _as_package(Namespace(name))
        else:
            try:
                module = lookup.find(name)
            except AttributeError as error:
                raise ImportError(str(error), name=name) from None
            if not isinstance(module, types.ModuleType):
                return None
        return importlib.machinery.ModuleSpec(name, _Loader(module), is_package=True)


def _as_package(module: types.ModuleType) -> types.ModuleType:
    module.__path__ = []
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None, is_package=True)
    return module


def _private_spec(name: str, path: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
    """A private module of 1.15: as it is installed, or where it has moved, with its lost names."""
    spec = _spec_then(name, path, lambda module: private.restore(name, module, lookup.load))
    if spec is not None or not private.has_left(name):
        return spec
    if successor := private.successor(name):
        module = importlib.import_module(successor)
    elif private.sources(name) or any(each.startswith(f"{name}.") for each in private.listing()):
        module = _as_package(types.ModuleType(name))
        vars(module)["__all__"] = [each for each in private.sources(name) if each[0] != "_"]
    else:
        return None
    private.restore(name, module, lookup.load)
    return importlib.machinery.ModuleSpec(name, _Loader(module), is_package=True)


def _spec_then(
    name: str, path: Sequence[str] | None, on_loaded: Callable[[types.ModuleType], None]
) -> importlib.machinery.ModuleSpec | None:
    """An installed module, with `on_loaded` called as soon as it has loaded."""
    spec: Nest = importlib.machinery.PathFinder.find_spec(name, path)
    if spec is None or spec.loader is None:
        return spec
    load = spec.loader.exec_module

    def load_and_attach(module: types.ModuleType) -> None:
        load(module)
        on_loaded(module)

    patching.permanent(spec.loader, "exec_module", load_and_attach)
    return spec


def register(on_estimator_loaded: Callable[[], None]) -> None:
    patching.prepend(sys.meta_path, _Finder(on_estimator_loaded))
