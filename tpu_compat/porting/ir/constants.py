"""Expressions for the numbers of a graph, and of a call's arguments."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Formula, Place
from tpu_compat.porting.ir.shared import SharedState, refusal

# An array with more elements is stored, and not written out.
MOST_WRITTEN = 16
# What TensorFlow and Keras make of a Python value.
NATURAL = ("float32", "int32", "bool", "string")
# Every Keras backend computes in these. It would narrow or widen the others.
PORTABLE = ("float32", "int32", "bool")
# A value that is called this is part of the structure, whichever setting has the same value.
_STRUCTURAL = ("axis", "axes", "perm", "index")


def dtype_name(value: np.ndarray) -> str:
    return "string" if value.dtype.kind in "OSU" else value.dtype.name


def tf_dtype(name: str) -> ir.Name:
    return ir.Name(f"tf.{tf.as_dtype(name).name}")


def python_value(value: Any) -> Any:
    """A NumPy scalar as Python's, with the fewest digits that give the same number in its own type."""
    if isinstance(value, np.ndarray):
        value = value[()]
    if isinstance(value, np.float32 | np.float16):
        return float(str(value))
    if isinstance(value, np.generic):
        return float(value) if value.dtype.name == "bfloat16" else value.item()
    return value


def number(value: Any, place: Place, hint: str = "", **more: Any) -> ir.Lit:
    value = python_value(value)
    is_sized = type(value) in (int, float) and hint not in _STRUCTURAL
    return ir.Lit(value, hint, place.source_of(value, hint) if is_sized else None, **more)


def written_out(value: np.ndarray, place: Place, hint: str = "") -> ir.Expr:
    if not value.ndim:
        return number(value, place, hint)
    if value.ndim == 1 and value.dtype.kind in "iu" and hint not in _STRUCTURAL:
        sources = place.sources_of(value.tolist())
        return ir.listed(ir.Lit(v, hint, source) for v, source in zip(value.tolist(), sources))
    return ir.listed(written_out(np.asarray(row, value.dtype), place, hint) for row in value)


def in_own_type(expr: ir.Expr) -> ir.Expr:
    """For a place that takes its type from the number: the author's 8 may stand for 8.0."""

    def typed(each: ir.Expr) -> ir.Expr:
        if not (
            isinstance(each, ir.Lit) and each.source and each.kind is not type(each.source.value)
        ):
            return each
        cast = Formula(each.kind(each.source.value), each.kind.__name__, (each.source,))
        return dataclasses.replace(each, source=cast)

    return ir.rewrite(expr, typed)


def stored(value: np.ndarray, place: Place, hint: str, shared: SharedState) -> ir.Expr:
    """An expression that loads it as a NumPy array."""
    if value.dtype.kind == "O":
        flat = [v.encode() if isinstance(v, str) else v for v in value.flat]
        if not all(isinstance(v, bytes) and not v.endswith(b"\0") for v in flat):
            raise refusal(place, "a constant holds objects, or text that ends in a zero byte")
        value = np.array(flat, bytes).reshape(value.shape)
    return ir.invoke("load_array", ir.Const(shared.array(value, hint)))


def as_tensor(
    value: np.ndarray, place: Place, hint: str, shared: SharedState, portable: bool
) -> ir.Expr:
    dtype = dtype_name(value)
    portable &= dtype in PORTABLE
    named: ir.Expr | None = None if dtype in NATURAL else tf_dtype(dtype)
    if not value.size or (value.size > 4 and dtype != "string" and np.all(value == value.flat[0])):
        shape = written_out(np.array(value.shape, int), place, "size")
        named = None if dtype == "float32" else ir.Const(dtype) if portable else tf_dtype(dtype)
        if not value.size or value.flat[0] in (0, 1):
            kind = "ones" if value.size and value.flat[0] else "zeros"
            return ir.invoke(f"{'ops' if portable else 'tf'}.{kind}", shape, dtype=named)
        fill = in_own_type(number(value.flat[0], place, hint))
        if portable:
            return ir.invoke("ops.full", shape, fill, dtype=named)
        return ir.invoke("tf.constant", fill, dtype=named, shape=shape)
    if value.size > MOST_WRITTEN:
        array = stored(value, place, hint, shared)
        return ir.invoke("ops.array" if portable else "tf.constant", array)
    numbers = in_own_type(written_out(value, place, hint))
    return ir.invoke("ops.array" if portable else "tf.constant", numbers, dtype=named)


def literal(value: object) -> str:
    """A Lit's value as Python."""
    if isinstance(value, tuple):
        return "(" + "".join(f"{literal(each)}, " for each in value) + ")"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, bytes) and value.isascii():
        return repr(value.decode())
    return repr(value)
