"""Tells whether two captured graphs take the same step, so that one trace can serve both."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import digests, random_ops, walk
from tpu_compat.graph.captured import CapturedGraph
from tpu_compat.modern.kept_loops import StepIdentity
from tpu_compat.modern.replay.runtime import GraphRuntime
from tpu_compat.types import Op

# Stateful ops whose state lies in a resource that they are handed, or ends with the step.
_LEAVE_THE_KERNEL_CLEAN = re.compile(
    "Variable|^Var|^Resource|^LookupTable|HashTable|^TensorArray|^Stack|^Assert$|^CheckNumerics"
    "|^(If|While|Case|StatefulPartitionedCall)$"
)
# In elements. A kept trace would hold on to several copies of a larger constant.
_LARGEST_CONSTANT = 1 << 20


def of_step(
    captured: CapturedGraph, order: Sequence[Op], runtime: GraphRuntime
) -> StepIdentity | None:
    """A step's identity, or None if its trace could carry state over, or is too large to keep."""
    if (
        captured.for_tpu
        or captured.replication
        or captured.host.ops
        or not runtime.runs_simply(order)
    ):
        return None
    if not all(runtime.holds_stream_of(op) or _starts_afresh(op) for op in order):
        return None
    constants = (op.outputs[0] for op in order if op.type == "Const")
    if any(each.shape.num_elements() > _LARGEST_CONSTANT for each in constants):
        return None
    global_step = tf.compat.v1.train.get_global_step(captured.graph).op
    handles = runtime.handles_among([*order, global_step])
    parts = [
        # Errors name their op, so the names count too.
        [op.name for op in (*order, global_step)],
        [[each.name for each in walk.elements(e)] for e in (captured.loss, captured.step_ops)],
        [tensor.name for tensor in captured.inputs.tensors],
        [(op.name, handle.device) for op, handle in handles.items()],
        (captured.mode, type(runtime.strategy), runtime.strategy.extended.worker_devices),
    ]
    nodes = digests.described(captured.graph, (op.node_def for op in order), {})
    digest = digests.joined(itertools.chain([repr(parts).encode()], nodes))
    return StepIdentity(digest, list(handles.values()))


def _starts_afresh(op: Op) -> bool:
    return not any(
        digests.UNREPEATABLE.search(node.op)
        or random_ops.is_seeded(node)
        or (
            internals.graphs.is_stateful_type(op.graph, node.op)
            and not (node.op in random_ops.DRAWS or _LEAVE_THE_KERNEL_CLEAN.search(node.op))
        )
        for node in walk.nodes_of(op)
    )
