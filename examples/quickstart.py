"""An ordinary TF 1.15 TPUEstimator script. It knows nothing of tpu_compat.

tpu-compat run --backend modern examples/quickstart.py --model_dir /tmp/quickstart
tpu-compat parity examples/quickstart.py
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import numpy as np
import tensorflow as tf

rng = np.random.RandomState(0)
CLASSES = rng.randint(0, 3, 512).astype(np.int32)
POINTS = (rng.randn(512, 8) + 2 * np.eye(3, 8)[CLASSES]).astype(np.float32)
HELD_CLASSES = rng.randint(0, 3, 128).astype(np.int32)
HELD_POINTS = (rng.randn(128, 8) + 2 * np.eye(3, 8)[HELD_CLASSES]).astype(np.float32)


def input_fn(params: dict[str, Any]) -> Any:
    rows = tf.data.Dataset.from_tensor_slices((POINTS, CLASSES))
    return rows.shuffle(512).repeat().batch(params["batch_size"], drop_remainder=True)


def held_out(params: dict[str, Any]) -> Any:
    rows = tf.data.Dataset.from_tensor_slices((HELD_POINTS, HELD_CLASSES))
    return rows.batch(params["batch_size"], drop_remainder=True)


def serving_input_fn() -> Any:
    points = tf.placeholder(tf.float32, [None, 8])
    return tf.estimator.export.TensorServingInputReceiver(points, {"points": points})


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    training = mode == tf.estimator.ModeKeys.TRAIN
    hidden = tf.contrib.layers.fully_connected(features, 32, activation_fn=None, scope="hidden")
    hidden = tf.nn.relu(tf.layers.batch_normalization(hidden, momentum=0.9, training=training))
    if training:
        hidden = tf.nn.dropout(hidden, 0.9)  # TF1: keep 90%
    logits = tf.layers.dense(hidden, 3, name="logits")
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.contrib.tpu.TPUEstimatorSpec(mode, {"probabilities": tf.nn.softmax(logits)})

    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if not training:
        return tf.contrib.tpu.TPUEstimatorSpec(
            mode, loss=loss, eval_metrics=(metric_fn, [labels, logits])
        )
    step = tf.train.get_global_step()
    optimizer = tf.train.AdamOptimizer(tf.train.exponential_decay(params["rate"], step, 100, 0.5))
    if params["use_tpu"]:
        optimizer = tf.contrib.tpu.CrossShardOptimizer(optimizer)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train_op = optimizer.minimize(loss, step)
    return tf.contrib.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def metric_fn(labels: Any, logits: Any) -> dict[str, Any]:
    return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}


def main() -> None:
    cli = argparse.ArgumentParser()
    cli.add_argument("--model_dir")
    cli.add_argument("--steps", type=int, default=200)
    cli.add_argument("--learning_rate", type=float, default=0.01)
    cli.add_argument("--use_tpu", action="store_true")
    args = cli.parse_args()
    estimator = tf.contrib.tpu.TPUEstimator(
        model_fn,
        config=tf.contrib.tpu.RunConfig(
            model_dir=args.model_dir,
            tf_random_seed=1,
            tpu_config=tf.contrib.tpu.TPUConfig(iterations_per_loop=50),
        ),
        params={"rate": args.learning_rate},
        use_tpu=args.use_tpu,
        export_to_tpu=False,
        train_batch_size=32,
        eval_batch_size=32,
        predict_batch_size=32,
    )
    estimator.train(input_fn, max_steps=args.steps)
    scores = estimator.evaluate(held_out, steps=4)
    unsure = sum(each["probabilities"].max() < 0.5 for each in estimator.predict(held_out))
    estimator.export_saved_model(os.path.join(estimator.model_dir, "export"), serving_input_fn)
    line = "step {global_step}: loss {loss:.5f}, accuracy {accuracy:.4f}".format(**scores)
    print(f"{line}, unsure of {unsure} points")


if __name__ == "__main__":
    main()
