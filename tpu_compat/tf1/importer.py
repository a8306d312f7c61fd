"""Serves the modules of names.py to Python's import system."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from tpu_compat.tf1 import names, old_protos


class Namespace(types.ModuleType):
    """A tf.contrib module, whose members are looked up in the table on first use."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return names.members(self.__name__)
        if name.startswith("__"):
            raise AttributeError(name)
        path = f"{self.__name__}.{name}"
        value = importlib.import_module(path) if path in names.NAMESPACES else names.find(path)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return names.members(self.__name__)


class _Loader(importlib.abc.Loader):
    """Makes an import yield `module`, without touching that module's own name or spec."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def exec_module(self, placeholder: types.ModuleType) -> None:
        sys.modules[placeholder.__name__] = self._module


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "tensorflow_estimator":
            return _estimator_spec()
        if name.endswith("_pb2") and not name.startswith(
            ("tensorflow.", "google.", "tensorboard.")
        ):
            return old_protos.find_spec(name, path)
        if not names.serves(name):
            return None
        if name in names.NAMESPACES:
            module: Any = Namespace(name)
            module.__path__ = []
            module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        else:
            try:
                module = names.find(name)
            except AttributeError as error:
                raise ImportError(str(error), name=name) from None
            if not isinstance(module, types.ModuleType):
                return None
        return importlib.machinery.ModuleSpec(name, _Loader(module), is_package=True)


def _estimator_spec() -> Any:
    """Google's package, with our engine switch attached as soon as it has loaded."""
    spec: Any = importlib.machinery.PathFinder.find_spec("tensorflow_estimator")
    if spec is None:
        return None
    load = spec.loader.exec_module

    def load_and_attach(module: types.ModuleType) -> None:
        load(module)
        importlib.import_module("tpu_compat.estimator.switch").attach()

    spec.loader.exec_module = load_and_attach
    return spec


def register() -> None:
    sys.meta_path.insert(0, _Finder())
