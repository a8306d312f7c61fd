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
from tpu_compat.types import Gradient, Graph, Nest


def bodies_as_outside() -> AbstractContextManager[None]:
    """Tracing a branch or a loop's body sets the scope's use_resource. This undoes that."""

    def trace_as_outside(
        trace: Callable[..., Graph], name: str, body: Callable[..., Nest], *args: Any, **kwargs: Any
    ) -> Graph:
        use_resource = tf.get_variable_scope().use_resource

        def as_outside(*arguments: Nest) -> Nest:
            tf.get_variable_scope().set_use_resource(use_resource)
            return body(*arguments)

        is_control_flow = getattr(kwargs.get("func_graph"), "is_control_flow_graph", False)
        return trace(name, as_outside if is_control_flow else body, *args, **kwargs)

    return patching.intercepted(internals.func_graph, "func_graph_from_py_func", trace_as_outside)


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


def _is_argument(tensor: tf.Tensor) -> bool:
    op = tensor.op
    return _is_argument(op.inputs[0]) if op.type == "Identity" else op.type == "Placeholder"
