"""Finds the global steps at which a training changes its behaviour.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import NodeDef, Op

_LONGEST_CONSTANT = 256
_PASSING = {
    *"Identity ReadVariableOp Cast StopGradient Reshape Squeeze ExpandDims".split(),
    *"Switch RefSwitch Enter RefEnter Snapshot Fill".split(),
}
_COMPARING = {*"Less LessEqual Greater GreaterEqual Equal NotEqual Minimum Maximum".split()}
_DIVIDING = {"RealDiv", "Div", "DivNoNan", "FloorDiv", "TruncateDiv"}
_SIGN_TESTS = {"Relu", "Sign", "Abs"}


class Turn(NamedTuple):
    """A global step at which some comparison or rounding comes out otherwise."""

    step: float
    period: float = 0.0  # after which it comes again


class _Line(NamedTuple):
    """A value that is slope * step + offset, at least in the first period."""

    slope: Any
    offset: Any
    period: float = 0.0


def turns(ops: Sequence[Op], counters: Collection[Op]) -> list[Turn]:
    """Of a step's ops, conds and loops included. `counters` stand for the global step."""
    if not ops:
        return []
    small = (op for op in ops if op.type != "Const" or _is_small(op.outputs[0].shape))
    nodes = [op.node_def for op in sorted(small, key=internals.graphs.position)]
    library = internals.graphs.functions(ops[0].graph)
    return turns_of_nodes(nodes, [op.name for op in counters], library)


def turns_of_nodes(
    nodes: Sequence[NodeDef], counters: Collection[str], library: Mapping[str, Any] | None = None
) -> list[Turn]:
    found: set[Turn] = set()
    _scan(nodes, dict.fromkeys(counters, _Line(1.0, 0.0)), library or {}, found)
    return sorted(found)


def within(
    found: Iterable[Sequence[float]], first: int, last: int, periods: int = 1
) -> list[float]:
    """The turns from `first` to `last`. Of a periodic one, those of its first `periods` there."""
    steps: set[float] = set()
    for step, period in found:
        if period and step < first:
            step += period * math.ceil((first - step) / period)
        repeated = (step + count * period for count in range(periods))
        steps.update(each for each in repeated if first - 1 <= each <= last)
    return sorted(steps)


def steps_for(found: Iterable[Sequence[float]], taken: range, last: int) -> list[int]:
    """The steps before, at and past each turn, and the last one, unless they were taken already."""
    steps = {last}
    for turn in within(found, taken.start, last, periods=2):  # one does not show the period
        steps |= {math.ceil(turn) - 1, math.ceil(turn), math.floor(turn) + 1}
    return sorted(step for step in steps if taken.stop <= step <= last)


def _is_small(shape: tf.TensorShape) -> bool:
    return (shape.num_elements() or 0) <= _LONGEST_CONSTANT


def _scan(
    nodes: Sequence[NodeDef], known: dict[str, _Line], library: Mapping[str, Any], found: set[Turn]
) -> None:
    waiting = {node.name: node for node in nodes}

    def sources(node: NodeDef) -> list[str]:
        return [ref.partition(":")[0] for ref in node.input if ref[0] != "^"]

    def earlier(name: str) -> list[str]:
        return [each for each in sources(waiting[name]) if each in waiting]

    for name in walk.in_order(waiting, earlier):
        node = waiting[name]
        given = [known.get(each) for each in sources(node)]
        if any(each and np.any(each.slope) for each in given):
            for called in {node.op, *walk.called_functions(node)} & {*library}:
                function = library[called].definition
                names = [argument.name for argument in function.signature.input_arg]
                inner = {n: line for n, line in zip(names, given[-len(names) :]) if line}
                _scan(function.node_def, inner, library, found)
        with np.errstate(all="ignore"):
            try:
                line = _line_of(node, given, found)
            except ValueError:  # constants whose shapes do not fit without their reshaping
                continue
        if line:
            known[name] = line


def _line_of(node: NodeDef, given: Sequence[_Line | None], found: set[Turn]) -> _Line | None:
    if node.op == "Const":
        tensor = node.attr["value"].tensor
        dtype, shape = tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.tensor_shape)
        is_number = (dtype.is_floating or dtype.is_integer) and _is_small(shape)
        return _Line(0.0, tf.make_ndarray(tensor).astype(float)) if is_number else None
    one, other = [*given, None, None][:2]
    if node.op in _PASSING:
        return other if node.op == "Fill" else one
    if one and node.op == "Neg":
        return _Line(-one.slope, -one.offset, one.period)
    if one and node.op in (*_SIGN_TESTS, "Floor", "Ceil"):
        _note_crossing(one, _Line(0.0, float(node.op not in _SIGN_TESTS)), found)
        return None if node.op == "Sign" else one
    return _combined(node.op, one, other, found) if one and other else None


def _combined(op_type: str, one: _Line, other: _Line, found: set[Turn]) -> _Line | None:
    period, is_fixed = one.period or other.period, not np.any(other.slope)
    if op_type in ("Add", "AddV2", "AssignAdd", "Sub"):
        sign = -1 if op_type == "Sub" else 1
        return _Line(one.slope + sign * other.slope, one.offset + sign * other.offset, period)
    if op_type == "Mul" and (is_fixed or not np.any(one.slope)):
        slope = one.slope * other.offset + other.slope * one.offset
        return _Line(slope, one.offset * other.offset, period)
    if op_type in _COMPARING:
        _note_crossing(one, other, found)
        if op_type in ("Minimum", "Maximum"):
            return one if is_fixed and np.any(one.slope) else None if is_fixed else other
    if is_fixed and op_type in ("FloorMod", "Mod", "TruncateMod") and np.any(one.slope):
        line = one._replace(period=abs(float(np.max(other.offset / one.slope))))
        _note_crossing(line, other, found)
        return line
    if is_fixed and op_type in _DIVIDING:
        if op_type in ("FloorDiv", "TruncateDiv"):
            _note_crossing(one, other, found)
        return _Line(one.slope / other.offset, one.offset / other.offset, period)
    return None


def _note_crossing(one: _Line, other: _Line, found: set[Turn]) -> None:
    steps = np.ravel(np.divide(other.offset - one.offset, one.slope - other.slope))
    period = one.period or other.period
    found.update(Turn(round(float(step), 3), period) for step in steps if np.isfinite(step))
