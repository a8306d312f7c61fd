"""Time and peak memory of a parity run on 100 million parameters, for a given number of steps.

Usage: python benchmarks/parity_memory.py STEPS
"""

from __future__ import annotations

import resource
import sys
import time
from typing import Any

import tensorflow.compat.v1 as tf

import tpu_compat

WIDTH, LAYERS = 5000, 4


def model_fn(features: Any, mode: str) -> Any:
    x = features
    for _ in range(LAYERS):
        x = tf.layers.dense(x, WIDTH, tf.tanh)
    loss = tf.reduce_mean(tf.square(x - features))
    if mode != "train":
        return tf.estimator.EstimatorSpec(mode, {"x": x}, loss)
    update = tf.train.AdamOptimizer(1e-4).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)


def input_fn(params: dict[str, Any]) -> Any:
    rows = tf.data.Dataset.range(10**6)
    rows = rows.map(lambda seed: tf.random.stateless_normal([WIDTH], tf.stack([seed, 0])))
    return rows.batch(params["batch_size"], drop_remainder=True)


if __name__ == "__main__":
    tpu_compat.install()
    began = time.monotonic()
    task = tpu_compat.Task.from_model_fn(model_fn, input_fn, batch_size=8)
    report = tpu_compat.compare(task, steps=int(sys.argv[1]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = time.monotonic() - began
    print(f"ok={report.ok}, {report.steps} steps, {seconds:.0f} s, peak {peak:.1f} GiB")
