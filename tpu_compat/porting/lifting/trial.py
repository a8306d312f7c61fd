"""Builds a rule's expression once on placeholders, so that a wrong one costs only its own call."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat import scopes
from tpu_compat.errors import brief
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.ir.types import SIZE, TensorType

_MODULES = {"tf": tf, "ops": keras.ops, "np": np}
_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SYNTAX = (ir.Lit, ir.Const, ir.Invoke, ir.Index, ir.Slice, ir.List, ir.Tuple)


@dataclasses.dataclass(frozen=True)
class _Blank(ir.Expr):
    """Any tensor of this type."""

    type: TensorType


def fault(code: ir.Expr, wanted: TensorType, shared: SharedState) -> str:
    """How the expression fails, or gives another type. Only one of plain tensors and functions is tried."""

    def blanked(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Var):
            facts = shared.variables[expr.name]
            return _Blank(TensorType(facts.dtype, tuple(facts.shape)))
        kind = expr.type if isinstance(expr, ir.Ref) else None
        if kind == SIZE:
            return _Blank(TensorType("int32", ()))
        return _Blank(TensorType(kind.dtype, kind.shape)) if isinstance(kind, TensorType) else expr

    if any(isinstance(each, ir.Func | ir.ForLoop) for each in ir.walk(code)):
        return ""
    code = ir.rewrite(code, blanked)
    return _tried(code, wanted) if all(map(_is_plain, ir.walk(code))) else ""


def _is_plain(expr: ir.Expr) -> bool:
    if isinstance(expr, ir.Name):
        return expr.text.partition(".")[0] in _MODULES and not expr.text.startswith("tf.raw_ops")
    if isinstance(expr, ir.Operator):
        return expr.label in _OPERATORS
    if isinstance(expr, _Blank):
        return expr.type.dtype not in ("resource", "variant")
    return isinstance(expr, _SYNTAX)


@functools.lru_cache(4096)
def _tried(code: ir.Expr, wanted: TensorType) -> str:
    with scopes.detached(), scopes.tf2_behavior(), tf.Graph().as_default():
        try:
            found = _value(code)
        except Exception as error:
            return f"it would fail with {brief(error)}"
    if not isinstance(found, tf.Tensor):
        return ""
    if found.dtype.name != wanted.dtype or not found.shape.is_compatible_with(wanted.shape):
        return (
            f"it would give {found.dtype.name}{found.shape}, and not {wanted.dtype}{wanted.shape}"
        )
    return ""


def _value(expr: ir.Expr) -> Any:
    if isinstance(expr, _Blank):
        return tf.compat.v1.placeholder(expr.type.dtype, expr.type.shape)
    if isinstance(expr, ir.Lit | ir.Const):
        return [*expr.value] if isinstance(expr, ir.Const) and expr.kind is list else expr.value
    if isinstance(expr, ir.Name):
        module, *path = expr.text.split(".")
        return functools.reduce(getattr, path, _MODULES[module])
    parts = [*map(_value, ir.children(expr))]
    if isinstance(expr, ir.Invoke):
        count = 1 + len(expr.args)
        return parts[0](*parts[1:count], **dict(zip(dict(expr.keywords), parts[count:])))
    if isinstance(expr, ir.Operator):
        return _OPERATORS[expr.label](*parts) if parts[1:] else -parts[0]
    if isinstance(expr, ir.Index):
        return parts[0][tuple(parts[1:]) if parts[2:] else parts[1]]
    if isinstance(expr, ir.Slice):
        return slice(*parts)
    return parts if isinstance(expr, ir.List) else tuple(parts)
