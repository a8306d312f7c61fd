"""Audits a set of files, or all that one script imports."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tpu_compat import checkout
from tpu_compat.errors import InputFileError
from tpu_compat.notebooks.reading import NotReadError
from tpu_compat.tf1.audit import sources
from tpu_compat.tf1.audit.certain_path import CertainPath
from tpu_compat.tf1.audit.findings import CERTAIN, POSSIBLE, UNREACHED, Finding
from tpu_compat.tf1.audit.modules import Importer
from tpu_compat.tf1.audit.sources import Source
from tpu_compat.tf1.dialect import imports, surroundings
from tpu_compat.tf1.dialect.detect import DialectVerdict

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


def python_files(path: Path) -> Iterator[Path]:
    """The Python files and notebooks at or below `path`."""
    if path.is_file():
        yield path
    for folder, subfolders, files in os.walk(path):
        subfolders[:] = sorted(s for s in subfolders if s not in _SKIPPED_FOLDERS and s[0] != ".")
        names = (name for name in sorted(files) if name.lower().endswith((".py", ".ipynb")))
        # macOS leaves a `._name` beside each file that it copies.
        yield from (Path(folder, name) for name in names if not name.startswith("._"))


def audit_files(files: Sequence[Path], folders: Sequence[Path], api: str) -> list[Finding]:
    """A module that shows no dialect is TF1 if a TF1 file imports it, as it would be in a run."""
    search = _import_roots([*folders, *(file.parent for file in files)])
    loaded, found = _load_all(files)
    old = [
        path
        for path, source in loaded.items()
        if not source.cells and surroundings.judge_file(path).dialect == "tf1"
    ]
    for path, source in loaded.items():
        if source.cells and source.cells.dialect == "tf1":
            old += imports.imported_by(source.scanned, path, search)
    project = surroundings.Project(old, search, _stated(loaded.values()))
    helpers = set(imports.reachable(old, search))
    for path, source in loaded.items():
        sources.examine(source, api, project if path in helpers else None, search)
        found += _findings(source)
    return found


def audit_script(
    script: Path, files: Sequence[Path], folders: Sequence[Path], api: str
) -> tuple[list[Finding], int]:
    """The findings, those that the script is certain to meet first, and how many files were read."""
    entry = sources.load(script)
    main = script.resolve()
    search = [main.parent, *imports.search_path()[1:]]
    further = [each for each in _import_roots([*folders, script.parent]) if each not in search]
    everywhere = [*search, *further]
    spelled = {file.resolve(): file for file in [*files, script]}
    first = [main, *imports.imported_by(entry.scanned, main, everywhere)]
    packages = set(_installed_with(main, first))

    def is_own(path: Path) -> bool:
        if path in spelled or not packages.isdisjoint(path.parents):
            return True
        return not (imports.is_installed(path) or _is_ours(path))

    imported = imports.reachable(filter(is_own, first), everywhere, is_own)
    project = surroundings.Project(imported, everywhere, _stated([entry]))
    reached = set(imported)

    @functools.cache
    def load(path: Path) -> Source:
        source = entry if path == main else sources.load(spelled.get(path, path))
        return sources.examine(source, api, project, everywhere)

    walk = CertainPath(load, Importer(search, further, is_own))
    limit = sys.getrecursionlimit()
    # Each level of the project's calls takes many of ours.
    sys.setrecursionlimit(max(limit, 10_000))
    try:
        walk.run(main)
    finally:
        sys.setrecursionlimit(limit)
    found = list(dict.fromkeys(each.finding(flaw, CERTAIN) for (_, flaw), each in walk.met.items()))
    said = {(each.place, each.message) for each in found}
    for path in sorted(reached):
        possible = _findings(load(path), POSSIBLE)
        found += [each for each in possible if (each.place, each.message) not in said]
    others, unread = _load_all(
        [spelled[path] for path in spelled if path not in reached], UNREACHED
    )
    for source in others.values():
        found += _findings(sources.examine(source, api, None, everywhere), UNREACHED)
    return [*found, *unread], len(reached | spelled.keys())


def _installed_with(script: Path, imported: Iterable[Path]) -> Iterator[Path]:
    """The package that holds the script, or of which it is a command, such as t2t-trainer."""
    for root in filter(None, set(map(imports.package_root, imported))):
        if root in script.parents:
            yield root
        elif script.parent.name in ("bin", "Scripts"):
            for each in importlib.metadata.distributions(path=[str(root.parent)]):
                record = each.read_text("RECORD") or ""
                if f"/{script.parent.name}/{script.name}," in record:
                    if f"\n{root.name}/" in record:
                        yield root


def _load_all(
    files: Iterable[Path], reach: str | None = None
) -> tuple[dict[Path, Source], list[Finding]]:
    """The sources, and a finding for each notebook that could not be read."""
    loaded, unread = {}, []
    for file in files:
        try:
            loaded[file.resolve()] = sources.load(file)
        except InputFileError as error:
            severity = "warning" if isinstance(error, NotReadError) else "error"
            unread.append(Finding(str(file), 1, severity, "notebook", str(error), reach=reach))
    return loaded, unread


def _findings(source: Source, reach: str | None = None) -> list[Finding]:
    found = {source.finding(flaw, reach) for flaw in source.flaws}
    return sorted(found, key=lambda f: (f.cell or 0, f.line, f.severity, f.name, f.message))


def _stated(loaded: Iterable[Source]) -> DialectVerdict | None:
    said = {source.cells.dialect for source in loaded if source.cells} - {None}
    return DialectVerdict(said.pop(), "as %tensorflow_version says") if len(said) == 1 else None


def _import_roots(folders: Iterable[Path]) -> list[Path]:
    """The folders themselves, and those that hold their packages."""
    roots = []
    for folder in dict.fromkeys(map(Path.resolve, dict.fromkeys(folders))):
        package = imports.package_root(folder / "module")
        roots.append(package.parent if package else folder)
    return list(dict.fromkeys(roots))


def _is_ours(path: Path) -> bool:
    return str(path).startswith(tuple(folder + os.sep for folder in checkout.FOLDERS))
