"""What ports receive, against the TF1 functions and classes that it stands for."""

import ast
import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tpu_compat.porting.emit import modules
from tpu_compat.porting.runtime import functions, layers, optimizers

tf1 = tf.compat.v1
VALUES = np.random.RandomState(0).randn(4, 3, 2).astype("float32")
RULES = {
    "momentum": (lambda: tf1.train.MomentumOptimizer(0.1, 0.8), lambda: optimizers.Momentum(0.8)),
    "nesterov": (
        lambda: tf1.train.MomentumOptimizer(0.1, 0.8, use_nesterov=True),
        lambda: optimizers.Momentum(0.8, True),
    ),
    "adagrad": (lambda: tf1.train.AdagradOptimizer(0.1, 0.2), lambda: optimizers.Adagrad(0.2)),
    "rmsprop": (
        lambda: tf1.train.RMSPropOptimizer(0.1, 0.7, 0.5, 1e-3),
        lambda: optimizers.RMSProp(0.7, 0.5, 1e-3),
    ),
    "centered": (
        lambda: tf1.train.RMSPropOptimizer(0.1, 0.7, 0.5, 1e-3, centered=True),
        lambda: optimizers.RMSProp(0.7, 0.5, 1e-3, True),
    ),
}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_an_optimizer_takes_tf1s_steps(rule, sparse):
    old, new = (make() for make in RULES[rule])
    theirs = [tf.Variable(VALUES[0]), tf.Variable(VALUES[1])]
    ours = [keras.Variable(VALUES[0]), keras.Variable(VALUES[1])]
    new.learning_rate = 0.1
    for at, value in enumerate(VALUES):
        rows = tf.IndexedSlices(
            tf.constant(value), tf.constant([at % 3, 0, 0]), tf.constant([3, 2])
        )
        gradients = [rows if sparse else tf.constant(value), tf.constant(-value)]
        old.apply_gradients(zip(gradients, theirs))
        new.apply(gradients, ours)
    np.testing.assert_allclose([w.numpy() for w in ours], [w.numpy() for w in theirs], 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["BasicRNNCell", "LSTMCell", "GRUCell"])
def test_a_cell_gives_tf1s_outputs_and_states(name):
    lengths, layer = np.array([3, 1, 2, 0]), layers.DynamicRNN([getattr(layers, name)(2)])
    with tf.Graph().as_default(), tf1.Session() as session:
        cell = getattr(tf1.nn.rnn_cell, name)(2)
        ends = tf1.nn.dynamic_rnn(cell, tf.constant(VALUES), lengths, dtype=tf.float32)
        session.run(tf1.global_variables_initializer())
        expected, weights = session.run([tf.nest.flatten(ends), cell.weights])
    layer(VALUES)
    layer.set_weights(weights)
    for found, wanted in zip(
        tf.nest.flatten(layer(VALUES, lengths=lengths)), expected, strict=True
    ):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)


def test_batch_norm_has_the_fused_kernels_values_gradients_and_statistics():
    x, layer = tf.constant(VALUES[:, None]), layers.FusedBatchNormalization(momentum=0.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        old, *statistics = tf1.nn.fused_batch_norm(x, [1.0, 1.0], [0.0, 0.0], epsilon=1e-3)
        new = layer(x, training=True)
        losses = [tf.reduce_sum(tf.sin(each)) for each in (new, old)]
    np.testing.assert_allclose(new, old, atol=1e-5)
    np.testing.assert_allclose(*(tape.gradient(each, x) for each in losses), atol=1e-5)
    np.testing.assert_allclose(layer.get_weights()[2:], statistics, atol=1e-5)


@pytest.mark.parametrize("weights", [0.0, 2.0, [[0.0], [1.0], [3.0]]])
def test_a_weighted_loss_is_reduced_as_tf_losses_does(weights):
    expected = tf1.losses.compute_weighted_loss(VALUES[0], weights)
    assert float(functions.weighted_loss(tf.constant(VALUES[0]), weights)) == pytest.approx(
        float(expected)
    )


def test_a_piecewise_rate_changes_after_each_boundary():
    given = [1, 3], [0.5, 0.25, 0.125]
    for step in map(tf.constant, range(6)):
        assert (
            functions.piecewise_constant(step, *given)
            == tf1.train.piecewise_constant(step, *given)()
        )


def test_stored_data_comes_back_in_its_types(tmp_path, monkeypatch):
    monkeypatch.setattr(functions, "HERE", tmp_path)
    monkeypatch.setenv("HOST", "b")
    stored = [{"dict": [{"tuple": [1, {"bytes": [97]}]}]}, {"text": ["a", {"environ": "HOST"}]}]
    (tmp_path / "data.json").write_text(json.dumps({"rows": stored}))
    assert functions.load_data("rows") == [{1: b"a"}, "ab"]


def test_ports_get_no_annotation_and_no_private_name():
    nodes = [node for text in modules.helpers().values() for node in ast.walk(ast.parse(text))]
    assert not [n for n in nodes if getattr(n, "annotation", None) or getattr(n, "returns", None)]
    assert not [
        n.attr for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)
    ]
