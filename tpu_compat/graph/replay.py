"""Rebuilds slices of a TF1 graph inside the function that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.graph.walk import Op, Tensor

# Given a source op and its rebuilt inputs: its outputs, or None to have the op copied as it is.
Rewrite = Callable[[Op, list[Tensor]], Sequence[Tensor] | None]

# Placement is the strategy's business, and gradients were taken in the source graph.
_DROPPED_ATTRIBUTES = ("_class", "_gradient_op_type")


class Replay:
    """One execution of a TF1 graph, built slice by slice.

    An op is rebuilt when it is first needed and never again, so slices cannot overlap: an update
    runs once, and every slice sees the same random draw.
    """

    def __init__(self, given: Mapping[str, Tensor], rewrite: Rewrite | None = None) -> None:
        self.values = dict(given)  # by the name of the source tensor; may be overwritten
        self._rewrite = rewrite
        self._done: dict[Op, list[Op]] = {}

    def __call__(self, elements: Iterable[Any]) -> list[Tensor]:
        """Rebuild what `elements` need. Returns the values of the tensors among them."""
        elements = list(elements)
        for op in walk.ancestors(elements, self.values, self._done):
            self._rebuild(op)
        return [self.values[e.name] for e in elements if not isinstance(e, tf.Operation)]

    def fork(self) -> Replay:
        """A copy that knows all that was built so far, and keeps what it builds to itself."""
        other = Replay(self.values, self._rewrite)
        other._done = dict(self._done)
        return other

    def _rebuild(self, op: Op) -> None:
        graph = tf.get_default_graph()
        inputs = [self.values[tensor.name] for tensor in op.inputs]
        controls = [built for control in op.control_inputs for built in self._done.get(control, ())]
        if controls:
            with graph.control_dependencies([c for c in controls if c.graph is graph]):
                outputs, built = self._build(op, inputs)
        else:
            outputs, built = self._build(op, inputs)
        self._done[op] = built
        for source, value in zip(op.outputs, outputs):
            self.values.setdefault(source.name, value)

    def _build(self, op: Op, inputs: list[Tensor]) -> tuple[Sequence[Tensor], list[Op]]:
        outputs = self._rewrite(op, inputs) if self._rewrite else None
        if outputs is None:
            copy = copy_op(op, inputs)
            return copy.outputs, [copy]
        return outputs, [t.op for t in outputs if tf.is_symbolic_tensor(t) and t.dtype != tf.resource]


def copy_op(op: Op, inputs: Sequence[Tensor], **changed: Any) -> Op:
    """Add a copy of `op` to the current graph. `changed` holds AttrValues to override."""
    graph = tf.get_default_graph()
    node = op.node_def
    attributes = {**node.attr, **changed}
    for name in _DROPPED_ATTRIBUTES:
        attributes.pop(name, None)
    if "_lower_using_switch_merge" in attributes:
        if internals.control_flow_util.GraphOrParentsInXlaContext(graph):
            del attributes["_lower_using_switch_merge"]
    for function in walk.functions_below(op.graph, node).values():
        graph._add_function_recursive(_callable_from_eager(function))
    copy = graph._create_op_internal(
        op.type, list(inputs), [out.dtype for out in op.outputs], name=op.name, attrs=attributes
    )
    for source, value in zip(op.outputs, copy.outputs):
        if source.dtype in (tf.variant, tf.resource):
            internals.handle_data_util.copy_handle_data(source, value)
    return copy


def _callable_from_eager(function: Any) -> Any:
    """A Defun, or a function that came with an imported GraphDef, is unknown to eager TF."""
    if isinstance(function, internals.atomic_function.AtomicFunction):
        return function
    if not hasattr(function, "_tpu_compat_atomic"):
        function._tpu_compat_atomic = internals.atomic_function.from_function_def(function.definition)
    return function._tpu_compat_atomic
