"""Runs the wheel's modules, unchanged, on the installed TensorFlow."""

from __future__ import annotations

import ast
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tpu_compat import internals, patching
from tpu_compat.errors import brief
from tpu_compat.tf1.dialect import import_hook
from tpu_compat.tf1.kernels import library
from tpu_compat.tf1.names import lookup, old_protos, private, refused, removed_python_names, table
from tpu_compat.tf1.names.wheel_files import source_of
from tpu_compat.tf1.wheel import operations


class _Finder(importlib.abc.MetaPathFinder):
    """Answers for the modules that lookup leaves to Google's wheel."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not lookup.is_googles(name) or (source := source_of(name)) is None:
            return None
        if source.is_dir():
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        loader = old_protos.loader_for(source) if name.endswith("_pb2") else None
        # With no folders to search, a package leaves its submodules to this finder.
        is_package = source.stem == "__init__" and not name.endswith("__init__")
        return importlib.util.spec_from_file_location(
            name,
            source,
            loader=loader or _Loader(name, str(source)),
            submodule_search_locations=[] if is_package else None,
        )


class _Loader(importlib.machinery.SourceFileLoader):
    """A module that cannot load still imports, so that its package does. Its names are refused."""

    def get_code(self, fullname: str) -> types.CodeType | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about Google's escapes and uses of `is`
            return super().get_code(fullname)

    def is_package(self, fullname: str) -> bool:
        return False

    def exec_module(self, module: types.ModuleType) -> None:
        name = module.__name__
        if name == library.LOADER:
            vars(module).update(load_op_library=library.load_op_library)
        elif name.rpartition(".")[2].startswith("gen_") or name in table.NEVER_LOADED:
            library.fill(module, self._names())
        else:
            self._run(module)

    def _run(self, module: types.ModuleType) -> None:
        blank = dict(vars(module))
        removed_python_names.restore_python_names()
        import_hook.treat_as_tf1(vars(module), around_import=_import_or_refuse)
        try:
            with (
                patching.intercepted(internals.registry.Registry, "register", _register_if_new),
                patching.intercepted(internals.all_util, "remove_undocumented", _list_documented),
            ):
                super().exec_module(module)
        except Exception as error:
            vars(module).clear()
            vars(module).update(blank, __load_error__=error)
            why = f"Its module does not load on this TensorFlow ({brief(error)})."
            refused.fill(module, self._names(), f"{why} {lookup.instead(module.__name__)}", {})
            return
        if module.__name__ in operations.USERS:
            operations.give_constructor(module)
        if hasattr(module, "__path__"):
            vars(module)["__getattr__"] = lambda name: _further_member(module.__name__, name)

    def _names(self) -> list[str]:
        """What the module would have defined."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            body = ast.parse(Path(self.path).read_bytes()).body
        return [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def _import_or_refuse(
    plain: Callable[..., Any],
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> Any:
    """One private name that has gone need not take a whole module with it."""
    gone = [member for member in fromlist or () if private.is_gone(name, member)]
    if not gone:
        return plain(name, globals, locals, fromlist, level)
    members = types.ModuleType(name)
    kept = [member for member in fromlist if member not in gone]
    module = kept and plain(name, globals, locals, kept, level)
    why = f"It has left TensorFlow. {lookup.instead('tensorflow.contrib')}"
    refused.fill(members, (), why, {member: getattr(module, member) for member in kept})
    return members


def _register_if_new(
    register: Callable[..., None], registry: Any, candidate: Any, name: str | None = None
) -> None:
    """Many of contrib's ops have moved into TensorFlow, with their gradients."""
    if (name or candidate.__name__) not in registry.list():
        register(registry, candidate, name)


def _list_documented(
    _: object,
    module_name: str,
    allowed_exception_list: Sequence[str] | None = None,
    doc_string_modules: Sequence[types.ModuleType] | None = None,
) -> None:
    """In place of deleting a module's other names, which contrib does to TensorFlow's `nest` too."""
    module = sys.modules[module_name]
    if isinstance(module.__loader__, _Loader):
        documented = internals.all_util.make_all(module_name, doc_string_modules)
        kept = {*documented, *(allowed_exception_list or ())}
        vars(module).setdefault("__all__", sorted(kept & vars(module).keys()))


def _further_member(package: str, name: str) -> Any:
    """1.15 imported all of contrib at once. The table has what Google's files no longer reach."""
    path = f"{package}.{name}"
    if name.startswith("__"):
        raise AttributeError(name)
    if source_of(path):
        return importlib.import_module(path)
    if front := table.FRONTS.get(package):
        if hasattr(module := importlib.import_module(front), name):
            return getattr(module, name)
    return lookup.find(path)


def register() -> None:
    patching.prepend(sys.meta_path, _Finder())
