"""The script's own arithmetic on its flags, such as `int(examples / batch_size * epochs)`.

A formula is a syntax tree whose names are those of settings. None of the script's code is run.
"""

from __future__ import annotations

import ast
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from absl import flags

from tpu_compat.porting.tracing.numbers import as_number

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (int, float, round, min, max)},
    **{f"math.{each.__name__}": each for each in (math.ceil, math.floor, math.sqrt)},
}


def value_of(formula: ast.expr, settings: Mapping[str, Any]) -> Any:
    """None where it has none."""
    try:
        if isinstance(formula, ast.BinOp):
            operands = (value_of(each, settings) for each in (formula.left, formula.right))
            return _OPERATORS[type(formula.op)](*operands)
        if isinstance(formula, ast.Call):
            function = _FUNCTIONS[ast.unparse(formula.func)]
            return function(*(value_of(each, settings) for each in formula.args))
        return settings[formula.id] if isinstance(formula, ast.Name) else ast.literal_eval(formula)
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return None


def settings_in(formula: ast.expr) -> set[str]:
    called = {
        id(part)
        for each in ast.walk(formula)
        if isinstance(each, ast.Call)
        for part in ast.walk(each.func)
    }
    return {e.id for e in ast.walk(formula) if isinstance(e, ast.Name) and id(e) not in called}


class Reader:
    """Reads the expressions of one running function. `body` is its syntax, without inner functions'."""

    def __init__(self, frame: FrameType, body: list[ast.AST], settings: Mapping[str, Any]) -> None:
        self._names = {**frame.f_globals, **frame.f_locals}
        self._body, self._settings = body, settings

    def formula(self, node: ast.expr, before: float = math.inf) -> ast.expr | None:
        """`before` is the line above which a variable's assignment is looked for."""
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            left, right = self.formula(node.left, before), self.formula(node.right, before)
            return left and right and ast.BinOp(left, node.op, right)
        if isinstance(node, ast.Call) and not node.keywords:
            name = ast.unparse(node.func).replace("np.", "math.")
            if name == "len" and isinstance(
                sized := self._object(node.args[0]), list | tuple | dict
            ):
                return ast.Constant(len(sized))
            parts = (
                [self.formula(each, before) for each in node.args] if name in _FUNCTIONS else [None]
            )
            function = ast.parse(name, mode="eval").body if all(parts) else None
            return function and ast.Call(function, [each for each in parts if each], [])
        if (number := as_number(self._object(node))) is None:
            return None
        key = getattr(node, "attr", None) or getattr(getattr(node, "slice", None), "value", None)
        if isinstance(key, str) and self._settings.get(key) == number:
            return ast.Name(key)
        return self._assigned(node, number, before) or ast.Constant(number)

    def _assigned(self, node: ast.expr, number: float, before: float) -> ast.expr | None:
        for each in reversed(self._body) if isinstance(node, ast.Name) else ():
            if isinstance(each, ast.Assign) and each.lineno < min(before, node.lineno):
                if any(getattr(target, "id", "") == ast.unparse(node) for target in each.targets):
                    formula = self.formula(each.value, each.lineno)
                    if formula and value_of(formula, self._settings) == number:
                        return formula
        return None

    def _object(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if not isinstance(node, ast.Attribute | ast.Subscript):
            return None
        owner = self._object(node.value)
        if isinstance(node, ast.Subscript):
            key = self._object(node.slice)
            return (
                dict.get(owner, key) if isinstance(owner, dict) and isinstance(key, str) else None
            )
        if isinstance(owner, flags.FlagValues) or type(owner).__name__ == "_FlagValuesWrapper":
            return owner[node.attr].value if node.attr in owner else None
        return inspect.getattr_static(owner, node.attr, None)
