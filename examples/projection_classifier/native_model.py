"""The port: the same model, loss and optimizer, written for Keras."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v2 as tf
import tf_keras as keras


class Classifier(keras.Model):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        dense, l2 = keras.layers.Dense, keras.regularizers.l2(config["l2"])
        self.values = dense(config["width"], "tanh", kernel_regularizer=l2, name="values")
        self.scores = dense(config["width"], use_bias=False, name="scores")
        self.logits = dense(config["classes"], kernel_regularizer=l2, name="logits")

    def call(self, features: dict[str, Any]) -> Any:
        words = features["projection"]
        present = tf.sequence_mask(features["seq_length"], tf.shape(words)[1], tf.float32)
        attention = tf.nn.softmax(self.scores(words) - 1e4 * (1 - present[..., None]), axis=1)
        return self.logits(tf.reduce_sum(attention * self.values(words), 1))


def loss(labels: Any, logits: Any) -> Any:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def optimizer(config: dict[str, Any]) -> Any:
    rate = keras.optimizers.schedules.ExponentialDecay(
        config["learning_rate"],
        config["learning_rate_decay_steps"],
        config["learning_rate_decay_rate"],
        staircase=True,
    )
    return keras.optimizers.Adam(rate, epsilon=1e-8)  # TF1's epsilon; Keras's default is 1e-7
