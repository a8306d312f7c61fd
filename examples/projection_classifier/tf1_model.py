"""The model as TF1 had it: attention pooling over hashed projections, in a model_fn."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf


def encode(features: dict[str, Any], config: dict[str, Any]) -> Any:
    l2 = tf.keras.regularizers.l2(config["l2"])
    words = features["projection"]
    values = tf.layers.dense(words, config["width"], tf.tanh, kernel_regularizer=l2, name="values")
    scores = tf.layers.dense(words, config["width"], use_bias=False, name="scores")
    present = tf.sequence_mask(features["seq_length"], config["max_seq_len"], tf.float32)
    attention = tf.nn.softmax(scores - 1e4 * (1 - present[..., None]), axis=1)
    pooled = tf.reduce_sum(attention * values, 1)
    return tf.layers.dense(pooled, config["classes"], kernel_regularizer=l2, name="logits")


def metric_fn(labels: Any, logits: Any) -> dict[str, Any]:
    return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}


def model_fn_builder(config: dict[str, Any]) -> Any:
    def model_fn(features: dict[str, Any], mode: str, params: dict[str, Any]) -> Any:
        spec = tf.estimator.tpu.TPUEstimatorSpec
        logits = encode(features, config["model_config"])
        if mode == tf.estimator.ModeKeys.PREDICT:
            return spec(mode, predictions={"logits": logits, "topic": tf.argmax(logits, 1)})
        tf.losses.sparse_softmax_cross_entropy(features["label"], logits)
        loss = tf.losses.get_total_loss()
        if mode == tf.estimator.ModeKeys.EVAL:
            return spec(mode, loss=loss, eval_metrics=(metric_fn, [features["label"], logits]))
        step = tf.train.get_global_step()
        rate = tf.train.exponential_decay(
            config["learning_rate"],
            step,
            config["learning_rate_decay_steps"],
            config["learning_rate_decay_rate"],
            staircase=True,
        )
        optimizer = tf.train.AdamOptimizer(rate)
        if params["use_tpu"]:
            optimizer = tf.tpu.CrossShardOptimizer(optimizer)
        return spec(mode, loss=loss, train_op=optimizer.minimize(loss, step))

    return model_fn
