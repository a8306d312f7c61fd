"""Decides a module's dialect where its own source is not enough: by its package and its project."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from tpu_compat.tf1.dialect import detect, imports
from tpu_compat.tf1.dialect.detect import DialectVerdict
from tpu_compat.tf1.dialect.scanner import ScannedFile, read

_MAX_NEIGHBOURS = 300
_SILENT = DialectVerdict(None, "no evidence")


@dataclasses.dataclass
class Project:
    """The files that are run or checked, and the folders in which their imports are found."""

    files: Sequence[Path]
    search: Sequence[Path]
    stated: DialectVerdict | None = None  # a notebook says what it is

    @functools.cached_property
    def modules(self) -> list[Path]:
        return imports.reachable(self.files, self.search)

    @functools.cached_property
    def verdict(self) -> DialectVerdict:
        if self.stated:
            return self.stated
        # One that is being ported has new files among the old, and they need not show it.
        if any("tpu_compat" in read(file).imports for file in self.modules):
            return _SILENT
        return _agreed(self.modules)

    def launches_tf1(self) -> bool:
        """Whether it only starts an installed TF1 package, as the command that pip writes does."""
        own = self.modules
        if self.stated or any(read(file).imports & {"tensorflow", *detect.RECENT} for file in own):
            return False
        files = [
            each for file in own for each in imports.imported_by(read(file), file, self.search)
        ]
        roots = {
            root for root in map(imports.package_root, files) if root and _has_tensorflow(root)
        }
        return bool(roots) and all(_package_verdict(root).dialect == "tf1" for root in roots)


def _has_tensorflow(root: Path) -> bool:
    return root.name not in sys.stdlib_module_names and bool(tensorflow_files(root))


def judge_cells(source: ScannedFile, search: Sequence[Path]) -> tuple[DialectVerdict, Project]:
    """A notebook's dialect, and the project that it makes with the modules that it imports."""
    own = detect.judge(source)
    files = imports.imported_by(source, search[0] / "notebook", search)
    project = Project([file for file in files if not imports.is_installed(file)], search)
    if "tpu_compat" in source.imports:
        project.stated = _SILENT
    elif own.dialect and project.verdict is _SILENT:
        project.stated = DialectVerdict(own.dialect, f"like the notebook, which has {own.reason}")
    if own.dialect or own.conflicting or source.imports & detect.RECENT:
        return own, project
    return (project.verdict if project.verdict.dialect else own), project


def judge_file(path: Path, project: Project | None = None) -> DialectVerdict:
    """A module's own evidence decides; else its package or linked files; else its project."""
    own = _judge_alone(path)
    root = imports.package_root(path)
    if root and own.lone_name and _is_tf2_package(root):
        reason = f"like its package, so {own.lone_name} is taken for dead code and will fail"
        return DialectVerdict("tf2", reason)
    if own.dialect or own.conflicting:
        return own
    shared = _package_verdict(root) if root else _agreed(_linked_neighbours(path))
    if root and shared.conflicting:
        shared = _agreed(_linked_in_package(path, root), root)
    elif project and shared is _SILENT and not imports.is_installed(path):
        shared = project.verdict
    if shared.dialect == "tf1" and (recent := sorted(read(path).imports & detect.RECENT)):
        return DialectVerdict(None, f"it imports {recent[0]} as well as TF1 code")
    return shared if shared.dialect else own


@functools.cache
def tensorflow_files(root: Path) -> list[Path]:
    """The files of a package that mention TensorFlow. A large package is sampled."""
    files = (file for file in sorted(root.rglob("*.py")) if _mentions_tensorflow(file))
    return list(itertools.islice(files, _MAX_NEIGHBOURS))


def _mentions_tensorflow(file: Path) -> bool:
    try:
        return b"tensorflow" in file.read_bytes()
    except OSError:  # a broken link, say
        return False


@functools.cache
def _judge_alone(path: Path) -> DialectVerdict:
    return detect.judge(read(path))


@functools.cache
def _is_tf2_package(root: Path) -> bool:
    """Whether its TF2 modules outweigh its TF1 ones. A lone name counts half."""
    balance = 0.0
    for file in tensorflow_files(root):
        verdict = _judge_alone(file)
        if "tpu_compat" in read(file).imports:
            return False  # it is being ported, so its TF1 modules are alive
        if verdict.dialect == "tf2":
            balance += 1
        elif verdict.dialect == "tf1":
            balance -= 0.5 if verdict.lone_name else 1
    return balance > 0


@functools.cache
def _package_verdict(root: Path) -> DialectVerdict:
    return _agreed(tensorflow_files(root), root)


def _linked_neighbours(path: Path) -> list[Path]:
    """Files beside `path` that it imports or that import it. A folder may hold strangers too."""
    imported = read(path).imports
    by_stem, importers = _neighbours(path.parent, _changed(path.parent))
    beside = {by_stem[name] for name in imported if name in by_stem}
    linked = sorted(beside.union(importers.get(path.stem, ())) - {path})
    for folder in (path.parent / name for name in sorted(imported)):
        linked += _neighbours(folder, _changed(folder))[0].values()
    return linked


def _changed(folder: Path) -> int:
    return folder.stat().st_mtime_ns if folder.is_dir() else 0


@functools.cache
def _neighbours(folder: Path, changed: int) -> tuple[dict[str, Path], dict[str, list[Path]]]:
    """A folder's files by name, and for each imported name those that import it."""
    files, importers = sorted(folder.glob("*.py"))[:_MAX_NEIGHBOURS], collections.defaultdict(list)
    for file in files:
        for name in read(file).imports:
            importers[name].append(file)
    return {file.stem: file for file in files}, importers


def _linked_in_package(path: Path, root: Path) -> list[Path]:
    users = [other for other in tensorflow_files(root) if path in _imported(other, root)]
    return [*_imported(path, root), *users]


@functools.cache
def _imported(path: Path, root: Path) -> list[Path]:
    return list(imports.imported_by(read(path), path, [root.parent]))


def _agreed(files: Iterable[Path], root: Path | None = None) -> DialectVerdict:
    reasons: dict[str, str] = {}
    for file in files:
        verdict = _judge_alone(file)
        home = verdict.lone_name and (root or imports.package_root(file))
        if verdict.dialect and not (home and _is_tf2_package(home)):
            reasons.setdefault(verdict.dialect, f"like {file.name}, which has {verdict.reason}")
    if len(reasons) > 1:
        return DialectVerdict(None, "no agreement", conflicting=True)
    return DialectVerdict(*reasons.popitem()) if reasons else _SILENT
