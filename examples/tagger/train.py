"""The original: a bidirectional LSTM tagger that is served from moving averages."""

from __future__ import annotations

import argparse

import numpy as np
import tensorflow as tf

cli = argparse.ArgumentParser()
cli.add_argument("--model_dir", required=True)
cli.add_argument("--steps", type=int, default=40)
args = cli.parse_args()

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "off"]
rng = np.random.RandomState(0)
present = np.arange(6) < rng.randint(2, 7, (32, 1))
words = np.where(present, rng.choice([*WORDS, "zebra"], (32, 6)), "")
tags = np.char.str_len(words).astype(np.int32) % 3


def input_fn() -> tf.data.Dataset:
    rows = tf.data.Dataset.from_tensor_slices(({"words": words}, tags))
    return rows.repeat().batch(8, True)


def model_fn(
    features: dict[str, tf.Tensor], labels: tf.Tensor, mode: str
) -> tf.estimator.EstimatorSpec:
    training = mode == tf.estimator.ModeKeys.TRAIN
    mask = tf.to_float(tf.not_equal(features["words"], ""))
    ids = tf.contrib.lookup.index_table_from_tensor(WORDS, 1).lookup(features["words"])
    vectors = tf.nn.embedding_lookup(tf.get_variable("embeddings", [len(WORDS) + 1, 5]), ids)
    vectors = tf.layers.dropout(vectors, 0.2, training=training)
    cells = [tf.nn.rnn_cell.LSTMCell(6) for _ in range(2)]
    lengths = tf.to_int32(tf.reduce_sum(mask, 1))
    states, _ = tf.nn.bidirectional_dynamic_rnn(*cells, vectors, lengths, dtype=tf.float32)
    logits = tf.layers.dense(tf.concat(states, -1), 3)

    step = tf.train.get_global_step()
    average = tf.train.ExponentialMovingAverage(0.95, step)
    loss = None if labels is None else tf.losses.sparse_softmax_cross_entropy(labels, logits, mask)
    if not training:
        scaffold = tf.train.Scaffold(saver=tf.train.Saver(average.variables_to_restore()))
        return tf.estimator.EstimatorSpec(mode, {"logits": logits}, loss, scaffold=scaffold)
    variables = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 5.0)
    adam = tf.train.AdamOptimizer(tf.train.exponential_decay(0.02, step, 20, 0.5))
    with tf.control_dependencies([adam.apply_gradients(zip(gradients, variables), step)]):
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=average.apply(variables))


config = tf.estimator.RunConfig(args.model_dir, tf_random_seed=1)
estimator = tf.estimator.Estimator(model_fn, config=config)
estimator.train(input_fn, max_steps=args.steps)
