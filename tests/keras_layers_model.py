"""A TF1 model whose Keras weights have other names or types in tf-keras than in TF 1.15.

stored/keras-layers-5b376d2 is what that release wrote for `tpu-compat run keras_layers_model.py DIR`.
"""

import sys

import numpy as np
import tensorflow as tf

L = tf.keras.layers


def input_fn():
    x = np.random.RandomState(0).randn(2, 3, 2).astype("float32")
    return tf.data.Dataset.from_tensors(x).repeat()


def model_fn(features, mode):
    x = L.LSTM(2, return_sequences=True, unroll=True)(features)
    x = L.Bidirectional(L.SimpleRNN(1, return_sequences=True, unroll=True))(x)
    x = L.RNN([L.GRUCell(2), L.GRUCell(2)], return_sequences=True, unroll=True)(x)
    x, _ = tf.nn.dynamic_rnn(L.SimpleRNNCell(2), x, dtype=tf.float32)
    x = L.Flatten()(L.ConvLSTM2D(1, 1)(x[:, :, :, None, None]))
    guess = L.Dense(1)(tf.cast(x, tf.float64))
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, guess)
    loss = tf.cast(tf.reduce_mean(tf.square(guess - 1)), tf.float32)
    step = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)


if __name__ == "__main__":
    estimator = tf.estimator.Estimator(model_fn, sys.argv[1])
    estimator.train(input_fn, steps=2)
    estimator.train(input_fn, steps=1)
