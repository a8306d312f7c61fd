"""Traces the modern step under a real TPUStrategy whose devices are made up, and lowers it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.graph import walk
from tpu_compat.graph.replay import Replay
from tpu_compat.modern import Loop
from tpu_compat.types import Nest, Op, Strategy, Tensor, Variable

_CLUSTER = "_tpu_replicate"


class _MadeUpTpu(tf.distribute.cluster_resolver.SimpleClusterResolver):
    """Reports a TPU with so many cores, and connects to nothing."""

    def __init__(self, cores: int) -> None:
        super().__init__(tf.train.ClusterSpec({}))
        name = "/job:localhost/replica:0/task:0/device:TPU:{}".format
        devices = [internals.strategies.tpu_device(name(i)) for i in range(cores)]
        self._metadata = tf.tpu.experimental.TPUSystemMetadata(cores, 1, cores, None, devices)

    def get_tpu_system_metadata(self) -> tf.tpu.experimental.TPUSystemMetadata:
        return self._metadata


def made_up_strategy(cores: int) -> Strategy:
    """A TPUStrategy that can trace a step and not run it. Its variables live on the CPU."""
    tf.config.set_soft_device_placement(True)
    return tf.distribute.TPUStrategy(_MadeUpTpu(cores))


@contextlib.contextmanager
def noting_variables() -> Iterator[list[Variable]]:
    """Collect the strategy's variables, including those that only Keras knows of."""
    made: list[Variable] = []

    def noted(
        construct: Callable[..., None], variable: Variable, *args: Any, **kwargs: Any
    ) -> None:
        made.append(variable)
        construct(variable, *args, **kwargs)

    with patching.intercepted(internals.tpu_values.TPUVariableMixin, "__init__", noted):
        yield made


@dataclasses.dataclass
class Lowered:
    """One replica's program, and each replica's arguments for one step."""

    hlo: bytes
    arguments: list[np.ndarray]  # each with the replicas along its first axis, or one for all
    variables: list[str]  # names of the last arguments
    updates: dict[int, int]  # which output is the new value of which argument


