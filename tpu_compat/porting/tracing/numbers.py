"""Follows sizes and rates through the project's own arithmetic, without running any of its code."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from absl import flags

from tpu_compat.porting.ir.origins import (
    Bound,
    Extent,
    Formula,
    Mention,
    Number,
    Place,
    Scope,
    Setting,
    Source,
    leaves,
)
from tpu_compat.porting.tracing.records import key_of

_OPERATORS: dict[type, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Pow: ("**", math.pow),
    ast.USub: ("-", operator.neg),
}
_FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "int": ("int", int),
    "float": ("float", float),
    "math.sqrt": ("math.sqrt", math.sqrt),
    "np.sqrt": ("math.sqrt", math.sqrt),
}
_UNKNOWN = object()
# A longer formula reads better under the name that the author gave it.
_MOST_TERMS = 4


@dataclasses.dataclass(frozen=True)
class _Shape:
    """A tensor's shape, in whatever form the project holds it."""

    tensor: tf.Tensor


class _Sizes(list[Source | None]):
    """A list, with None for an entry that is no number."""


def _as_sizes(found: object) -> _Sizes | None:
    if isinstance(found, _Shape) and found.tensor.shape.rank is not None:
        entries = (_entry(found, at) for at in range(found.tensor.shape.rank))
        return _Sizes(each if isinstance(each, Source) else None for each in entries)
    return found if isinstance(found, _Sizes) else None


def _is_like(sizes: list[Source | None], value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) != len(sizes) or not any(sizes):
        return False
    return all(size is None or size.value == as_number(each) for size, each in zip(sizes, value))


def as_number(value: object) -> Number | None:
    if isinstance(value, tf.compat.v1.Dimension):
        return value.value
    if isinstance(value, np.integer | np.floating):
        return value.item()
    return value if type(value) is int or type(value) is float else None


class Numbers:
    """What is known of the variables of one running function."""

    def __init__(self, frame: Any, scope: Scope) -> None:
        self._frame, self._scope = frame, scope
        self._known: dict[str, Source | _Shape | _Sizes] = {}

    def take_arguments(self, arguments: Mapping[str, object], caller: Place | None) -> None:
        for name, value in arguments.items():
            if (number := as_number(value)) is not None:
                given = caller and caller.source_of(number, name)
                self._known[name] = Bound(number, name, self._scope, given or Source(number))
            elif caller and isinstance(value, list | tuple):
                if fitting := [each for each in caller.lists if _is_like(each, value)]:
                    self._known[name] = _Sizes(fitting[0])

    def describe(self, place: Place, expressions: list[ast.expr]) -> None:
        """Note in `place` the numbers and the lists that these expressions compute."""
        self._locals = self._frame.f_locals

        def visit(node: ast.AST, keyword: str, is_part: bool) -> None:
            found = self._evaluate(node)
            if isinstance(found, Source):
                place.mentions.append(Mention(found, keyword, is_part))
                if not isinstance(node, ast.BinOp | ast.Call):
                    return
            elif (sizes := _as_sizes(found)) is not None:
                place.lists.append(sizes)
            name = (node.arg or "") if isinstance(node, ast.keyword) else ""
            for child in ast.iter_child_nodes(node):
                visit(child, name, is_part or isinstance(found, Source))

        for expression in expressions:
            visit(expression, "", False)
        place.extents = [each for each in self._known.values() if isinstance(each, Extent)]

    def foresee(self, statement: ast.stmt) -> object:
        """Before an assignment: what its right side comes to."""
        self._locals = self._frame.f_locals
        if not isinstance(statement, ast.Assign):
            return _UNKNOWN
        found = self._evaluate(statement.value)
        if found is _UNKNOWN and isinstance(statement.value, ast.Call) and statement.value.args:
            first = self._evaluate(statement.value.args[0])  # it may be a get_shape_list(tensor)
            return _Shape(first) if isinstance(first, tf.Tensor) else found
        return found

    def assigned(self, name: str, value: object, foreseen: object, scope: Scope, time: int) -> None:
        self._known.pop(name, None)
        if isinstance(foreseen, _Shape) and _is_shape_of(value, foreseen.tensor):
            self._known[name] = foreseen
        elif isinstance(foreseen, _Sizes) and _is_like(foreseen, value):
            self._known[name] = foreseen
        elif (number := as_number(value)) is not None:
            fits = isinstance(foreseen, Source) and foreseen.value == number
            source = foreseen if fits else Source(number)
            assert isinstance(source, Source)
            if isinstance(source, Extent) and not source.name:
                source = dataclasses.replace(source, name=name, scope=scope, time=time)
            elif type(source) is Source or len(leaves(source)) > _MOST_TERMS:
                source = Bound(number, name, scope, Source(number))
            self._known[name] = source

    def _evaluate(self, node: ast.AST) -> Any:
        """A Source, a _Shape, some other object, or _UNKNOWN."""
        if isinstance(node, ast.Constant):
            return node.value if (number := as_number(node.value)) is None else Source(number)
        if isinstance(node, ast.Name):
            return self._named(node.id)
        if isinstance(node, ast.Attribute):
            return _attribute(self._evaluate(node.value), node.attr)
        if isinstance(node, ast.List | ast.Tuple):
            entries = map(self._evaluate, node.elts)
            return _Sizes(each if isinstance(each, Source) else None for each in entries)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            ends: list[Any] = [
                each and self._evaluate(each) for each in (node.slice.lower, node.slice.upper)
            ]
            sizes = _as_sizes(self._evaluate(node.value))
            if (
                sizes is None
                or node.slice.step
                or not all(e is None or type(getattr(e, "value", "")) is int for e in ends)
            ):
                return _UNKNOWN
            return _Sizes(sizes[slice(*(each and each.value for each in ends))])
        if isinstance(node, ast.Subscript):
            return _entry(self._evaluate(node.value), self._evaluate(node.slice))
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _OPERATORS:
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            parts = [*map(self._evaluate, operands)]
            lists = [*map(_as_sizes, parts)]
            if isinstance(node.op, ast.Add) and None not in lists:
                return _Sizes(each for sizes in lists for each in sizes or ())
            return _formula(*_OPERATORS[type(node.op)], parts)
        if isinstance(node, ast.Call) and not node.keywords:
            if len(node.args) == 1 and (rule := _FUNCTIONS.get(ast.unparse(node.func))):
                return _formula(*rule, [self._evaluate(node.args[0])])
            if not node.args and isinstance(shape := self._evaluate(node.func), _Shape):
                return shape
        return _UNKNOWN

    def _named(self, name: str) -> Any:
        value = self._locals.get(name, self._frame.f_globals.get(name, _UNKNOWN))
        known, number = self._known.get(name), as_number(value)
        if number is None:
            is_valid = isinstance(known, _Shape) or (
                isinstance(known, _Sizes) and _is_like(known, value)
            )
            return known if is_valid else value
        if isinstance(known, Source) and known.value == number:
            return known
        is_own = name in self._frame.f_code.co_varnames + self._frame.f_code.co_cellvars
        return Source(number) if is_own else Setting(number, name.lower().strip("_"))


