"""Rebuilds slices of a TF1 graph inside the function that is being traced.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.types import Element, Op, Tensor

if TYPE_CHECKING:  # Python 3.7 cannot evaluate the alias
    # Given a source op and its rebuilt inputs: its outputs, or None to have the op copied as it is.
    Rewrite = Callable[[Op, list[Tensor]], Sequence[Tensor] | None]

# By function. Each stands for its definition in the eager context for as long as it lives.
_eager_twins: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


class Replay:
    """One execution of a TF1 graph, built slice by slice.

    An op is rebuilt when it is first needed and never again, so slices cannot overlap: an update
    runs once, and every slice sees the same random draw.
    """

    def __init__(
        self,
        given: Mapping[str, Tensor],
        rewrite: Rewrite | None = None,
        skipped: Iterable[Op] = (),
    ) -> None:
        self.values = dict(given)  # by the name of the source tensor; may be overwritten
        self.device_of: Callable[[Op], str | None] | None = None  # for the ops that are copied
        self._rewrite = rewrite
        self._done: dict[Op, list[Op]] = {op: [] for op in skipped}

    def __call__(self, elements: Iterable[Element]) -> list[Tensor]:
        """Rebuild what `elements` need. Returns the values of the tensors among them."""
        elements = list(elements)
        for op in walk.ancestors(elements, self.values, self._done):
            self._rebuild(op)
        return [self.values[e.name] for e in elements if not isinstance(e, tf.Operation)]

    def expect(self, elements: Iterable[Element]) -> None:
        """Say what later slices will need. That matters where many ops are rebuilt as one."""

    def ops(self, sources: Iterable[Op]) -> list[Op]:
        """Rebuild `sources`, and return the ops to wait for."""
        sources = list(sources)
        self(op for op in sources if not op.outputs or op.outputs[0].name not in self.values)
        return [built for source in sources for built in self._done.get(source, ())]

    def has_built(self, op: Op) -> bool:
        return op in self._done

    def share(self, op: Op) -> None:
        """Use `op` itself, which lies in the graph that is being built, in place of a copy."""
        self._done[op] = [op]
        for tensor in op.outputs:
            self.values.setdefault(tensor.name, tensor)

    def stand_in(self, sources: Iterable[Op], built: Op, values: Mapping[str, Tensor]) -> None:
        """Note that `built` does the work of all `sources`, and gives `values`."""
        self._done.update(dict.fromkeys(sources, [built]))
        self.values.update(values)

    def fork(self) -> Replay:
        """A copy that knows all that was built so far, and keeps what it builds to itself."""
        other = Replay(self.values, self._rewrite)
        other.device_of, other._done = self.device_of, dict(self._done)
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
            device = self.device_of and self.device_of(op)
            with tf.device(device) if device else contextlib.nullcontext():
                copy = copy_op(op, inputs)
            return copy.outputs, [copy]
        return outputs, [
            t.op for t in outputs if tf.is_symbolic_tensor(t) and t.dtype != tf.resource
        ]


def rewired(
    elements: Sequence[Element], replaced: Mapping[str, Tensor], skipped: Collection[Op] = ()
) -> list[Element]:
    """Versions of `elements`, in their own graph, that use other tensors and leave ops out.

    Whatever depends on neither is shared with the original.
    """
    replay = Replay(replaced, skipped=skipped)
    changed = set(skipped)
    for op in walk.ancestors(elements, replaced, skipped):
        if any(t.name in replaced for t in op.inputs) or not changed.isdisjoint(walk.needs(op)):
            changed.add(op)
        else:
            replay.share(op)
    return [
        tf.group(replay.ops([each])) if isinstance(each, tf.Operation) else replay([each])[0]
        for each in elements
    ]


def copy_op(op: Op, inputs: Sequence[Tensor], **changed: Any) -> Op:
    """Add a copy of `op` to the current graph. `changed` holds AttrValues to override."""
    graph = tf.get_default_graph()
    node = op.node_def
    attributes = {**node.attr, **changed}
    for placement in ("_class", "_tpu_replicate"):
        attributes.pop(placement, None)  # that is the strategy's business
    if graph is not op.graph:
        attributes.pop("_gradient_op_type", None)  # its function refers to the other graph
    if "_lower_using_switch_merge" in attributes:
        if internals.control_flow_util.GraphOrParentsInXlaContext(graph):
            del attributes["_lower_using_switch_merge"]
    add_functions_of(op)
    copy = internals.graphs.create_op(
        graph, op.type, inputs, [out.dtype for out in op.outputs], name=op.name, attrs=attributes
    )
    internals.graphs.note_original(copy, op)
    for source, value in zip(op.outputs, copy.outputs):
        if source.dtype in (tf.variant, tf.resource):
            internals.handle_data_util.copy_handle_data(source, value)
    return copy


def add_functions_of(op: Op) -> None:
    """Make the functions that `op` calls known to the current graph."""
    for function in walk.functions_below(op.graph, op.node_def).values():
        internals.graphs.add_function(tf.get_default_graph(), _callable_from_eager(function))


def _callable_from_eager(function: Any) -> Any:
    """A Defun, or a function that came with an imported GraphDef, is unknown to eager TF."""
    if isinstance(function, internals.atomic_function.AtomicFunction):
        return function
    if function not in _eager_twins:
        _eager_twins[function] = internals.eager.registered(function.definition)
    return _eager_twins[function]
