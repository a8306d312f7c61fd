"""Brings a summary that is made in a branch of a cond out to where merge_all() can use it.

TF 1.15 built a branch in the graph itself. Now it is a function, whose tensors nobody else can use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.types import Graph, Nest, Tensor

_LIFTED = "branch_summary"


def attach() -> None:
    internals.graphs.around_conds(_with_summaries)


def _with_summaries(build: Callable[[], Nest], branches: Sequence[Graph]) -> Nest:
    """Each summary becomes one more output of the cond, and is empty if its branch is idle."""
    summaries = [summary for branch in branches for summary in _collected_in(branch)]
    if not summaries or tf.executing_eagerly_outside_functions():
        return build()
    for branch in branches:
        with branch.as_default():
            outputs = [tf.identity(s if s.graph is branch else "") for s in summaries]
        branch.outputs.extend(outputs)
        branch.structured_outputs = [branch.structured_outputs, outputs]
    result, outputs = build()
    lifted = {id(s): tf.identity(out, name=_LIFTED) for s, out in zip(summaries, outputs)}
    for members in internals.graphs.collections_of(tf.get_default_graph()).values():
        members[:] = [lifted.get(id(member), member) for member in members]
    return result


def _collected_in(branch: Graph) -> list[Tensor]:
    made = [
        op.outputs[0]
        for op in branch.get_operations()
        if op.outputs and ("Summary" in op.type or _LIFTED in op.name.rpartition("/")[2])
    ]
    collections = internals.graphs.collections_of(branch).values() if made else ()
    collected = {id(member) for members in collections for member in members}
    return [tensor for tensor in made if id(tensor) in collected and tensor.dtype == tf.string]
