"""Holds a captured graph's state in eager TensorFlow, and runs slices of the graph on it."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
from numpy.typing import ArrayLike

from tpu_compat import internals, scopes
from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import walk
from tpu_compat.graph.blame import blaming, origin
from tpu_compat.graph.imported import flow
from tpu_compat.graph.imported.flow_replay import FlowReplay
from tpu_compat.graph.replay import Replay, add_functions_of, copy_op
from tpu_compat.modern.distribute import collectives, strategies
from tpu_compat.modern.replay import embeddings, whole_slices
from tpu_compat.modern.replay.pins import Pins
from tpu_compat.modern.replay.random_streams import Streams
from tpu_compat.types import Element, Graph, Op, Strategy, Tensor, Variable

_Slice = Callable[[Sequence[Tensor]], list[Tensor]]


class GraphRuntime:
    """Initialisers, savers, hooks and the training step all run through this one object.

    Variables begin as bare, uninitialised handles, so that TF1's initialisation logic sees what it
    would see in a new Session. distribute() then moves those that the step uses to the strategy.
    """

    def __init__(self, graph: Graph, strategy: Strategy, pinning: bool = True) -> None:
        internals.eager.note_captures()
        self.graph = graph
        self.strategy = strategy
        self.pins = Pins(strategy, pinning)
        self.tunes = False  # whether an op may be rebuilt as faster ones that round otherwise
        self.variables: dict[Op, Variable] = {}
        self._is_bookkeeping = False
        self._flow = flow.Flow() if flow.is_in(graph) else None
        self._streams = Streams([])
        self._handles: dict[Op, Tensor] = {}
        self._slices: dict[tuple[tuple[str, ...], ...], _Slice] = {}
        self._prefix = uuid.uuid4().hex
        self._lock = threading.RLock()  # queue runners call from their own threads

    def distribute(self, step: Sequence[Op]) -> None:
        """Turn the variables among `step` into variables of the strategy."""
        once = set(walk.ancestors(self._initializers()))
        self.adopt(step)
        with self._lock, scopes.eager(), self.strategy.scope():
            self._streams = Streams([op for op in self.graph.get_operations() if op not in once])
            self._slices.clear()

    def adopt(self, step: Sequence[Op]) -> list[Op]:
        """Move the variables that have a value. Returns the others, which a hook may yet fill."""
        empty = []
        with self._lock, scopes.eager():
            for op in step:
                if op.type != "VarHandleOp" or op in self.variables:
                    continue
                if tf.raw_ops.VarIsInitializedOp(resource=self.handle(op)):
                    self.variables[op] = self._adopt(op)
                    self._slices.clear()
                else:
                    empty.append(op)
        return empty

    def read(self, op: Op) -> Tensor:
        return tf.raw_ops.ReadVariableOp(resource=self.handle(op), dtype=op.get_attr("dtype"))

    def write(self, op: Op, value: ArrayLike | Tensor) -> None:
        with scopes.eager():
            value = tf.convert_to_tensor(value, op.get_attr("dtype"))
            if op not in self.variables:
                tf.raw_ops.AssignVariableOp(resource=self.handle(op), value=value)
            for each in strategies.copies(self.variables[op]) if op in self.variables else ():
                each.assign(value)

    def handle(self, op: Op) -> Tensor:
        """The eager resource behind a variable, table, queue or iterator, as the host sees it."""
        if op in self.variables:
            return strategies.copies(self.variables[op])[0].handle
        with self._lock:
            if op not in self._handles:
                pin = self.pins.of(op)
                with tf.init_scope(), tf.device(pin) if pin else contextlib.nullcontext():
                    self._handles[op] = self._create(op)
            return self._handles[op]

    def runs_simply(self, ops: Sequence[Op]) -> bool:
        """Whether all run on one CPU device, and no cond or loop came in with an imported graph."""
        is_pinned = any(map(self.pins.of, ops))
        return strategies.is_one_cpu(self.strategy) and not is_pinned and not self._flow

    def holds_stream_of(self, op: Op) -> bool:
        """Whether `op` is a seeded draw whose state is kept here, and not in its kernel."""
        return op in self._streams.states

    def handles_among(self, ops: Sequence[Op]) -> dict[Op, Tensor]:
        """All that a replay of `ops` captures, on one device."""
        return {
            op: self._streams.states[op].handle if self.holds_stream_of(op) else self.handle(op)
            for op in ops
            if self.holds_stream_of(op) or _makes_resource(op)
        }

    def replay(self, given: Mapping[str, Tensor], on_replica: bool = False) -> Replay:
        rewrite = functools.partial(self._rewrite, on_replica=on_replica)
        replay = FlowReplay(self._flow, given, rewrite) if self._flow else Replay(given, rewrite)
        replay.device_of = self.pins.of if self.pins else None
        return replay

    def run_on_host(self, elements: Sequence[Element], given: Mapping[str, Tensor]) -> list[Tensor]:
        """While tracing, on the host: the values of the tensors among `elements`, then a token.

        The token waits for the ops among them. A tf.function would otherwise drop one that only
        reads, such as a summary under a cond.
        """
        replay = self.replay(given)
        values = replay(elements)
        with tf.control_dependencies(
            replay.ops(e for e in elements if isinstance(e, tf.Operation))
        ):
            return [*values, tf.identity(tf.constant(True))]

    def run(
        self, elements: Sequence[Element], feeds: Mapping[str, ArrayLike | Tensor] | None = None
    ) -> list[Tensor]:
        """Compute `elements` on the host. Returns the values of the tensors among them."""
        feeds = feeds or {}
        key = (tuple(element.name for element in elements), tuple(feeds))
        with scopes.eager(), blaming(self.graph):
            fed = [self.graph.get_tensor_by_name(name) for name in feeds]
            with self._lock:
                if key not in self._slices:
                    self._slices[key] = self._slice(elements, fed)
                function = self._slices[key]
            return function([tf.convert_to_tensor(feeds[t.name], t.dtype) for t in fed])

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """For restoring, saving and making a dataset, which take less time than Grappler would take over them."""
        self._is_bookkeeping = True
        try:
            yield
        finally:
            self._is_bookkeeping = False

    def close(self) -> None:
        with scopes.eager():
            for op, handle in self._handles.items():
                if op.type != "VarHandleOp":
                    with contextlib.suppress(tf.errors.OpError):
                        tf.raw_ops.DestroyResourceOp(resource=handle)
        copies = [each for v in self.variables.values() for each in strategies.copies(v)]
        internals.eager.release([*self._handles.values(), *(each.handle for each in copies)])
        self._streams = Streams([])
        for held in (self._slices, self._handles, self.variables):
            held.clear()

    def __del__(self) -> None:
        """A model that was kept loaded is never closed, and its tables are held by name."""
        with contextlib.suppress(Exception):
            if not sys.is_finalizing() and tf.executing_eagerly():
                self.close()

    def _slice(self, elements: Sequence[Element], fed: Sequence[Tensor]) -> _Slice:
        order = walk.ancestors(elements, [tensor.name for tensor in fed])
        for op in order:
            refuse_reference(op)
        is_copied = self.runs_simply(order) and not any(map(self.holds_stream_of, order))
        if is_copied and whole_slices.is_plain(order, elements, fed):
            optimized = not self._is_bookkeeping
            return whole_slices.function_of(order, elements, fed, self.handle, optimized)
        return self._trace(order, elements, fed)

    def _trace(
        self, order: Sequence[Op], elements: Sequence[Element], fed: Sequence[Tensor]
    ) -> _Slice:
        changed = [self.variables[op] for op in walk.written_by(order) if op in self.variables]

        def graph_slice(*values: Tensor) -> list[Tensor]:
            results = self.run_on_host(elements, {t.name: value for t, value in zip(fed, values)})
            for first, *others in map(strategies.copies, changed):
                for other in others:
                    other.assign(first.read_value())
            return results

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in fed]
        function = tf.function(graph_slice, autograph=False).get_concrete_function(*specs)
        if self._is_bookkeeping:
            call = internals.eager.flat_caller(function, optimized=False)
            return lambda values: call(values)[:-1]
        return lambda values: function(*values)[:-1]

    def _rewrite(self, op: Op, inputs: list[Tensor], on_replica: bool) -> Sequence[Tensor] | None:
        if op in self.variables:
            return [self._bind(self.variables[op], on_replica)]
        refuse_reference(op)
        if _makes_resource(op):
            return [self.handle(op)]
        if self.holds_stream_of(op):
            state = self._bind(self._streams.states[op], on_replica)
            return self._streams.draw(
                op, inputs, state, strategies.replica_id() if on_replica else 0
            )
        if on_replica and self.tunes and (outputs := embeddings.faster(op, inputs)):
            return outputs
        if on_replica and op.type in collectives.OPS:
            return collectives.rebuild(op, inputs, self.strategy)
        return None

    def _bind(self, variable: Variable, on_replica: bool) -> Tensor:
        """On a replica, the handle of that replica's own copy."""
        variable = variable if on_replica else strategies.copies(variable)[0]
        internals.resource_variable_ops.variable_accessed(variable)
        return tf.compat.v1.get_default_graph().capture(variable.handle)

    def _create(self, op: Op) -> Tensor:
        if op.type == "VarHandleOp":
            return internals.variables.uninitialized_handle(
                tf.TensorShape(op.get_attr("shape")), op.get_attr("dtype"), op.name
            )
        # The name keeps resources apart from those of other runs, and shared where the graph says.
        shared = tf.compat.as_str(op.get_attr("shared_name")) or op.name
        name = tf.compat.v1.AttrValue(s=f"{self._prefix}/{shared}".encode())

        def create_resource() -> Tensor:
            if op.type in ("OneShotIterator", "IteratorV2"):
                return _new_iterator(op)
            return copy_op(op, self.replay({})(op.inputs), shared_name=name).outputs[0]

        return tf.function(create_resource, autograph=False).get_concrete_function()()

    def _adopt(self, op: Op) -> Variable:
        with tf.device(self.handle(op).device):
            value = self.read(op)
        del self._handles[op]
        shape = tf.TensorShape(op.get_attr("shape"))
        with tf.device(pin) if (pin := self.pins.of(op)) else self.strategy.scope():
            return tf.Variable(value, trainable=False, name=op.name, shape=shape)

    def _initializers(self) -> list[Op]:
        variables = self.graph.get_collection("variables")
        variables += self.graph.get_collection("local_variables")
        return [variable.initializer for variable in variables]


