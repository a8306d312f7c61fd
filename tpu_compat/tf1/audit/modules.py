"""Carries out import statements for the walk along a script's path, and names what they lack."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from tpu_compat.tf1.audit import python_2, sources, values
from tpu_compat.tf1.audit.findings import Flaw, Problem
from tpu_compat.tf1.audit.values import Foreign, Module, Scope, Value
from tpu_compat.tf1.dialect import imports

_Run = Callable[[Path, Module], None]


class _Absent(Exception):
    """A module that is nowhere. Its argument is the dotted name."""


@dataclasses.dataclass
class Importer:
    """Finds modules as Python would. Only the project's own are run."""

    search: Sequence[Path]  # Python's path under `tpu-compat run`
    further: Sequence[Path]  # folders that were checked, and are not on that path
    is_own: Callable[[Path], bool]
    _modules: dict[Path, Module] = dataclasses.field(default_factory=dict)
    _path_may_grow: bool = False
    _remarks: list[Problem] = dataclasses.field(default_factory=list)
    _remarked: set[Path] = dataclasses.field(default_factory=set)

    def bind(
        self, node: ast.Import | ast.ImportFrom, alias: ast.alias, scope: Scope, run: _Run
    ) -> list[Flaw]:
        """Give `alias` its value in `scope`. Returns the flaws of finding it."""
        here = scope.source.path.resolve()
        self._path_may_grow |= _changes_the_path(scope.source)
        name = alias.asname or alias.name.partition(".")[0]
        scope.names[name] = None
        outer, self._remarks = self._remarks, []
        try:
            if isinstance(node, ast.Import):
                chain = self._chain(alias.name, run)
                scope.names[name] = chain[-1 if alias.asname else 0]
            else:
                module = self._from(node, here, run)
                if alias.name == "*":
                    scope.names.update(module.names if isinstance(module, Module) else {})
                else:
                    scope.names[name] = self._member(module, alias.name, node.module or "", run)
        except _Absent as absent:
            self._remarks += self._about_absent(absent.args[0], scope.source)
        finally:
            problems, self._remarks = self._remarks, outer
        return [Flaw(alias.lineno, alias.col_offset, alias.name, each) for each in problems]

    def _from(self, node: ast.ImportFrom, here: Path, run: _Run) -> Value:
        if not node.level:
            return self._chain(node.module or "", run)[-1]
        folder = here.parents[min(node.level, len(here.parents)) - 1]
        module: Value = self._child([folder.parent], folder.name, run)
        for part in (node.module or "").split(".") if node.module else ():
            module = self._submodule(module, part, f".{node.module}", run)
        return module

    def _chain(self, dotted: str, run: _Run) -> list[Value]:
        top, *parts = dotted.split(".")
        chain = [self._top(top, run)]
        for part in parts:
            chain.append(self._submodule(chain[-1], part, dotted, run))
        return chain

    def _top(self, name: str, run: _Run) -> Value:
        files = imports.files_of(name, Path(), self.search)
        if (files and not self.is_own(files[0])) or (not files and _is_library(name)):
            return Foreign(name)
        if module := self._child(self.search, name, run):
            return module
        for folder in self.further:
            if module := self._child([folder], name, run):
                if not self._path_may_grow and folder not in self._remarked:
                    self._remarked.add(folder)
                    message = f"{name} lies in {folder}. Add that folder to PYTHONPATH."
                    self._remarks.append(Problem("warning", message))
                return module
        raise _Absent(name)

    def _submodule(self, package: Value, name: str, dotted: str, run: _Run) -> Value:
        if not isinstance(package, Module):
            return values.attribute(package, name)
        if module := self._child(package.folders, name, run):
            package.names.setdefault(name, module)
            return module
        if not package.folders or "__path__" in package.names:
            return None  # it makes its own submodules, as six does
        raise _Absent(dotted)

    def _member(self, module: Value, name: str, dotted: str, run: _Run) -> Value:
        if not isinstance(module, Module) or name in module.names or not module.folders:
            return values.attribute(module, name)
        try:
            return self._submodule(module, name, f"{dotted}.{name}", run)
        except _Absent:
            # An __init__.py that does anything may provide the name in a way that we do not see.
            if module.names.keys() - {"__name__"}:
                return None
            raise

    def _child(self, folders: Sequence[Path], name: str, run: _Run) -> Module | None:
        files = imports.files_of(name, Path(), folders)
        if not files:
            if any(
                any(folder.glob(f"{name}.*{end}")) for folder in folders for end in ("so", "pyd")
            ):
                return Module()
            portions = [folder / name for folder in folders if (folder / name).is_dir()]
            return self._modules.setdefault(portions[0], Module({}, portions)) if portions else None
        if (file := files[0]) not in self._modules:
            self._modules[file] = Module({}, [file.parent] if file.stem == "__init__" else [])
            try:
                run(file, self._modules[file])
            except Exception:
                del self._modules[file]  # as Python does, so that the next import fails too
                raise
        return self._modules[file]

    def _about_absent(self, name: str, source: sources.Source) -> list[Problem]:
        if name in python_2.MODULES:
            advice = python_2.advice(name, python_2.MODULES[name])
            return [Problem("error", advice, ImportError)]
        if source.cells and f"{name}.py" in (m.argument.strip() for m in source.cells.magics):
            return []  # a cell writes it
        if name.endswith("_pb2"):
            advice = "Compile the project's .proto files with protoc."
        elif imports.files_of(name, Path(), [source.path.parent]):
            advice = "Python 2 found the one beside this file. Import it by its package's name."
        elif name == "tensorflow_addons":
            advice = "It ended before this TensorFlow. Use tf.contrib, where most of it came from."
        else:
            advice = "Install it, or add its folder to PYTHONPATH."
        unsure = self._path_may_grow and "." not in name
        return [
            Problem(
                "warning" if unsure else "error",
                f"There is no module {name}. {advice}",
                ImportError,
            )
        ]


def _is_library(name: str) -> bool:
    """Built into Python, compiled, or installed in a way of its own."""
    return sources.is_importable(name) and not Path(name).exists()


def _changes_the_path(source: sources.Source) -> bool:
    """A notebook's commands may fetch code, and change to its folder."""
    if source.cells and any(
        m.name == "cd" or "git clone" in m.argument for m in source.cells.magics
    ):
        return True
    return any(source.scanned.under("sys.path"))
