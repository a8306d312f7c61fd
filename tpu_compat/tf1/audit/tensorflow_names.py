"""Judges one use of a TensorFlow name. It works if the lookup that install() uses finds it."""

from __future__ import annotations

import ast
import difflib
import importlib
import types
from collections.abc import Iterator
from typing import Any

from tpu_compat.errors import AmbiguousDialectError, UnsupportedError
from tpu_compat.tf1.api import known, signatures
from tpu_compat.tf1.audit import keywords
from tpu_compat.tf1.audit.findings import Problem
from tpu_compat.tf1.dialect import call_differences, detect
from tpu_compat.tf1.dialect.detect import MISSING
from tpu_compat.tf1.dialect.scanner import Use
from tpu_compat.tf1.names import lookup
from tpu_compat.tf1.names.table import LIMITED

ROOTS = {"tensorflow", "tensorflow_estimator", "tf_slim"}
_V1 = "tensorflow.compat.v1"


def problems(use: Use, dialect: str | None) -> Iterator[Problem]:
    top, *parts = use.path.split(".")
    if not parts:
        return
    if parts[:2] == ["python", "keras"]:
        spelled = [".".join([home, *parts[2:]]) for home in (f"{_V1}.keras", "tf_keras.src")]
        if any(resolve(path) is not MISSING for path in spelled):
            return
    plain = top == "tensorflow" and detect.is_plain(use) and parts[0] != "contrib"
    old, new = (".".join([root, *parts]) for root in (_V1, "tensorflow"))
    spellings = {"tf1": [old], "tf2": [new], None: [new, old]}[dialect] if plain else [use.path]
    if plain and parts[0] == "VERSION" or parts[0].startswith("__"):
        return
    found = [path for path in spellings if resolve(path) is not MISSING]
    name = ".".join(parts).removeprefix("compat.v1.")
    if dialect != "tf2" and (row := known.about(name)):
        yield Problem(row.severity, f"tf.{name}: {row.advice}")
        if row.severity == "error":
            return
    if not found:
        public = plain or use.path.startswith(f"{_V1}.")
        yield Problem(
            "error", _why_absent(name, spellings[0]) if public else lookup.advice(use.path)
        )
        return
    if not use.imported and (reason := lookup.refusal(use.path)):
        yield Problem("error" if use.call else "warning", reason, UnsupportedError)
        return
    given = keywords.given(use.call) if use.call else {}
    for word in [parts[-1], *(key for key, value in given.items() if not _is_idle(key, value))]:
        if word in LIMITED:
            severity, advice = LIMITED[word]
            may_be_one = word == "num_cores_per_replica" and not isinstance(
                given.get(word), ast.Constant
            )
            severity = "warning" if use.imported or may_be_one else severity
            yield Problem(severity, f"{word}: {advice}", UnsupportedError)
    if not use.call:
        return
    functions = [resolve(path, into_classes=True) for path in found]
    listed = signatures.in_1_15().get(name) if found[-1].startswith(f"{_V1}.") else None
    yield from keywords.problems(
        use.path.replace("tensorflow.", "tf.", 1), functions, listed, given
    )
    if len(found) == 2 and isinstance(resolve(new.rpartition(".")[0]), types.ModuleType):
        passed = [key for key, value in given.items() if not _is_none(value)]
        if how := call_differences.difference(
            name, resolve(old), resolve(new), len(use.call.args), passed
        ):
            message = (
                f"tf.{name} differs between TF1 and TF2 ({how}), and this file does not show "
                "which it is. Pass --api."
            )
            yield Problem("error", message, AmbiguousDialectError)


def _why_absent(name: str, path: str) -> str:
    """Of 1.15's public names only callables have gone, and those are all listed."""
    parts = name.split(".")
    root = path.removesuffix(f".{name}")
    while resolve(".".join([root, *parts[:-1]])) is MISSING:
        parts.pop()
    absent = ".".join(parts)
    if root != _V1 and resolve(f"{_V1}.{absent}") is not MISSING:
        return f"tf.{absent} is TF1's, and this file runs as TF2. Write tf.compat.v1.{absent}."
    if any(f"{each}.".startswith(f"{absent}.") for each in signatures.in_1_15()):
        return lookup.advice(path)
    if root == _V1 and resolve(f"tensorflow.{absent}") is not MISSING:
        return (
            f"tf.{absent} is not in tf.compat.v1, and was not in TF 1.15. Take it from tensorflow."
        )
    siblings = dir(resolve(".".join([root, *parts[:-1]])))
    similar = difflib.get_close_matches(parts[-1], siblings, 1, 0.8)
    advice = (
        f"Is {similar[0]} meant?" if similar else "It may be dead code, or for an older release."
    )
    return f"tf.{absent} is not in TF 1.15 either. {advice}"


def resolve(path: str, into_classes: bool = False) -> Any:
    """Follow `path` as far as it runs through modules. What lies beyond is not ours to judge.

    With `into_classes`, the result is the named thing itself, or MISSING.
    """
    at, *parts = path.split(".")
    value: Any = importlib.import_module(at)
    for part in parts:
        if not isinstance(value, types.ModuleType):
            if not into_classes:
                break
            value = getattr(value, part, MISSING) if isinstance(value, type) else MISSING
            continue
        owner, at = value, f"{at}.{part}"
        try:
            value = getattr(owner, part)
        except AttributeError:
            # A public module has all its members. Importing it again would replace it with a copy.
            if owner.__name__.startswith("tensorflow._api.") and not lookup.serves(at):
                return MISSING
            try:
                value = importlib.import_module(at)
            except ImportError:
                return MISSING
    return value


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_idle(keyword: str, value: ast.AST) -> bool:
    """Whether the argument asks for nothing."""
    return _is_none(value) or (keyword, ast.unparse(value)) == ("num_cores_per_replica", "1")
