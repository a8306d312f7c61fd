"""Draws under jit=True. XLA's step cannot call Python, so it is handed their numbers as arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import model_boundary, random_ops, walk
from tpu_compat.parity.draws import numbers, sites
from tpu_compat.parity.draws.drawn import Drawn
from tpu_compat.parity.reference.messages import ReplicaStep
from tpu_compat.types import Op, Tensor


def can_be_handed(op: Op) -> bool:
    return numbers.kind_of(op.type) in numbers.FLOAT_KINDS and model_boundary.is_visible(op)


def out_of_reach(ops: Sequence[Op]) -> list[str]:
    """Names of the samplers, and of the conds and loops that draw."""
    return [
        op.name
        for op in ops
        if (random_ops.is_random(op.type) and not can_be_handed(op))
        or any(random_ops.is_random(node.op) for node in walk.inner_nodes(op))
    ]


def described(ops: Sequence[Op], replicas: Sequence[ReplicaStep]) -> list[Drawn]:
    return [
        sites.entry_for(
            at, op.name, str(numbers.kind_of(op.type)), np.asarray(value), len(replicas)
        )
        for at, (op, value) in enumerate(zip(ops, replicas[0]["draws"]))
    ]


@contextlib.contextmanager
def taking(given: Mapping[int, Tensor], wanted: bool = True) -> Iterator[dict[Op, Tensor]]:
    """Have the random ops that are built in this graph give these numbers, by their order."""
    graph = tf.compat.v1.get_default_graph()
    taken: dict[Op, Tensor] = {}

    def swap(op: Op) -> list[Tensor] | None:
        if not wanted or op.graph is not graph or not can_be_handed(op):
            return None
        own = value = op.outputs[0]
        if len(taken) in given:
            flat, size = tf.reshape(tf.cast(given[len(taken)], own.dtype), [-1]), tf.size(own)
            # Padded, so that a draw of another size falls back on the candidate's own numbers.
            fitted = tf.reshape(tf.concat([flat, tf.reshape(own, [-1])], 0)[:size], tf.shape(own))
            value = tf.ensure_shape(tf.where(tf.size(flat) == size, fitted, own), own.shape)
        taken[op] = value
        return [value]

    with internals.graphs.replacing_outputs(swap):
        yield taken
