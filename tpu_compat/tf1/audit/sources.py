"""One file or notebook of a project: its syntax tree, and all that is wrong with it."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from tpu_compat.errors import MOVED_SCHEMES, no_file_system
from tpu_compat.notebooks import as_python, commands, reading
from tpu_compat.tf1.api import known
from tpu_compat.tf1.audit import libraries, python_2, tensorflow_names
from tpu_compat.tf1.audit.findings import Finding, Flaw, Problem
from tpu_compat.tf1.dialect import imports, scanner, surroundings
from tpu_compat.tf1.dialect.scanner import ScannedFile

_SYNTAX = "If it is Python 2, convert it with 2to3; otherwise mend it and save it as UTF-8."


@dataclasses.dataclass
class Source:
    """What was read from `path`. A part that Python cannot parse is a flaw, and not in the tree."""

    path: Path  # as the user spelled it
    tree: ast.Module
    scanned: ScannedFile
    flaws: list[Flaw]
    cells: as_python.Program | None = None

    def finding(self, flaw: Flaw, reach: str | None = None) -> Finding:
        severity, message, _ = flaw.problem
        if flaw.guarded and severity == "error":
            severity = "warning"
        cell, line = self.cells.locate(flaw.line) if self.cells else (None, flaw.line)
        return Finding(str(self.path), line, severity, flaw.name, message, cell, reach)


def load(path: Path) -> Source:
    """Raises InputFileError for a notebook whose cells cannot be had."""
    if reading.is_notebook(path):
        return _load_notebook(path)
    try:
        tree = scanner.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        flaw = _unreadable(getattr(error, "lineno", None) or 1, getattr(error, "msg", error))
        return Source(path, ast.Module([], []), ScannedFile(), [flaw])
    return Source(path, tree, scanner.read(path.resolve(), tree), [])


def _load_notebook(path: Path) -> Source:
    cells = as_python.program(reading.code_cells(path))
    flaws = [_unreadable(line, why) for line, why in cells.errors]
    for magic in cells.magics:
        command = f"{magic.name} {magic.argument}" if magic.name in ("pip", "conda") else None
        for install in commands.installs(command or magic.body or magic.argument):
            message = f"`run` skips `{install}`. Install what the notebook needs beforehand."
            if magic.name != "writefile":
                flaws.append(Flaw(magic.line, -1, "install", Problem("warning", message)))
    tree = ast.Module([*cells.tree.body, *cells.written], [])
    return Source(path, cells.tree, scanner.scan(tree), flaws, cells)


def _unreadable(line: int, why: object) -> Flaw:
    problem = Problem("error", f"Python cannot read this: {why}. {_SYNTAX}", SyntaxError)
    return Flaw(line, -1, "syntax", problem)


def examine(
    source: Source, api: str, project: surroundings.Project | None, search: Sequence[Path]
) -> Source:
    """Add the flaws of its names and calls."""
    dialect = _dialect(source, project, search) if api == "auto" else api
    path = source.path.resolve()

    def is_own_module(name: str) -> bool:
        return bool(imports.files_of(name, path, [path.parent, *search])) or is_importable(name)

    source.flaws += [*_flaws(source.scanned, dialect), *python_2.flaws(source.tree, is_own_module)]
    if "tensorflow" in source.scanned.imports and "tensorflow_io" not in source.scanned.imports:
        source.flaws += _moved_file_systems(source.tree)
    return source


def _moved_file_systems(tree: ast.AST) -> Iterator[Flaw]:
    """Only a warning: the path may be for another library."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            scheme, slashes, _ = node.value.partition("://")
            if slashes and scheme in MOVED_SCHEMES:
                problem = Problem("warning", no_file_system(scheme))
                yield Flaw(node.lineno, node.col_offset, scheme + slashes, problem)


def is_importable(top: str) -> bool:
    with contextlib.suppress(ValueError):  # it is loaded, and has no spec
        return importlib.util.find_spec(top) is not None
    return True


def _dialect(
    source: Source, project: surroundings.Project | None, search: Sequence[Path]
) -> str | None:
    path = source.path.resolve()
    if source.cells:
        verdict, _ = surroundings.judge_cells(source.scanned, [path.parent, *search])
        return source.cells.dialect or verdict.dialect
    return surroundings.judge_file(path, project).dialect


def _flaws(scanned: ScannedFile, dialect: str | None) -> Iterator[Flaw]:
    for use in scanned.uses:
        if use.path.partition(".")[0] in tensorflow_names.ROOTS:
            problems = tensorflow_names.problems(use, dialect)
        else:
            problems = libraries.problems(use.path)
        for problem in problems:
            if use.imported and problem.raises is AttributeError:
                problem = problem._replace(raises=ImportError)
            yield Flaw(use.line, use.column, use.path, problem, use.guarded)
    if "tensorflow" in scanned.imports and dialect != "tf2":
        for method, line in scanned.methods:
            # The object's class is not known, so none of these is an error.
            if row := known.about_method(method):
                severity = "note" if row.severity == "note" else "warning"
                yield Flaw(line, -1, method, Problem(severity, f"{method}: {row.advice}"))
