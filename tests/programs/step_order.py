"""Training steps whose result depends on the order of reads and writes, or on TF1's variables. Plain TF1.

Run on TF 1.15, it writes what each gives to the file that it is told: stored/step_order-tf1.15.json.
"""

import json
import sys
import tempfile
import time

import numpy as np
import tensorflow.compat.v1 as tf

X = np.random.RandomState(0).randn(16, 3).astype("float32")
Y = X.dot([1.0, 2.0, -1.0]).astype("float32")
STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


def variable(name, value, **keywords):
    return tf.get_variable(name, initializer=np.float32(value), **keywords)


def regression(x, y, **keywords):
    w = variable("w", [0.1, 0.7, -0.2], **keywords)
    return w, tf.reduce_mean(tf.square(tf.reduce_sum(x * w, 1) - y))


def descend(loss, rate=0.1):
    return tf.train.GradientDescentOptimizer(rate).minimize(loss)


def clip(w):
    return tf.assign(w, tf.clip_by_value(w, -0.5, 0.5))


def recurrence(x, y, **keywords):
    with tf.variable_scope("net", initializer=tf.constant_initializer(0.3), **keywords):
        outputs, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.GRUCell(1), x[:, :, None], dtype=tf.float32)
    loss = tf.reduce_mean(tf.square(outputs[:, -1, 0] - y))
    with tf.control_dependencies([descend(loss)]):
        return loss, tf.train.ExponentialMovingAverage(0.5).apply(tf.trainable_variables())


@step
def clip_beside_the_update(x, y):
    w, loss = regression(x, y)
    return loss, tf.group(descend(loss), clip(w))


@step
def clip_beside_the_update_of_a_resource(x, y):
    w, loss = regression(x, y, use_resource=True)
    return loss, tf.group(descend(loss), clip(w))


def clip_built_after(then, x, y, **keywords):
    w, loss = regression(x, y, **keywords)
    with tf.control_dependencies([descend(loss)]):
        later = then(w)
    return loss, tf.group(later, clip(w))


@step
def clip_beside_an_update_and_its_decay(x, y):
    return clip_built_after(lambda w: tf.assign_sub(w, 0.1 * w), x, y)


@step
def clip_beside_an_update_and_its_decay_of_a_resource(x, y):
    return clip_built_after(lambda w: tf.assign_sub(w, 0.1 * w), x, y, use_resource=True)


@step
def clip_beside_an_update_and_its_copy_of_a_resource(x, y):
    copy = variable("copy", [0, 0, 0], trainable=False)
    return clip_built_after(lambda w: tf.assign(copy, 2 * w), x, y, use_resource=True)


@step
def clip_after_the_update(x, y):
    w, loss = regression(x, y)
    with tf.control_dependencies([descend(loss)]):
        return loss, clip(w)


@step
def clip_beside_an_update_by_assignment(x, y):
    w, loss = regression(x, y)
    return loss, tf.group(tf.assign(w, w - 0.1 * tf.gradients(loss, w)[0]), clip(w))


@step
def average_beside_the_update(x, y):
    w, loss = regression(x, y)
    return loss, tf.group(descend(loss), tf.train.ExponentialMovingAverage(0.5).apply([w]))


@step
def average_of_cached_weights(x, y):
    return recurrence(x, y)


@step
def average_of_cached_resources(x, y):
    return recurrence(x, y, use_resource=True)


@step
def rate_decayed_beside_the_update(x, y):
    _, loss = regression(x, y)
    rate = variable("rate", 0.2, trainable=False)
    return loss, tf.group(descend(loss, rate), tf.assign(rate, rate * 0.5))


@step
def accumulator_cleared_beside_its_sum(x, y):
    _, loss = regression(x, y)
    total = variable("total", 1.0, trainable=False)
    return loss, tf.group(tf.assign_add(total, loss), tf.assign(total, 0.0))