def _new_iterator(op: Op) -> Tensor:
    """One that no kernel owns. A kernel ends under Python's lock, which a generator's end needs."""
    form = {key: op.get_attr(key) for key in ("output_types", "output_shapes")}
    iterator = tf.raw_ops.AnonymousIteratorV3(**form)
    if op.type != "OneShotIterator":
        return iterator
    add_functions_of(op)
    [dataset] = tf.raw_ops.StatefulPartitionedCall(
        args=[], Tout=[tf.variant], f=op.get_attr("dataset_factory")
    )
    with tf.control_dependencies([tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)]):
        return tf.identity(iterator)


def refuse_reference(op: Op) -> None:
    """A temporary variable, as in accumulate_n, does no harm: it ends within the step."""
    if op.inputs or op.type == "TemporaryVariable":
        return
    if any(tensor.dtype != tensor.dtype.base_dtype for tensor in op.outputs):
        raise UnsupportedError(
            f"{op.name} (built at {origin(op)}) is a {op.type} op, which hands out a reference that "
            "only a Session can hold. Import its graph inside the model_fn, write that graph again "
            "with TF 1.2 or later, or use the legacy backend."
        )


def _makes_resource(op: Op) -> bool:
    outputs = op.outputs
    return (
        len(outputs) == 1 and outputs[0].dtype == tf.resource and "shared_name" in op.node_def.attr
    )
