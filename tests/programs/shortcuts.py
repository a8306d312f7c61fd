"""Results that a rewritten formula, a read-ahead or a kept model would change. Plain TF1.

Run on TF 1.15, it writes what each gives to the file that it is told: stored/shortcuts-tf1.15.json.
"""

import itertools
import json
import os
import sys
import tempfile
import time

import numpy as np
import tensorflow.compat.v1 as tf

Spec = tf.estimator.EstimatorSpec


def log(value):
    return tf.log(value + 1e-9)


def traced(function):
    return tf.function(function, autograph=False)


# Of (p, x, y): p is a saturated sigmoid, x lies near 1000, and y equals x. With a fixed batch,
# TF 1.15 itself loses the epsilon of a bare `1 - p + 1e-9`, so something stands between the two.
FORMULAS = {
    "transpose": lambda p, x, y: log(tf.transpose(tf.transpose(1 - p))),
    "whole slice": lambda p, x, y: log((1 - p)[:, :2]),
    "one tile": lambda p, x, y: log(tf.tile(1 - p, [1, 1])),
    "one split": lambda p, x, y: log(tf.split(1 - p, 1)[0]),
    "no padding": lambda p, x, y: log(tf.pad(1 - p, [[0, 0], [0, 0]])),
    "power of one": lambda p, x, y: log((1 - p) ** 1.0),
    "slice of a stack": lambda p, x, y: log(tf.stack([1 - p, p])[0]),
    "where": lambda p, x, y: log(tf.where(tf.constant(True), 1 - p, p)),
    "out of a cond": lambda p, x, y: log(tf.cond(tf.constant(True), lambda: 1 - p, lambda: p)),
    "out of a function": lambda p, x, y: log(traced(lambda q: 1 - q)(p)),
    "into a function": lambda p, x, y: traced(log)(1 - p),
    "expanded distance": lambda p, x, y: tf.sqrt(x * x - 2 * x * y + y * y + 1e-6),
    "moments": lambda p, x, y: tf.nn.moments(x, [0])[1],
    "deviation": lambda p, x, y: tf.math.reduce_std(x, 0),
    "bucket": lambda p, x, y: tf.floor(82 * p / tf.reduce_max(41 * p)),
}


def arithmetic(folder, names):
    """Each formula's mean in the second step, after an update that only a NaN would show in."""

    def input_fn():
        rows = 1000 + np.float32([[0, 1], [2, 5], [4, 3], [6, 7]]) / 8
        return tf.data.Dataset.from_tensor_slices({"x": rows, "y": rows}).repeat().batch(4, True)

    def model_fn(features, mode):
        means = []
        for number, name in enumerate(names):
            # Weights of its own, since a term that two formulas share is never regrouped.
            w = tf.get_variable("w%d" % number, initializer=np.eye(2, dtype="float32"))
            x, y = (tf.matmul(features[key], w) for key in "xy")
            means.append(tf.cast(tf.reduce_mean(FORMULAS[name](tf.sigmoid(x), x, y)), tf.float32))
        seen = tf.get_variable("seen", initializer=tf.zeros([len(means)]), trainable=False)
        loss, step = tf.add_n(means), tf.train.get_global_step()
        update = tf.train.GradientDescentOptimizer(1e-20).minimize(loss, step)
        return Spec(mode, loss=loss, train_op=tf.group(update, seen.assign(means)))

    estimator = tf.estimator.Estimator(model_fn, folder).train(input_fn, steps=2)
    return dict(zip(names, estimator.get_variable_value("seen").tolist()))