def _attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, tf.Tensor):
        return _Shape(owner) if name in ("shape", "get_shape") else _UNKNOWN
    if isinstance(owner, _Shape | Source):
        return owner if name in ("as_list", "dims", "value") else _UNKNOWN
    if isinstance(owner, flags.FlagValues):
        value = owner[name].value if name in owner else _UNKNOWN
    elif isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
        value = getattr(owner, name)
    else:
        value = _UNKNOWN if owner is _UNKNOWN else inspect.getattr_static(owner, name, _UNKNOWN)
    if (number := as_number(value)) is None:
        return value
    if inspect.ismodule(owner) and name == "pi":
        return Formula(number, "math.pi", ())
    return Setting(number, name.lower().strip("_"))


def _entry(owner: Any, index: Any) -> Any:
    at = index.value if isinstance(index, Source) else index
    if isinstance(owner, _Shape) and type(at) is int:
        sizes = owner.tensor.shape.as_list() if owner.tensor.shape.rank else []
        if -len(sizes) <= at < len(sizes) and sizes[at] is not None:
            if tf.is_symbolic_tensor(owner.tensor):
                return Extent(sizes[at], key_of(owner.tensor), at)
    elif isinstance(owner, _Sizes) and type(at) is int and -len(owner) <= at < len(owner):
        return owner[at] or _UNKNOWN
    elif isinstance(owner, dict) and isinstance(at, str):
        value = dict.get(owner, at, _UNKNOWN)
        return value if (number := as_number(value)) is None else Setting(number, at)
    return _UNKNOWN


def _formula(operation: str, compute: Callable[..., Any], parts: list[Any]) -> Any:
    if not all(isinstance(part, Source) for part in parts):
        return _UNKNOWN
    try:
        value = compute(*(part.value for part in parts))
    except (ArithmeticError, ValueError):
        return _UNKNOWN
    if compute is math.pow and all(type(p.value) is int and p.value >= 0 for p in parts):
        value = int(value)
    is_plain = all(type(part) is Source for part in parts)
    if is_plain and compute is operator.neg:
        return Source(value)
    if compute is int and isinstance(parts[0], Extent):
        return parts[0]
    return Formula(value, operation, tuple(parts))


def _is_shape_of(value: object, tensor: tf.Tensor) -> bool:
    if isinstance(value, tf.TensorShape):
        return value == tensor.shape and value.rank is not None
    if not isinstance(value, list | tuple) or len(value) != tensor.shape.rank:
        return False
    return all(as_number(given) == size for given, size in zip(value, tensor.shape.as_list()))
