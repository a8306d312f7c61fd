"""A tf.compat.v1.train optimizer as the update rule of a native Task."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

import tensorflow.compat.v1 as tf

from tpu_compat import scopes
from tpu_compat.graph import walk
from tpu_compat.graph.gradients import parts
from tpu_compat.graph.ordering import order_accesses
from tpu_compat.internals.keras import tf_variable
from tpu_compat.modern.distribute import strategies
from tpu_compat.modern.replay.runtime import GraphRuntime
from tpu_compat.optimizers.tf1_optimizers import rate_of, unwrapped
from tpu_compat.optimizers.update import Update
from tpu_compat.types import Gradient, Op, Strategy, Tensor, Tf1Optimizer, Variable, Weight


class Tf1Update(Update):
    """Builds the optimizer in a TF1 graph, so that its slots, names and schedule are TF1's."""

    def __init__(
        self,
        build: Callable[[], Tf1Optimizer],
        weights: Mapping[str, Weight],
        step: Variable,
        strategy: Strategy,
    ) -> None:
        # A weight that has a layout is named by it, which no op can be.
        labels = {re.sub(r"[^\w./-]", "_", name): name for name in weights}
        self._graph = tf.Graph()
        self._runtime = GraphRuntime(self._graph, strategy)
        with scopes.building(self._graph):
            self._step = tf.get_variable(
                "global_step", [], tf.int64, trainable=False, use_resource=True,
                collections=[tf.GraphKeys.GLOBAL_STEP],
            )  # fmt: skip
            self._stand_ins = [
                tf.get_variable(
                    label, list(weight.shape), tf_variable(weight).dtype, use_resource=True
                )
                for label, weight in zip(labels, weights.values())
            ]
            self._optimizer = unwrapped(build())
            self._update([tf.zeros_like(each) for each in self._stand_ins])  # makes the slots
            self._rate = rate_of(self._optimizer)
            slots = tf.global_variables()[len(self._stand_ins) :]
        bound = zip([self._step, *self._stand_ins], [step, *map(tf_variable, weights.values())])
        self._runtime.variables.update((each.op, variable) for each, variable in bound)
        self._runtime.run([slot.initializer for slot in slots])
        self._runtime.distribute([slot.op for slot in slots])
        self.state = {}
        for slot in slots:
            owner, slash, kind = slot.op.name.rpartition("/")
            self.state[labels.get(owner, owner) + slash + kind] = self._runtime.variables[slot.op]

    def apply(self, gradients: Sequence[Gradient]) -> None:
        """On a replica: sums the gradients over the replicas, then updates this replica's copy."""
        if self._runtime.strategy.num_replicas_in_sync > 1:
            gradients = [
                g if g is None else strategies.sum_over_replicas(tf.convert_to_tensor(g))
                for g in gradients
            ]
        with scopes.building(self._graph):
            fed = [
                g if g is None else _placeholder_like(g, w)
                for g, w in zip(gradients, self._stand_ins)
            ]
            update = self._update(fed)
        given = {
            placeholder.name: value
            for stand_in, gradient in zip(fed, gradients)
            if stand_in is not None
            for placeholder, value in zip(parts(stand_in)[:2], parts(gradient))
        }
        self._runtime.replay(given, on_replica=True)(walk.elements(update))

    def rate(self, step: Tensor) -> Tensor | None:
        if self._rate is None:
            return None
        now = self._runtime.read(self._step.op)
        self._runtime.write(self._step.op, step)
        [rate] = self._runtime.run([self._rate])
        self._runtime.write(self._step.op, now)
        return rate

    def _update(self, gradients: Sequence[Gradient]) -> Op:
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, use_resource=True):
            pairs = [(g, w) for g, w in zip(gradients, self._stand_ins) if g is not None]
            update = self._optimizer.apply_gradients(pairs)
        order_accesses(walk.elements(update))
        return update


def _placeholder_like(gradient: Gradient, weight: Variable) -> Gradient:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.placeholder(gradient.dtype, weight.shape)
    values = tf.placeholder(gradient.dtype, [None, *weight.shape[1:]])
    indices = tf.placeholder(gradient.indices.dtype, [None])
    return tf.IndexedSlices(values, indices, tf.constant(weight.shape.as_list()))
