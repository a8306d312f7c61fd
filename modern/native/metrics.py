"""The metrics of a native Task's evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tpu_compat.task import keras_parts
from tpu_compat.task.definition import Task
from tpu_compat.types import Nest, Tensor, Variable


class Scored(NamedTuple):
    """What one replica sends to the host for the metrics."""

    loss: Tensor
    labels: Nest
    outputs: Nest
    features: Nest  # if a metric takes them


class Metrics:
    """Kept on the host, and updated with the rows of all replicas."""

    def __init__(self, task: Task) -> None:
        self._metrics = keras_parts.build_metrics(task)
        self._means: dict[str, Variable] = {}

    def update(self, replicas: Sequence[Scored]) -> None:
        self._add("loss", replicas[0].loss)
        if not self._metrics:
            return
        labels, outputs, features = tf.nest.map_structure(
            lambda *x: tf.concat(x, 0), *(each[1:] for each in replicas)
        )
        for name, metric in self._metrics.items():
            if hasattr(metric, "update_state"):
                metric.update_state(labels, outputs)
                continue
            found = keras_parts.metric_values(name, metric, labels, outputs, features)
            for key, values in found.items():
                self._add(key, values)

    def results(self) -> dict[str, Nest]:
        results = {}
        for name, sums in self._means.items():
            total, count = sums.numpy()
            results[name] = np.float32(total / max(count, 1))
        for name, metric in self._metrics.items():
            if hasattr(metric, "update_state"):
                results[name] = metric.result().numpy()
        return results

    def _add(self, name: str, values: Tensor) -> None:
        if name not in self._means:
            with tf.init_scope():
                self._means[name] = tf.Variable(np.zeros(2))
        values = tf.cast(values, tf.float64)
        self._means[name].assign_add([tf.reduce_sum(values), tf.cast(tf.size(values), tf.float64)])