class TracedStep:
    """The part of `loop`'s step that runs on the cores."""

    def __init__(
        self, loop: Loop, step: Callable[..., Nest], variables: Sequence[Variable]
    ) -> None:
        @tf.function(autograph=False)
        def replicated_step(batch: Nest) -> list[Nest]:
            return loop.step.on_replicas(step, batch)

        batch, self._cores = loop.feed.next(), loop.step.strategy.num_replicas_in_sync
        self.graph = replicated_step.get_concrete_function(batch).graph
        replicated = [op for op in self.graph.get_operations() if _CLUSTER in op.node_def.attr]
        self.on_host = [op for op in replicated if walk.OUTSIDE_COMPILED in op.node_def.attr]
        self.ops = [op for op in replicated if walk.OUTSIDE_COMPILED not in op.node_def.attr]
        flat = tf.nest.flatten(batch, expand_composites=True)
        self._fed = {tensor.name: value.numpy() for tensor, value in zip(self.graph.inputs, flat)}
        by_handle = {
            id(handle): v for v in variables for handle in internals.variables.handles_on_tpu(v)
        }
        self._captured = {
            inner.name: by_handle.get(id(outer), outer) for outer, inner in self.graph.captures
        }

    def without_kernel(self) -> list[Op]:
        """The ops that XLA has no kernel for. Its CPU list is, within a few ops, the TPU's."""
        tf.function(lambda: tf.zeros([]), jit_compile=True)()  # loads the list
        kernels = internals.kernels.get_all_registered_kernels().kernel
        known = {kernel.op for kernel in kernels if kernel.device_type == "XLA_CPU_JIT"}
        known |= {
            "CrossReplicaSum",
            "AllToAll",
            "TPUReplicateMetadata",
            *internals.graphs.functions(self.graph),
        }
        return [
            op
            for op in self.ops
            if any(
                node.op not in known and walk.OUTSIDE_COMPILED not in node.attr
                for node in walk.nodes_of(op)
            )
        ]

    def lower(self) -> Lowered:
        inside = {op for op in self.ops if op.type != "TPUReplicateMetadata"}
        crossing = {
            t.name: t for op in self.ops if op in inside for t in op.inputs if t.op not in inside
        }
        sources = {name: self._sources(tensor) for name, tensor in crossing.items()}
        fed = {
            name: np.stack(values)
            for name, values in sources.items()
            if crossing[name].dtype != tf.resource
        }
        held = {name: sources[name][0] for name in crossing if name not in fed}
        copies = {id(v): tf.Variable(v.values[0].read_value()) for v in held.values()}
        results = [
            op.inputs[0] for op in self.graph.get_operations() if op.type == "TPUReplicatedOutput"
        ]
        results += [
            t for op in self.on_host for t in op.inputs if t.op in inside and t.dtype != tf.resource
        ]
        effects = [op for op in self.ops if op in inside and internals.graphs.is_stateful(op)]

        def rewrite(op: Op, inputs: list[Tensor]) -> Sequence[Tensor] | None:
            # Stock TensorFlow cannot lower the TPU's own collectives.
            if op.type == "CrossReplicaSum":
                return [internals.xla_ops.xla_all_reduce(*inputs, "Add", "CrossReplica")]
            return [_all_to_all(op, *inputs)] if op.type == "AllToAll" else None

        @tf.function(jit_compile=True, autograph=False)
        def one_replica(*values: Tensor) -> list[Tensor]:
            graph = tf.compat.v1.get_default_graph()
            handles = {key: graph.capture(copy.handle) for key, copy in copies.items()}
            given = {**dict(zip(fed, values)), **{name: handles[id(v)] for name, v in held.items()}}
            replay = Replay(given, rewrite, skipped=set(self.graph.get_operations()) - inside)
            return replay([*results, *effects])

        compiled = one_replica.experimental_get_compiler_ir(
            *(tf.constant(each[0]) for each in fed.values())
        )
        aliases = re.findall(r"\{(\d+)\}: \((\d+), \{\}", compiled(stage="hlo").partition("\n")[0])
        names = {id(variable): variable.name for variable in held.values()}
        return Lowered(
            compiled(stage="hlo_serialized"),
            [*fed.values(), *(np.asarray(copy.numpy())[None] for copy in copies.values())],
            [names[key].partition(":")[0] for key in copies],
            {int(output): int(argument) for output, argument in aliases},
        )

    def _sources(self, tensor: Tensor) -> list[Nest]:
        """For each replica, the value or variable behind a tensor that enters the cores."""
        if tensor.op in self.on_host:  # zeros will do, to learn whether the rest compiles
            return [np.zeros(tensor.shape.as_list(), tensor.dtype.as_numpy_dtype)] * self._cores
        values = []
        for part in tensor.op.inputs if tensor.op.type == "TPUReplicatedInput" else [tensor]:
            value = self._fed.get(part.name, self._captured.get(part.name))
            values.append(tf.get_static_value(part) if value is None else value)
        return values


def _all_to_all(op: Op, value: Tensor, groups: Tensor) -> Tensor:
    """As a sum over slots, of which each replica fills its own."""
    count, split, join = map(op.get_attr, ("split_count", "split_dimension", "concat_dimension"))
    own = internals.xla_ops.xla_replica_id()
    bits = tf.bitcast(value, tf.int32)
    slots = tf.stack([tf.where(tf.equal(own, index), bits, 0) for index in range(count)])
    gathered = tf.bitcast(
        internals.xla_ops.xla_all_reduce(slots, groups, "Add", "CrossReplica"), value.dtype
    )
    return tf.concat(tf.unstack(tf.gather(tf.split(gathered, count, split + 1), own), count), join)
