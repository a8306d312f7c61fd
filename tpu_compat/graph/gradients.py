"""Notes where a model_fn asks for gradients: the place where its graph is cut.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tpu_compat import internals
from tpu_compat.notes import Notes
from tpu_compat.types import Gradient, Graph, Nest, Op, Tensor, Variable

_AGAIN = " (again)"


@dataclasses.dataclass
class GradientCall:
    """One tf.gradients call with respect to variables, directly or through an optimizer."""

    objectives: list[Tensor]
    seeds: list[Tensor]  # the ones that the backward pass starts from
    variables: list[Variable]
    gradients: list[Gradient]  # tensors or IndexedSlices, one for each variable


@dataclasses.dataclass(frozen=True)
class _CallNotes(Notes):
    """Kept with a graph while its calls are being noted."""

    calls: list[GradientCall] | None = None
    thread: int = 0  # each replica of a MirroredStrategy has its own


@contextlib.contextmanager
def noting_gradients() -> Iterator[list[GradientCall]]:
    """Collect the gradient calls made in the current graph."""
    calls: list[GradientCall] = []
    graph = tf.get_default_graph()
    notes, thread = _CallNotes.of(graph), threading.get_ident()
    outer = notes.calls
    # A second cut would hide the call from the first.
    if outer is not None and notes.thread == thread:
        known = len(outer)
        yield calls
        calls += outer[known:]
        return

    def noted(
        differentiate: Callable[..., list[Gradient]],
        ys: Nest,
        xs: Nest,
        grad_ys: Nest = None,
        *args: Any,
        **kwargs: Any,
    ) -> list[Gradient]:
        if not is_noted(graph, ys, xs, grad_ys):
            return differentiate(ys, xs, grad_ys, *args, **kwargs)
        targets, sources = _as_list(ys), as_variables(_as_list(xs), graph)
        with tf.name_scope("cut"):
            seeds = [tf.ones_like(y) for y in targets]
        gradients = differentiate(targets, sources, seeds, *args, **kwargs)
        with tf.name_scope("cut"):
            gradients = [None if gradient is None else separate(gradient) for gradient in gradients]
        pairs = {id(x): (x, g) for x, g in zip(sources, gradients) if g is not None}.values()
        calls.append(GradientCall(targets, seeds, [x for x, _ in pairs], [g for _, g in pairs]))
        return gradients

    _CallNotes.update(graph, calls=calls, thread=thread)
    try:
        with internals.graphs.intercept_gradients(noted):
            yield calls
    finally:
        _CallNotes.update(graph, calls=None)


def is_noted(graph: Graph, ys: Nest, xs: Nest, grad_ys: Nest) -> bool:
    """Whether this call is a plain one: by variables alone, and outside any cond or loop."""
    return (
        grad_ys is None
        and tf.get_default_graph() is graph
        and not internals.graphs.in_tf1_control_flow(graph)
        and all(isinstance(x, tf2.Variable) for x in as_variables(_as_list(xs), graph))
        and all(isinstance(y, tf.Tensor) and y.dtype.is_floating for y in _as_list(ys))
    )


def nth_name(variable: str, taken: Container[str]) -> str:
    """The name for a variable's next gradient: `w`, `w (again)`, `w (again) (again)` and so on."""
    while variable in taken:
        variable += _AGAIN
    return variable


def variable_of(name: str) -> str:
    """The inverse of nth_name."""
    return name.partition(_AGAIN)[0]


def used_by(calls: Iterable[GradientCall], order: Iterable[Op]) -> list[GradientCall]:
    """The calls, and of each only the gradients, that the ops in `order` include."""
    present = set(order)
    kept = []
    for call in calls:
        pairs = [
            (x, g) for x, g in zip(call.variables, call.gradients) if parts(g)[0].op in present
        ]
        if pairs:
            variables, gradients = map(list, zip(*pairs))
            kept.append(dataclasses.replace(call, variables=variables, gradients=gradients))
    return kept


def parts(gradient: Gradient) -> list[Tensor]:
    if not isinstance(gradient, tf.IndexedSlices):
        return [gradient]
    return [t for t in (gradient.values, gradient.indices, gradient.dense_shape) if t is not None]


def from_parts(tensors: list[Tensor]) -> Gradient:
    return tensors[0] if len(tensors) == 1 else tf.IndexedSlices(*tensors)


def substitutions(old: Gradient, new: Gradient) -> dict[str, Tensor]:
    """The tensors of gradient `new`, by the names of `old`'s, and in its dense or sparse form."""
    if not isinstance(old, tf.IndexedSlices):
        return {old.name: tf.convert_to_tensor(new)}
    if not isinstance(new, tf.IndexedSlices):
        new = tf.IndexedSlices(new, tf.range(tf.shape(new)[0]))
    return {old.values.name: new.values, old.indices.name: tf.cast(new.indices, old.indices.dtype)}


def separate(gradient: Gradient) -> Gradient:
    """Give a gradient a tensor of its own: two variables may otherwise share one."""
    if isinstance(gradient, tf.IndexedSlices):
        values, indices = tf.identity(gradient.values), tf.identity(gradient.indices)
        return tf.IndexedSlices(values, indices, gradient.dense_shape)
    return tf.identity(gradient)


def _as_list(value: Nest) -> list[Tensor]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def as_variables(sources: list[Tensor], graph: Graph) -> list[Tensor | Variable]:
    """A TF 1.15 optimizer names a reference variable by its tensor."""
    if not any(isinstance(x, tf.Tensor) and x.op.type == "VariableV2" for x in sources):
        return sources
    known = {variable.name: variable for variable in graph.get_collection("variables")}
    return [known.get(x.name, x) if isinstance(x, tf.Tensor) else x for x in sources]
