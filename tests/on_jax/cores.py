"""A TPUEstimator with what a resumed or a shared run could get wrong: a shuffle, dropout and batch norm."""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf

rng = np.random.RandomState(0)
ROWS = {"x": rng.randn(40, 4).astype("float32"), "id": rng.randint(0, 9, 40).astype("int32")}
TARGETS = rng.randn(40).astype("float32")
tpu = tf.estimator.tpu


def input_fn(params):
    rows = tf.data.Dataset.from_tensor_slices((ROWS, TARGETS)).shuffle(40).repeat()
    if os.environ.get("NOISY"):
        rows = rows.map(lambda row, target: (row, target + tf.random.uniform([])))
    return rows.batch(params["batch_size"], drop_remainder=True)


def model_fn(features, labels, mode, params):
    training = mode == "train"
    net = features["x"] + tf.gather(tf.get_variable("table", [9, 4]), features["id"])
    net = tf.layers.batch_normalization(tf.layers.dense(net, 6, tf.nn.relu), training=training)
    net = tf.layers.dropout(net, float(os.environ.get("RATE", 0.25)), training=training)
    guess = tf.layers.dense(net, 1)[:, 0]
    if mode == "infer":
        return tpu.TPUEstimatorSpec(mode, {"guess": guess})
    loss = tf.losses.mean_squared_error(labels, guess)
    optimizer = tf.tpu.CrossShardOptimizer(tf.train.MomentumOptimizer(0.01, 0.9))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


tf.disable_v2_behavior()
config = tpu.RunConfig(
    tpu.TPUConfig(5, num_shards=4), model_dir=sys.argv[1], save_checkpoints_steps=25
)
estimator = tpu.TPUEstimator(model_fn, config=config, train_batch_size=16, eval_batch_size=16)
estimator.train(input_fn, steps=30)
estimator.evaluate(input_fn, steps=1)
stop = tf.train.StopAtStepHook(570)
estimator.train(input_fn, steps=60, hooks=[stop])
estimator.train(input_fn, steps=900, hooks=[stop])
