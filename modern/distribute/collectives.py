"""TPU cross-replica ops, under any strategy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tpu_compat.errors import UnsupportedError
from tpu_compat.graph import random_ops, walk
from tpu_compat.graph.blame import origin
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.graph.gradients import parts
from tpu_compat.modern.distribute import strategies
from tpu_compat.types import Op, Strategy, Tensor

OPS = ("CrossReplicaSum", "XlaReplicaId")
_TPU_ONLY = ("AllToAll", "CollectivePermute")


def rebuild(op: Op, inputs: list[Tensor], strategy: Strategy) -> Sequence[Tensor] | None:
    if strategies.is_tpu(strategy):
        return None
    if op.type == "XlaReplicaId":
        return [strategies.replica_id()]
    if strategy.num_replicas_in_sync == 1:
        return [tf.identity(inputs[0])]
    groups = tf.get_static_value(op.inputs[1]).tolist()
    if len(groups) == 1:
        return [strategies.sum_over_replicas(inputs[0])]
    mine = tf.reduce_any(tf.equal(groups, strategies.replica_id()), axis=1)
    zeros = tf.zeros_like(inputs[0])
    by_group = tf.stack([tf.where(member, inputs[0], zeros) for member in tf.unstack(mine)])
    return [tf.gather(strategies.sum_over_replicas(by_group), tf.argmax(tf.cast(mine, tf.int32)))]


def refuse_unsupported(step: Iterable[Op], strategy: Strategy) -> None:
    if strategies.is_tpu(strategy):
        return
    for op in step:
        inside = {node.op for node in walk.inner_nodes(op)}
        if op.type in _TPU_ONLY or inside.intersection(_TPU_ONLY):
            raise UnsupportedError(
                f"{op.name} (built at {origin(op)}) uses all_to_all or collective_permute, which "
                "run only on a real TPU. Express the exchange with cross_replica_sum."
            )
        if "CrossReplicaSum" in inside:
            raise UnsupportedError(
                f"{op.name} (built at {origin(op)}) has a cross_replica_sum inside a cond or loop, "
                "which modern runs only on a real TPU. Move the sum in front of the cond, or use "
                "the legacy backend with --replicas."
            )


def left_apart(captured: CapturedGraph) -> list[Op]:
    """The mirrored variables of a plain Estimator that its replicas would give different values."""
    if captured.replication is None:
        return []
    batch = captured.inputs.tensors
    step = walk.ancestors(walk.elements(captured.step_ops), {tensor.name for tensor in batch})
    reduced = (part for each in captured.replication.reductions for part in parts(each.value))
    first_only = {
        variable.op
        for key in ("variables", "local_variables")
        for variable in captured.graph.get_collection(key)
        if variable.aggregation == tf.VariableAggregation.ONLY_FIRST_REPLICA
    }
    own = captured.replication.per_replica
    return [op for op in diverging(step, batch, reduced) if op not in own and op not in first_only]


def diverging(step: Sequence[Op], sources: Iterable[Tensor], summed: Iterable[Tensor]) -> list[Op]:
    """The variables whose copies drift apart, because a write sees something of one replica's.

    Args:
      step: the ops of one step, in order.
      sources: tensors that differ between replicas.
      summed: tensors that are made equal on all replicas, besides CrossReplicaSum's.
    """
    barriers = {tensor.name for tensor in summed}
    own = list(sources)
    for op in step:
        if op.type == "CrossReplicaSum" and op.inputs[1].shape.as_list()[:1] == [1]:
            barriers.add(op.outputs[0].name)
        elif op.type == "XlaReplicaId" or random_ops.holds_stream(op):
            own.extend(op.outputs)
    variables: list[Op] = []
    while True:
        differing = walk.reached(step, own + [op.outputs[0] for op in variables], barriers)
        more = {
            variable: None
            for op in step
            if any(tensor.name in differing for tensor in op.inputs)
            for variable, writes in walk.accesses(op)
            if writes and variable not in variables
        }
        if not more:
            return variables
        variables.extend(more)
