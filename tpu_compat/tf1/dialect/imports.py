"""Finds the files behind a project's import statements, without running any of them."""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tpu_compat.tf1.dialect.scanner import ScannedFile, read


def search_path() -> list[Path]:
    return [Path(folder).resolve() for folder in sys.path]


def package_root(path: Path) -> Path | None:
    root = None
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        root = folder
    return root


def is_installed(path: Path) -> bool:
    """Whether the file belongs to Python, or to a library that an installer put there."""
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    return path.is_relative_to(standard) or _holds_libraries((package_root(path) or path).parent)


@functools.cache
def _holds_libraries(folder: Path) -> bool:
    return any(folder.glob("*.dist-info"))


def files_of(name: str, importer: Path, search: Sequence[Path]) -> list[Path]:
    """What importing `name` runs, outermost package first. Its last parts may be attributes."""
    parts = [part for part in name.split(".") if part]
    found = []
    if level := len(name) - len(name.lstrip(".")):
        search = importer.parents[level - 1 : level]
        found = [init for folder in search if (init := folder / "__init__.py").is_file()]
    for part in parts:
        options = (each / end for each in search for end in (f"{part}/__init__.py", f"{part}.py"))
        if file := next(filter(Path.is_file, options), None):
            found.append(file)
            search = [file.parent] if file.name == "__init__.py" else []
        else:  # a package without __init__.py
            search = [each / part for each in search if (each / part).is_dir()]
    return found


def imported_by(source: ScannedFile, path: Path, search: Sequence[Path]) -> Iterator[Path]:
    for use in source.uses:
        if use.imported:
            yield from files_of(use.path, path, search)


def reachable(
    first: Iterable[Path],
    search: Sequence[Path],
    is_own: Callable[[Path], bool] = lambda path: not is_installed(path),
) -> list[Path]:
    """These files, and all of the project's own that they may import in turn."""
    found = list(dict.fromkeys(first))
    seen = set(found)
    for path in found:
        for other in imported_by(read(path), path, search):
            if other not in seen:
                seen.add(other)
                if is_own(other):
                    found.append(other)
    return found
