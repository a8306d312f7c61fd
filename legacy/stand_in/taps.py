"""Lets a parity run see tensors inside replicated code, where nothing can be fetched."""

from __future__ import annotations

import queue
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.types import EstimatorSpec, Nest


class Tap:
    """Construct it inside the model_fn's graph."""

    def __init__(self, fetches: Nest) -> None:
        self._fetches = fetches
        replicas = internals.tpu_function.get_tpu_context().number_of_shards
        self._seen: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(replicas)]
        tensors = [internals.xla_ops.xla_replica_id(), *tf.nest.flatten(fetches)]
        self._op = tf.py_func(self._note, tensors, [])

    def attach(self, spec: EstimatorSpec) -> EstimatorSpec:
        """`spec`, changed so that each step reports to this tap."""
        with tf.control_dependencies([self._op]):
            if spec.mode == "infer":
                return spec._replace(
                    predictions=tf.nest.map_structure(tf.identity, spec.predictions)
                )
            return spec._replace(loss=tf.identity(spec.loss))

    def collect(self, steps: int) -> list[list[Nest]]:
        return [[each.get(timeout=600) for each in self._seen] for _ in range(steps)]

    def _note(self, replica: int, *values: Any) -> None:
        self._seen[replica].put(
            tf.nest.pack_sequence_as(self._fetches, [np.array(v) for v in values])
        )
