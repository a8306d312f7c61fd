"""Describes a TF1 variable, and finds the Keras initialiser that draws as its own does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat.graph import walk
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.shared import SharedState, VariableFacts, refusal
from tpu_compat.porting.tracing.records import Trace
from tpu_compat.types import Op, Tensor, Variable

# The standard deviation of a standard normal that is cut off at two.
_TRUNCATED = 0.87962566103423978
_NAMED: dict[tuple[float, str, str], str] = {
    (1, "fan_avg", "uniform"): "glorot_uniform",
    (1, "fan_avg", "truncated_normal"): "glorot_normal",
    (2, "fan_in", "uniform"): "he_uniform",
    (2, "fan_in", "truncated_normal"): "he_normal",
    (1, "fan_in", "uniform"): "lecun_uniform",
    (1, "fan_in", "truncated_normal"): "lecun_normal",
}


def describe(
    variable: Variable, start: Tensor | None, trace: Trace, shared: SharedState
) -> VariableFacts:
    """`start` is its initial value as it was made, before any warm start replaced that."""
    place, name = trace.place_of(variable.op), variable.op.name
    if not variable.shape.is_fully_defined():
        raise refusal(place, f"the variable {name} has no fixed shape")
    shape = variable.shape.as_list()
    trained = {id(each) for each in variable.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
    facts = VariableFacts(
        name, shape, variable.dtype.base_dtype.name, id(variable) in trained, place
    )
    sources = [shared.setting_behind(each) for each in place.sources_of([*shape])]
    facts.sizes = [ir.Lit(size, "size", source) for size, source in zip(shape, sources)]
    if start is not None:
        _describe_start(facts, start, shared)
    return facts


def _describe_start(facts: VariableFacts, start: Tensor, shared: SharedState) -> None:
    above = walk.data_ancestors([start])
    others = {op.name for op in above if op.type == "VarHandleOp"}
    fixed = tf.get_static_value(start.op.inputs[1] if start.op.type == "Fill" else start)
    if fixed is None and not others and not any(op.type.endswith("If") for op in above):
        fixed = _linear_in(start, None)[1] if start.dtype.is_floating else None
    if len(others) == 1 and all(
        op.type in _COPYING or op.type.endswith("If") for op in _near(start)
    ):
        facts.copies = others.pop()
    elif fixed is not None:
        describe_constant(facts, np.asarray(fixed, start.dtype.as_numpy_dtype), shared)
    elif any(op.type == "Qr" for op in above):
        facts.initializer = _orthogonal(_near(start)[0], facts)
    elif len(draws := [op for op in above if op.type in _DRAWS]) == 1:
        scale, shift = _linear_in(start, draws[0])
        if scale is not None and shift is not None and np.size(scale) == np.size(shift) == 1:
            facts.initializer = _random(_DRAWS[draws[0].type], float(scale), float(shift), facts)


_OF_CONSTANTS: dict[str, Callable[..., Any]] = {
    "Sqrt": np.sqrt,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Pow": np.power,
    "Neg": np.negative,
}
_COPYING = ("Identity", "ReadVariableOp")
_DRAWS = {
    "RandomUniform": "uniform",
    "TruncatedNormal": "truncated_normal",
    "RandomStandardNormal": "untruncated_normal",
}
_DRAWS |= {"StatelessRandomUniformV2": "uniform", "StatelessTruncatedNormalV2": "truncated_normal"}
_DRAWS |= {"StatelessRandomNormalV2": "untruncated_normal"}


def _near(start: Tensor) -> list[Op]:
    """Its op, behind any Identity."""
    return _near(start.op.inputs[0]) if start.op.type == "Identity" else [start.op]


def _orthogonal(op: Op, facts: VariableFacts) -> ir.Expr | None:
    """TF1's is a gain times the reshaped Q. contrib's, for convolutions, are built otherwise."""
    if op.type != "Mul" or op.inputs[1].op.type != "Reshape":
        return None
    if (gain := tf.get_static_value(op.inputs[0])) is None or np.ndim(gain):
        return None
    if gain == 1:
        return ir.Lit("orthogonal", "initializer")
    return ir.invoke("keras.initializers.Orthogonal", constants.number(gain, facts.place, "gain"))


def describe_constant(facts: VariableFacts, value: np.ndarray, shared: SharedState) -> None:
    if value.size and np.all(value == value.flat[0]):
        facts.fill = constants.python_value(value.flat[0])
        named = {0: "zeros", 1: "ones"}.get(facts.fill)
        number = constants.number(facts.fill, facts.place, "value")
        facts.initializer = (
            ir.Lit(named, "initializer")
            if named
            else ir.invoke("keras.initializers.Constant", number)
        )
    else:
        facts.values = value
        small = value.size <= constants.MOST_WRITTEN and value.ndim == 1
        written = (
            constants.written_out(value, facts.place, "index")
            if small
            else constants.stored(value, facts.place, facts.name, shared)
        )
        facts.initializer = ir.invoke("keras.initializers.Constant", written)


def _linear_in(tensor: Tensor, draw: Op | None) -> tuple[Any, Any]:
    """(a, b), where the tensor is a * draw + b. They are None if it is not."""
    op, unknown = tensor.op, (None, None)
    if op is draw:
        return 1.0, 0.0
    if (fixed := tf.get_static_value(tensor)) is not None:
        return 0.0, fixed
    if op.type in ("Identity", "Cast"):
        return _linear_in(op.inputs[0], draw)
    if op.type in _OF_CONSTANTS:  # as in a hand-written Xavier's `1 / tf.sqrt(size / 2)`
        parts = [_linear_in(each, None)[1] for each in op.inputs]
        return unknown if any(e is None for e in parts) else (0.0, _OF_CONSTANTS[op.type](*parts))
    if op.type not in ("Add", "AddV2", "Sub", "Mul", "RealDiv"):
        return unknown
    (a, b), (c, d) = (_linear_in(each, draw) for each in op.inputs)
    if (
        b is None
        or d is None
        or (np.any(c) and (op.type == "RealDiv" or op.type == "Mul" and np.any(a)))
    ):
        return unknown
    if op.type == "Mul":
        return a * d + c * b, b * d
    if op.type == "RealDiv":
        return a / d, b / d
    return (a - c, b - d) if op.type == "Sub" else (a + c, b + d)


def _random(kind: str, scale: float, shift: float, facts: VariableFacts) -> ir.Expr:
    def number(value: float, hint: str) -> ir.Lit:
        return constants.number(np.float32(value), facts.place, hint)

    is_centred = math.isclose(shift, -scale / 2 if kind == "uniform" else 0, rel_tol=1e-6)
    spread = {"uniform": scale / math.sqrt(12), "truncated_normal": scale * _TRUNCATED}.get(
        kind, scale
    )
    is_round = float(f"{scale:.2g}") == constants.python_value(np.float32(scale))
    if is_centred and not (is_round and _is_written(facts.place, scale, shift)):
        fans = _fans(facts.shape)
        # contrib's truncated normal widens by 1.3, where Keras's and TF1's own divide by _TRUNCATED.
        for factor in (1, 2, 1 / 3, 2.6 * _TRUNCATED**2, 1.3 * _TRUNCATED**2):
            for mode, fan in sorted(
                fans.items(), key=lambda each: each[0] == "fan_avg" and factor != 1
            ):
                if math.isclose(spread**2 * fan, factor, rel_tol=1e-5):
                    if named := _NAMED.get((factor, mode, kind)):
                        return ir.Lit(named, "initializer")
                    given = (
                        ir.Lit(round(factor, 6), "scale"),
                        ir.Lit(mode, "mode"),
                        ir.Lit(kind, "distribution"),
                    )
                    return ir.invoke("keras.initializers.VarianceScaling", *given)
    if kind == "uniform":
        return ir.invoke(
            "keras.initializers.RandomUniform",
            number(shift, "minval"),
            number(shift + scale, "maxval"),
        )
    name = "TruncatedNormal" if kind == "truncated_normal" else "RandomNormal"
    mean = number(shift, "mean") if shift else None
    return ir.invoke(f"keras.initializers.{name}", mean=mean, stddev=number(scale, "stddev"))


def _is_written(place: Place, *values: float) -> bool:
    """A number that the statement mentions only equals a scaled one by chance."""
    mentioned = {
        np.float32(each.source.value) for each in place.mentions if type(each.source.value) is float
    }
    return any(np.float32(value) in mentioned for value in values if value)


def _fans(shape: list[int]) -> dict[str, float]:
    into, out = (shape or [1])[-2:] if len(shape) > 1 else (shape or [1]) * 2
    field = math.prod(shape[:-2])
    return {"fan_avg": (into + out) * field / 2, "fan_in": into * field, "fan_out": out * field}