def read_ahead(folder, kind):
    """The examples that the steps of two train calls get."""
    tickets, feedback = itertools.count(), [0]

    def input_fn():
        numbers = tf.data.Dataset.range(99)
        if kind == "py_func in a filter":
            return numbers.filter(lambda _: tf.py_func(lambda: next(tickets) % 3 == 0, [], tf.bool)).batch(1)
        if kind == "step in a flat_map":
            step = tf.train.get_global_step()
            return numbers.flat_map(lambda n: tf.data.Dataset.from_tensors(n + step)).batch(1)
        # The model tells the generator what to give next, as in hard-example mining.
        mined = tf.data.Dataset.from_generator(lambda: (feedback[0] for _ in range(99)), tf.int64)
        return mined.batch(1)

    def tell(batch):
        time.sleep(0.02)  # a reader that works ahead has then done so
        feedback[0] = 2 * int(batch[0]) + 1

    def model_fn(features, mode):
        step = tf.train.get_global_step()
        seen = tf.get_variable("seen", initializer=tf.zeros([6], tf.int64), trainable=False)
        note = tf.scatter_update(seen, step, features[0])
        with tf.control_dependencies([note, tf.py_func(tell, [features], [])]):
            return Spec(mode, loss=tf.zeros([]), train_op=tf.assign_add(step, 1))

    estimator = tf.estimator.Estimator(model_fn, folder)
    estimator.train(input_fn, steps=3).train(input_fn, steps=3)
    return {"seen": estimator.get_variable_value("seen").tolist()}


def repeated_predict(folder):
    """One estimator's predictions, after each change to what its model_fn reads."""
    state = dict(prior=np.zeros(2, "float32"), slope=0.5, keys=[1, 2], weight="a", times=1, file=False)
    bias = os.path.join(folder, "bias")

    def input_fn():
        return tf.data.Dataset.from_tensors(np.int64([1, 2]))

    def model_fn(features, mode):
        weights = {n: tf.get_variable(n, initializer=v) for n, v in (("a", -1.0), ("b", -3.0))}
        if mode == "train":
            count = tf.assign_add(tf.train.get_global_step(), 1)
            return Spec(mode, loss=tf.zeros([]), train_op=tf.group(count, weights["b"].assign_add(1)))
        entries = tf.lookup.KeyValueTensorInitializer(np.int64(state["keys"]), [10.0, 20.0])
        y = tf.lookup.StaticHashTable(entries, 0.0).lookup(features) * weights[state["weight"]]
        y = tf.nn.leaky_relu(y, state["slope"]) + state["prior"]
        y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y * state["times"]), (0, y))[1]
        return Spec(mode, y + tf.strings.to_number(tf.read_file(bias)) if state["file"] else y)

    def write_bias(text):
        with open(bias, "w") as file:
            file.write(text)

    estimator = tf.estimator.Estimator(model_fn, folder)
    changes = {
        "first": lambda: estimator.train(input_fn, steps=1),
        "nothing": lambda: None,
        "an array, in place": lambda: state["prior"].fill(1),
        "an op's attribute": lambda: state.update(slope=0.25),
        "a table's keys": lambda: state["keys"].reverse(),
        "another variable": lambda: state.update(weight="b"),
        "a loop's body": lambda: state.update(times=2),
        "the checkpoint": lambda: estimator.train(input_fn, steps=1),
        "a file to read": lambda: (write_bias("3"), state.update(file=True)),
        "that file": lambda: write_bias("7"),
    }
    found = {}
    for name, change in changes.items():
        change()
        found[name] = [float(value) for value in estimator.predict(input_fn)]
    return found


PARTS = {
    "arithmetic": (arithmetic, list(FORMULAS)),
    "arithmetic that XLA takes": (arithmetic, ["transpose", "expanded distance", "moments"]),
    "py_func in a filter": (read_ahead, "py_func in a filter"),
    "step in a flat_map": (read_ahead, "step in a flat_map"),
    "generator that the model steers": (read_ahead, "generator"),
    "repeated predict": (repeated_predict,),
}


def result(name):
    function, *arguments = PARTS[name]
    with tempfile.TemporaryDirectory() as folder:
        return function(folder, *arguments)


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        json.dump({name: result(name) for name in PARTS}, file, sort_keys=True)
