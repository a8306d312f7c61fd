"""Old graphs, and model_fns that import and train them. Plain TF1.

Run on TF 1.15, it writes the graphs and what each training gives to the folder that it is told:
tests/stored, as imported_graphs-tf1.15.zip and imported_graphs-tf1.15.json.
"""

import json
import os
import sys
import tempfile
import zipfile

import numpy as np
import tensorflow.compat.v1 as tf

X = np.random.RandomState(0).randn(4, 2, 3, 2).astype("float32")  # step, row, time, feature
X[:, 0, 0, 0] = [1, -1, 0.5, -2]  # which the conds look at
MODELS = {}


def model(how):
    def note(function):
        MODELS[function.__name__] = function, how
        return function

    return note


def weights(name, *shape, **keywords):
    start = np.random.RandomState(len(name)).uniform(-1, 1, shape).astype("float32")
    return tf.get_variable(name, initializer=start, **keywords)


def is_up(x):
    return x[0, 0, 0] > 0


@model("frozen")
def frozen_branches(x, training):
    """Its gradient goes through bare Switch and Merge ops, which know of no cond."""
    w = weights("w", 2)

    def inner():
        return tf.cond(x[0, 0, 0] < -1.5, lambda: x * w * w, lambda: tf.sin(x))

    y = tf.cond(is_up(x), lambda: tf.tanh(x + w), inner)
    return tf.cond(training, lambda: y * 2, lambda: y / 0)


@model("frozen, fixed")
def frozen_rnn(x, training):
    cell = tf.nn.rnn_cell.GRUCell(2, kernel_initializer=tf.constant_initializer(0.3))
    return tf.nn.dynamic_rnn(cell, x, [3, 2], dtype=tf.float32)[0]


@model("meta")
def rnn(x, training):
    cell = tf.nn.rnn_cell.LSTMCell(2, initializer=tf.constant_initializer(0.3))
    return tf.nn.dynamic_rnn(cell, x * weights("w", 2), [3, 2], dtype=tf.float32)[0]


@model("meta")
def nested(x, training):
    """A cond in a loop in a loop in a cond, on a resource variable and a reference variable."""
    w, other = weights("w", 2), weights("other", 2, use_resource=True)

    def turn(so_far, item):
        return other * tf.cond(item[1] > 0, lambda: tf.tanh(so_far * w + item), lambda: -so_far)

    def loops():
        return tf.map_fn(lambda row: tf.scan(turn, row, tf.ones([2])), x)

    return tf.cond(is_up(x), loops, lambda: x * w)


@model("meta")
def batch_norm(x, training):
    y = tf.layers.batch_normalization(tf.expand_dims(x, 1), momentum=0.5, training=training)
    return tf.squeeze(y, 1) * x


@model("meta")
def writes(x, training):
    table = weights("table", 4, 2)
    ups, rows = weights("ups", trainable=False), weights("rows", 3, trainable=False)
    counted = tf.cond(is_up(x), lambda: tf.assign_add(ups, 1), lambda: tf.assign(ups, ups * 2))
    chained = tf.assign_sub(tf.scatter_add(rows, [1], [counted]), [0.1, 0.2, 0.3])
    return x * tf.gather(table, tf.cast(is_up(x), tf.int32)) + chained[1]


@model("whole")
def own_training(x, training):
    """The graph brings its own gradients, with their stacks, and its own optimizer."""
    w = weights("w", 2)
    y = tf.scan(lambda so_far, item: tf.tanh(so_far * w + item), x)
    loss = tf.reduce_mean(tf.square(y - 1), name="own_loss")
    tf.add_to_collection("train_op", tf.train.AdamOptimizer(0.1).minimize(loss))
    return y


def write(name):
    build, how = MODELS[name]
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, 3, 2], "x")
        tf.identity(build(x, tf.placeholder(tf.bool, [], "training")), "y")
        if not how.startswith("frozen"):
            return tf.train.export_meta_graph().SerializeToString()
        session.run(tf.global_variables_initializer())
        freeze = tf.graph_util.convert_variables_to_constants
        frozen = freeze(session, graph.as_graph_def(), ["y", "training"])
        return frozen.SerializeToString()


def model_fn_for(name, serialized):
    how = MODELS[name][1]

    def model_fn(features, mode):
        graph, step = tf.get_default_graph(), tf.train.get_global_step()
        gain = weights("gain", 2, trainable=how != "whole")
        x = features if how in ("whole", "frozen, fixed") else features * gain
        inputs = {"x": x, "training": tf.constant(True) if "frozen" in how else is_up(features)}
        if "frozen" in how:
            [y] = tf.import_graph_def(tf.GraphDef.FromString(serialized), inputs, ["y:0"])
            y = y * gain if "fixed" in how else y
        else:
            meta = tf.MetaGraphDef.FromString(serialized)
            tf.train.import_meta_graph(meta, import_scope="old", input_map=inputs)
            y = graph.get_tensor_by_name("old/y:0")
        loss = tf.reduce_mean(tf.square(y - 1))
        if name == "rnn":
            loss += tf.nn.l2_loss(graph.get_tensor_by_name("old/w:0"))
        if how == "whole":
            update = tf.group(tf.get_collection("train_op"), step.assign_add(1))
        else:
            with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
                update = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, step)
        scaffold = tf.train.Scaffold(saver=tf.train.Saver())
        return tf.estimator.EstimatorSpec(mode, y, loss, update, scaffold=scaffold)

    return model_fn


def input_fn():
    return tf.data.Dataset.from_tensor_slices(X)


def result(name, serialized):
    with tempfile.TemporaryDirectory() as folder:
        estimator = tf.estimator.Estimator(model_fn_for(name, serialized), folder)
        estimator.train(input_fn, steps=len(X))
        found = {n: estimator.get_variable_value(n).tolist() for n in estimator.get_variable_names()}
        return {**found, "loss": float(estimator.evaluate(input_fn)["loss"])}


if __name__ == "__main__":
    stem = os.path.join(sys.argv[1], "imported_graphs-tf1.15")
    graphs = {name: write(name) for name in MODELS}
    with zipfile.ZipFile(stem + ".zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, serialized in graphs.items():
            archive.writestr(name, serialized)
    with open(stem + ".json", "w") as file:
        json.dump({name: result(name, graphs[name]) for name in MODELS}, file, sort_keys=True)