@step
def identity_is_no_copy(x, y):
    w, loss = regression(x, y)
    old, moved = tf.identity(w), variable("moved", [9, 9, 9], trainable=False)
    with tf.control_dependencies([old]):
        update = descend(loss)
    with tf.control_dependencies([update]):
        return loss, tf.assign(moved, w - old)


@step
def operand_is_read_when_the_other_is_ready(x, y):
    _, loss = regression(x, y)
    total, square = (variable(name, 1.0, trainable=False) for name in ("total", "square"))
    return loss, tf.assign(square, tf.assign_add(total, loss) * total)


@step
def one_batch_norm_twice_in_a_row(x, y):
    norm = tf.layers.BatchNormalization(momentum=0.5)
    first = norm(x, training=True)
    hidden = tf.reshape(tf.py_func(lambda h: time.sleep(0.02) or h + 1, [first], tf.float32), [4, 3])
    loss = tf.reduce_mean(tf.square(norm(hidden, training=True)[:, 0] - y))
    return loss, tf.group(tf.get_collection(tf.GraphKeys.UPDATE_OPS))


@step
def one_power_iteration_built_twice(x, y):
    u = variable("u", [1.0, 1.0, 1.0], trainable=False)

    def scaled(inputs):
        new = tf.nn.l2_normalize(u * [1.0, 2.0, 3.0])
        with tf.control_dependencies([u.assign(new)]):
            return tf.reduce_mean(inputs * new)

    loss = scaled(x) + scaled(y[:, None])
    return loss, loss.op


@step
def copy_in_a_cond_beside_the_update(x, y):
    w, loss = regression(x, y)
    target, even = variable("target", [0, 0, 0]), tf.equal(tf.train.get_global_step() % 2, 0)
    return loss, tf.group(descend(loss), tf.cond(even, lambda: tf.group(target.assign(w)), tf.no_op))


@step
def rows_gathered_in_a_loop(x, y):
    table = variable("table", X[:6])

    def add_row(i, total):
        return i + 1, total + tf.reduce_sum(tf.gather(table, [i + tf.argmax(y, 0, None, None, tf.int32)]) * x)

    loss = tf.while_loop(lambda i, _: i < 2, add_row, (0, 0.0))[1]
    return loss, tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)


@step
def rows_gathered_in_both_branches(x, y):
    table, row = variable("table", X[:6]), tf.argmax(y)
    picked = tf.cond(y[0] > 0, lambda: tf.gather(table, [row]), lambda: tf.gather(table, [row + 1]))
    loss = tf.reduce_sum(picked * x)
    return loss, tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)


@step
def adam_inside_a_cond(x, y):
    w, loss = regression(x, y)
    pairs = [(tf.gradients(loss, w)[0], w)]
    return loss, tf.cond(
        loss > 0, lambda: tf.group(tf.train.AdamOptimizer(0.1).apply_gradients(pairs)), tf.no_op
    )


@step
def start_from_another_variable(x, y):
    w, loss = regression(x, y)
    tf.Variable(w.initialized_value() * 2, name="double", trainable=False)
    tf.Variable(0.0, False, [tf.GraphKeys.LOCAL_VARIABLES], name="not_saved")
    return loss, descend(loss)


def input_fn():
    def batches():
        for start in range(0, 16, 4):
            time.sleep(0.02)  # what does not wait for the batch then ends first, on any machine
            yield X[start : start + 4], Y[start : start + 4]

    return tf.data.Dataset.from_generator(batches, (tf.float32, tf.float32), ([4, 3], [4]))


def result(name):
    def model_fn(features, labels, mode):
        loss, update = STEPS[name](features, labels)
        with tf.control_dependencies([update]):
            count = tf.assign_add(tf.train.get_global_step(), 1)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=count)

    with tempfile.TemporaryDirectory() as folder:
        estimator = tf.estimator.Estimator(model_fn, folder).train(input_fn, steps=3)
        return {n: estimator.get_variable_value(n).tolist() for n in estimator.get_variable_names()}


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        json.dump({name: result(name) for name in STEPS}, file, sort_keys=True)
