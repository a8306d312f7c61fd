"""What parity reads off a traced step: its turns, its GELU, and the values of its forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow.compat.v1 as tf
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from tpu_compat.parity.reference import late, probes
from tpu_compat.types import NodeDef

# TensorFlow's op for each primitive, or jitted function, that those two readings know.
_OPS = dict(
    each.split("=")
    for each in """add=Add sub=Sub mul=Mul div=RealDiv neg=Neg rem=Mod remainder=FloorMod floor=Floor
    floor_divide=FloorDiv ceil=Ceil sign=Sign abs=Abs relu=Relu lt=Less le=LessEqual gt=Greater
    ge=GreaterEqual eq=Equal ne=NotEqual min=Minimum max=Maximum convert_element_type=Cast copy=Identity
    reshape=Reshape squeeze=Squeeze broadcast_in_dim=Identity stop_gradient=Identity device_put=Identity
    tanh=Tanh erf=Erf erfc=Erfc""".split()
)
_STEP = "global_step"
_LONGEST_CONSTANT = 256


def _nodes(closed: Any, given: Sequence[str], prefix: str, found: list[NodeDef]) -> list[str]:
    """Adds its equations as ops, with those of the functions that it calls. Gives its results' names."""
    graph = getattr(closed, "jaxpr", closed)
    names: dict[int, str] = {}

    def constant(value: Any) -> str:
        name = f"{prefix}/{len(found)}"
        if np.size(value) <= _LONGEST_CONSTANT and np.asarray(value).dtype.kind in "fiu":
            tensor = tf.make_tensor_proto(np.asarray(value, np.float64))
            found.append(
                tf.NodeDef(name=name, op="Const", attr={"value": tf.AttrValue(tensor=tensor)})
            )
            return name
        return ""

    def name_of(value: Any) -> str:
        return (
            constant(value.val) if isinstance(value, Literal) else names.get(id(value))
        ) or "unknown"

    names.update(zip(map(id, graph.constvars), map(constant, getattr(closed, "consts", ()))))
    names.update(zip(map(id, graph.invars[::-1]), given[::-1]))
    for at, step in enumerate(graph.eqns):
        inputs, name = [*map(name_of, step.invars)], f"{prefix}.{at}"
        op, results = _OPS.get(str(step.params.get("name", step.primitive.name))), [name]
        if op:
            found.append(tf.NodeDef(name=name, op=op, input=inputs))
        for number, inner in enumerate(() if op else _called_by(step)):
            results = _nodes(inner, inputs, f"{name}-{number}", found)
        if step.primitive.name not in ("cond", "scan", "while"):
            names.update(zip(map(id, step.outvars), results))
    return [*map(name_of, graph.outvars)]


def _called_by(step: Any) -> Iterator[Any]:
    given = (
        each
        for value in step.params.values()
        for each in (value if isinstance(value, tuple) else [value])
    )
    return (each for each in given if hasattr(each, "eqns"))


def facts_of(closed: Any, counter: int | None) -> dict[str, Any]:
    """`counter` is the place of the global step among its arguments."""
    found: list[NodeDef] = []
    _nodes(closed, [_STEP * (at == counter) for at in range(len(closed.in_avals))], "step", found)
    return {"turns": late.turns_of_nodes(found, [_STEP]), "gelu": probes.gelu_forms(found)}


def fingerprints(closed: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
    """Of each float that it computes on the way to its results."""
    graph, steps = closed.jaxpr, []
    needed = {id(each) for each in graph.outvars}
    for step in reversed(graph.eqns):
        if not needed.isdisjoint(map(id, step.outvars)):
            steps.append(step)
            needed.update(map(id, step.invars))
    floats = [
        v
        for step in steps
        for v in step.outvars
        if id(v) in needed and "float" in str(v.aval.dtype)
    ]
    unnamed = graph.debug_info._replace(result_paths=None)
    whole = jaxpr_as_fun(
        ClosedJaxpr(graph.replace(outvars=floats, debug_info=unnamed), closed.consts)
    )
    return [probes.fingerprint(np.asarray(each)).numpy() for each in jax.jit(whole)(*arguments)]
