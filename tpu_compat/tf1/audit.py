"""Reads a project without running it, and finds what will not work.

A name counts as working when the lookup that install() itself uses finds it.
"""

from __future__ import annotations

import ast
import dataclasses
import importlib
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_compat.tf1.api import known
from tpu_compat.tf1.dialect import call_differences, detect, surroundings
from tpu_compat.tf1.dialect.scanner import ScannedFile, Use, scan
from tpu_compat.tf1.names import lookup, numpy_changes, removed_python_names
from tpu_compat.tf1.names.table import LIMITED

_ROOTS = {"tensorflow", "tensorflow_estimator", "tf_slim"}
_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


@dataclasses.dataclass(frozen=True, order=True)
class Finding:
    """One line of a project that will not work, or only in part."""

    file: str
    line: int
    # "error": fails when reached. "warning": works in part, or is guarded. "note": differs from
    # TF 1.15 or NumPy 1 for rare values only, which no reading of the source can tell.
    severity: str
    name: str
    message: str


def python_files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, subfolders, files in os.walk(path):
        subfolders[:] = sorted(s for s in subfolders if s not in _SKIPPED_FOLDERS and s[0] != ".")
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def audit(file: Path, api: str = "auto", notes: bool = False) -> list[Finding]:
    try:
        source = scan(file.read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        advice = "If it is Python 2, convert it with 2to3; otherwise mend it and save it as UTF-8."
        why = getattr(error, "msg", error)
        line = getattr(error, "lineno", None) or 1
        return [
            Finding(str(file), line, "error", "syntax", f"Python cannot read this: {why}. {advice}")
        ]
    dialect = surroundings.judge_file(file.resolve()).dialect if api == "auto" else api
    findings = set()
    for use in source.uses:
        for severity, message in _problems(use, dialect):
            severity = "warning" if use.guarded and severity == "error" else severity
            findings.add(Finding(str(file), use.line, severity, use.path, message))
    for method, line in source.methods:
        for severity, message in _method_problems(method, source, dialect):
            findings.add(Finding(str(file), line, severity, method, message))
    return sorted(finding for finding in findings if notes or finding.severity != "note")


def _method_problems(
    method: str, source: ScannedFile, dialect: str | None
) -> Iterator[tuple[str, str]]:
    """The object's class is not known, so none of these is an error."""
    if "tensorflow" in source.imports and dialect != "tf2" and (row := known.about_method(method)):
        yield "note" if row.severity == "note" else "warning", f"{method}: {row.advice}"


def _problems(use: Use, dialect: str | None) -> Iterator[tuple[str, str]]:
    top, *parts = use.path.split(".")
    if top == "numpy" and parts:
        yield from numpy_changes.problems(".".join(parts))
    if top in removed_python_names.MODULES and parts:
        if not removed_python_names.provides(top, parts[0]):
            yield (
                "error",
                f"{top}.{parts[0]} no longer exists. See {top}'s release notes for its successor.",
            )
        return
    if top not in _ROOTS or not parts:
        return
    if parts[:2] == ["python", "keras"]:
        spelled = [
            ".".join([home, *parts[2:]]) for home in ("tensorflow.compat.v1.keras", "tf_keras.src")
        ]
        if any(_lookup(path) is not detect.MISSING for path in spelled):
            return
    plain = top == "tensorflow" and detect.is_plain(use) and parts[0] != "contrib"
    old, new = (".".join([root, *parts]) for root in ("tensorflow.compat.v1", "tensorflow"))
    spellings = {"tf1": [old], "tf2": [new], None: [new, old]}[dialect] if plain else [use.path]
    values = [value for value in map(_lookup, spellings) if value is not detect.MISSING]
    name = ".".join(parts).removeprefix("compat.v1.")
    if dialect != "tf2" and (row := known.about(name)):
        yield row.severity, f"tf.{name}: {row.advice}"
        if row.severity == "error":
            return
    if not values:
        yield "error", lookup.advice(use.path)
        return
    keywords = (
        [each.arg for each in use.call.keywords if each.arg and not _is_none(each.value)]
        if use.call
        else []
    )
    for word in [parts[-1], *keywords]:
        if word in LIMITED:
            severity, advice = LIMITED[word]
            if word == "num_cores_per_replica" and use.call:
                cores = next(each.value for each in use.call.keywords if each.arg == word)
                if not isinstance(cores, ast.Constant):
                    severity = "warning"
                elif cores.value == 1:
                    continue
            yield severity, f"{word}: {advice}"
    if (
        use.call
        and len(values) == 2
        and isinstance(_lookup(new.rpartition(".")[0]), types.ModuleType)
    ):
        if how := call_differences.difference(
            name, values[1], values[0], len(use.call.args), keywords
        ):
            yield (
                "error",
                f"tf.{name} differs between TF1 and TF2 ({how}), and this file does not show which it is. Pass --api.",
            )


def _lookup(path: str) -> Any:
    """Follow `path` as far as it runs through modules. What lies beyond is not ours to judge."""
    at, *parts = path.split(".")
    value: Any = importlib.import_module(at)
    for part in parts:
        if not isinstance(value, types.ModuleType):
            break
        at = f"{at}.{part}"
        try:
            value = getattr(value, part)
        except AttributeError:
            try:
                value = importlib.import_module(at)
            except ImportError:
                return detect.MISSING
    return value


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None
