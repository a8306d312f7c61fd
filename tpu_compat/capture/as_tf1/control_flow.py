"""Gives If and While ops what TF 1.15's Switch-and-Merge conds and loops had.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals, patching
from tpu_compat.graph import grappler
from tpu_compat.types import Gradient, Graph, Nest, Variable


@contextlib.contextmanager
def bodies_as_outside() -> Iterator[None]:
    """A branch or a loop's body goes on in the scopes around it, as it did in TF 1.15.

    Tracing would set use_resource, and name Adam's `cond/beta1_power` just `beta1_power`.
    """
    from tpu_compat.checkpoints import respelling  # which Python 3.7 cannot load

    scopes: list[str] = []
    bare_names: list[str] = []

    def note_bare_name(create: Callable[..., Variable], **keywords: Any) -> Variable:
        variable = create(**keywords)
        if scopes and variable.op.name.startswith(scopes[-1]):
            bare = variable.op.name[len(scopes[-1]) :]
            earlier = bare_names.count(bare)
            bare_names.append(bare)
            respelling.note(variable, f"{bare}_{earlier}" if earlier else bare)
        return variable

    def trace_as_outside(
        trace: Callable[..., Graph],
        name: str,
        python_func: Callable[..., Nest],
        *args: Any,
        **kwargs: Any,
    ) -> Graph:
        """The parameters have TensorFlow's names, since some of its calls use keywords."""
        if not getattr(kwargs.get("func_graph"), "is_control_flow_graph", False):
            return trace(name, python_func, *args, **kwargs)
        use_resource = tf.get_variable_scope().use_resource

        def as_outside(*arguments: Nest) -> Nest:
            tf.get_variable_scope().set_use_resource(use_resource)
            with tf.name_scope(scopes[-1].lstrip("/")):
                return python_func(*arguments)

        scopes.append(tf.get_default_graph().get_name_scope() + "/")
        try:
            return trace(name, as_outside, *args, **kwargs)
        finally:
            scopes.pop()

    def trace_apart(trace: Callable[..., Graph], *args: Any, **kwargs: Any) -> Graph:
        body = trace_as_outside(trace, *args, **kwargs)
        if not internals.graphs.is_loop_body(body):  # which Grappler never merges with its caller
            grappler.keep_sums_behind(body.outputs)
        return body

    tracing = patching.intercepted(internals.func_graph, "func_graph_from_py_func", trace_apart)
    with tracing, tf.variable_creator_scope(note_bare_name):
        yield


@contextlib.contextmanager
def sparse_loop_gradients() -> Iterator[None]:
    """Keep the gradient of a gather in a loop sparse. A dense one has momentum move every row."""

    def aggregate(add: Callable[..., Gradient], terms: Sequence[Gradient]) -> Gradient:
        # The sum so far comes first, as a dense argument. TensorFlow makes it sparse if we do.
        so_far, *new = terms
        if (
            internals.graphs.is_loop_gradient(tf.get_default_graph())
            and isinstance(so_far, tf.Tensor)
            and _is_argument(so_far)
            and all(isinstance(term, tf.IndexedSlices) for term in new)
        ):
            rows = tf.range(tf.shape(so_far)[0])
            return add([tf.IndexedSlices(so_far, rows, tf.shape(so_far)), *new])
        return add(terms)

    sums = patching.intercepted(
        internals.backprop_util, "AggregateIndexedSlicesGradients", aggregate
    )
    with sums, internals.graphs.loops_carrying_slices():
        yield


def all_rows_after_two_gathers() -> AbstractContextManager[None]:
    """If both branches of a cond gather from a variable, the idle one adds a zero for each row."""

    def with_all_rows(match: Callable[..., None], kind: int, branches: Sequence[Graph]) -> None:
        if internals.graphs.are_cond_gradients(kind, branches):
            for at, pair in enumerate(zip(*(branch.structured_outputs for branch in branches))):
                if all(isinstance(each, tf.IndexedSlices) for each in pair):
                    for branch, slices in zip(branches, pair):
                        with branch.as_default():
                            branch.structured_outputs[at] = _padded(slices)
        match(kind, branches)

    return internals.graphs.intercept_matching_of_branches(with_all_rows)


def _padded(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    zeros = tf.zeros(slices.dense_shape, slices.dtype)
    rows = tf.range(tf.cast(slices.dense_shape[0], slices.indices.dtype))
    return tf.IndexedSlices(
        tf.concat([slices.values, zeros], 0),
        tf.concat([slices.indices, rows], 0),
        slices.dense_shape,
    )


def _is_argument(tensor: tf.Tensor) -> bool:
    op = tensor.op
    return _is_argument(op.inputs[0]) if op.type == "Identity" else op.type == "Placeholder"
