"""A small GPT-2-style language model under TrainRunner.

python examples/language_model.py --backend modern --model_dir /tmp/lm
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import tpu_compat

TEXT = b"the quick brown fox jumps over the lazy dog. " * 40
PARAMS = {"batch_size": 8, "n_ctx": 16, "n_embd": 16, "n_head": 2, "n_layer": 1, "lr": 0.01}


def input_fn(params: dict[str, Any]) -> Any:
    windows = tf.data.Dataset.from_tensor_slices(np.frombuffer(TEXT, np.uint8).astype(np.int32))
    pairs = windows.batch(params["n_ctx"] + 1, True).map(lambda ids: (ids[:-1], ids[1:]))
    return pairs.repeat().batch(params["batch_size"], True)


def normalized(x: Any, name: str) -> Any:
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    gain = tf.get_variable(name, x.shape[-1:], initializer=tf.ones_initializer())
    return gain * (x - mean) * tf.rsqrt(variance + 1e-5)


def block(x: Any, params: dict[str, Any]) -> Any:
    length, width, heads = params["n_ctx"], params["n_embd"], params["n_head"]
    mixed = tf.layers.dense(normalized(x, "ln_1"), 3 * width, name="c_attn")
    q, k, v = tf.unstack(tf.reshape(mixed, [-1, length, 3, heads, width // heads]), axis=2)
    future = np.triu(np.full((length, length), -1e9, np.float32), 1)
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / (width // heads) ** 0.5 + future)
    attended = tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), [-1, length, width])
    x += tf.layers.dense(attended, width, name="c_proj")
    hidden = tf.layers.dense(normalized(x, "ln_2"), 4 * width, tf.nn.relu, name="c_fc")
    return x + tf.layers.dense(hidden, width, name="c_out")


def model_fn(features: Any, labels: Any, mode: str, params: dict[str, Any]) -> Any:
    tokens = tf.get_variable("wte", [128, params["n_embd"]])
    x = tf.gather(tokens, features) + tf.get_variable("wpe", [params["n_ctx"], params["n_embd"]])
    for index in range(params["n_layer"]):
        with tf.variable_scope(f"h{index}"):
            x = block(x, params)
    logits = tf.einsum("btd,vd->btv", normalized(x, "ln_f"), tokens)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    optimizer = tf.train.AdamOptimizer(params["lr"])
    if params["use_tpu"]:
        optimizer = tf.tpu.CrossShardOptimizer(optimizer)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def main(unused_argv: list[str]) -> None:
    runner = tpu_compat.TrainRunner(50, flags.FLAGS.train_steps, model_dir=flags.FLAGS.model_dir)
    runner.initialize(input_fn, model_fn, flags.FLAGS.params or PARAMS)
    runner.train()
    runner.shutdown()


if __name__ == "__main__":
    flags.DEFINE_string("model_dir", None, "Where checkpoints go.")
    flags.DEFINE_string("params", None, "A JSON file, in place of the built-in params.")
    flags.DEFINE_integer("train_steps", 200, "Rounded up to a multiple of 50.")
    tpu_compat.install()
    tpu_compat.define_flags()
    app.run(main)
