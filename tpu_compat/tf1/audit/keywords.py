"""Holds a call's keywords against the function's signature, now and in TF 1.15."""

from __future__ import annotations

import ast
import difflib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1.api import differences, signatures
from tpu_compat.tf1.api.signatures import Signature
from tpu_compat.tf1.audit.findings import Problem
from tpu_compat.tf1.behaviour import binding
from tpu_compat.tf1.dialect.call_differences import accepts


def given(call: ast.Call) -> dict[str, ast.expr]:
    return {each.arg: each.value for each in call.keywords if each.arg}


def problems(
    name: str, functions: Sequence[Any], old: Signature | None, passed: Mapping[str, ast.expr]
) -> Iterator[Problem]:
    """`functions` are all that the name may mean. `old` is its signature in 1.15, if that holds."""
    current = [_signature(function) for function in functions] if passed else []
    known = [each for each in current if each is not None]
    if not known or len(known) < len(current):
        return
    for keyword, value in passed.items():
        if any(accepts(each, [keyword]) for each in known):
            continue
        if old and keyword in old.names:
            yield from _lost(name, keyword, value, old, known[-1])
            continue
        ever = ", and took none in TF 1.15" if old and not old.takes_any_keyword else ""
        similar = difflib.get_close_matches(keyword, known[0].names, 1)
        advice = f"Is `{similar[0]}` meant?" if similar else f"It takes {_listed(known[0])}."
        yield Problem("error", f"{name} takes no argument `{keyword}`{ever}. {advice}", TypeError)


def _lost(
    name: str, keyword: str, value: ast.expr, old: Signature, new: Signature
) -> Iterator[Problem]:
    """A TF1 module's call is read by the old signature, which copes with all but a real request."""
    if keyword in differences.renames(old, new) or ast.unparse(value) == old.defaults.get(keyword):
        return
    short = name.removeprefix("tf.").removeprefix("compat.v1.")
    if any(short in names for names in binding.listed()):
        message = f"{name} has lost its argument `{keyword}` since TF 1.15. Leave it out."
        severity = "error" if isinstance(value, ast.Constant) else "warning"
        yield Problem(severity, message, UnsupportedError)


def _signature(function: Any) -> Signature | None:
    """A function's signature, or None where that may not tell all that a call accepts."""
    if inspect.isclass(function):
        if type(function).__call__ is not type.__call__ or function.__init__ is object.__init__:
            return None
    elif not inspect.isroutine(function):
        return None
    return signatures.of(function)


def _listed(signature: Signature) -> str:
    return ", ".join(signature.names) or "none"
