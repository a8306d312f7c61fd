"""What ports receive, against the TF1 functions and classes that it stands for."""

import ast
import json
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow import contrib

from tpu_compat.porting.emit import modules
from tpu_compat.porting.runtime import data, layers, optimizers

tf1 = tf.compat.v1
VALUES = np.random.RandomState(0).randn(4, 3, 2).astype("float32")
SHARE, SMALL = st.sampled_from([0.5, 0.9]), st.sampled_from([0.0, 0.01, 0.3])
EPSILON, FIRST = st.sampled_from([1e-8, 1e-2]), st.sampled_from([0.1, 2.0])
ADAM = {"beta_1": ("beta1", SHARE), "beta_2": ("beta2", SHARE), "epsilon": ("", EPSILON)}
# For each class: TF1's, and each argument with its name there, if that is another, and its values.
RULES = {
    "Momentum": (
        tf1.train.MomentumOptimizer,
        {"momentum": ("", SHARE), "nesterov": ("use_nesterov", st.booleans())},
    ),
    "Adagrad": (tf1.train.AdagradOptimizer, {"initial_accumulator_value": ("", FIRST)}),
    "Adadelta": (tf1.train.AdadeltaOptimizer, {"rho": ("", SHARE), "epsilon": ("", EPSILON)}),
    "RMSProp": (
        tf1.train.RMSPropOptimizer,
        {"rho": ("decay", SHARE), "momentum": ("", SMALL), "centered": ("", st.booleans())},
    ),
    "Ftrl": (
        tf1.train.FtrlOptimizer,
        {
            "learning_rate_power": ("", st.sampled_from([-0.5, -0.25])),
            "initial_accumulator_value": ("", FIRST),
            **{f"{k}_regularization_strength": ("", SMALL) for k in ("l1", "l2", "l2_shrinkage")},
            "beta": ("", SMALL),
        },
    ),
    "CountingAdam": (tf1.train.AdamOptimizer, ADAM),
    "LazyAdam": (contrib.opt.LazyAdamOptimizer, ADAM),
}


@pytest.mark.parametrize("name", RULES)
@settings(max_examples=6, derandomize=True, database=None, deadline=None)
@given(drawn=st.data())
def test_an_optimizer_takes_tf1s_steps_on_dense_and_sparse_gradients(name, drawn):
    kind, arguments = RULES[name]
    values = {ours: drawn.draw(each) for ours, (_, each) in arguments.items()}
    old = kind(0.1, **{arguments[ours][0] or ours: each for ours, each in values.items()})
    new = getattr(optimizers, name)(learning_rate=0.1, **values)
    theirs = [tf.Variable(VALUES[0]), tf.Variable(VALUES[1])]
    ours = [keras.Variable(VALUES[0]), keras.Variable(VALUES[1])]
    for at, value in enumerate(VALUES):
        rows = tf.IndexedSlices(
            tf.constant(value), tf.constant([at % 2, 0, 0]), tf.constant([3, 2])
        )
        gradients = [rows, tf.constant(-value)]
        old.apply_gradients(zip(gradients, theirs))
        new.apply(gradients, ours)
    np.testing.assert_allclose([w.numpy() for w in ours], [w.numpy() for w in theirs], 1e-4, 1e-6)


@pytest.mark.parametrize("more_axes", [(), (1,)])  # TensorFlow's kernel takes only images
def test_batch_norm_has_the_fused_kernels_values_gradients_and_statistics(more_axes):
    x, layer = tf.constant(VALUES[:, None]), layers.FusedBatchNormalization(momentum=0.0)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        old, *statistics = tf1.nn.fused_batch_norm(x, [1.0, 1.0], [0.0, 0.0], epsilon=1e-3)
        new = tf.reshape(layer(tf.reshape(x, (*more_axes, *x.shape)), training=True), x.shape)
        losses = [tf.reduce_sum(tf.sin(each)) for each in (new, old)]
    np.testing.assert_allclose(new, old, atol=1e-5)
    np.testing.assert_allclose(*(tape.gradient(each, x) for each in losses), atol=1e-5)
    np.testing.assert_allclose(layer.get_weights()[2:], statistics, atol=1e-5)


def test_stored_data_comes_back_in_its_types(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "HERE", tmp_path)
    monkeypatch.setenv("HOST", "b")
    stored = [{"dict": [{"tuple": [1, {"bytes": [97]}]}]}, {"text": ["a", {"environ": "HOST"}]}]
    arrays = [{"array": [[0.5, 2.0], "float32", [2, 1]]}, {"stored": "big"}]
    (tmp_path / "data.json").write_text(json.dumps({"rows": stored, "arrays": arrays}))
    np.savez(tmp_path / "arrays.npz", big=VALUES)
    for found, wanted in zip(
        data.load_data("arrays"), [np.float32([[0.5], [2]]), VALUES], strict=True
    ):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert data.load_data("rows") == [{1: b"a"}, "ab"]


def test_ports_get_no_annotation_and_no_private_name():
    nodes = [node for text in modules.helpers().values() for node in ast.walk(ast.parse(text))]
    assert not [n for n in nodes if getattr(n, "annotation", None) or getattr(n, "returns", None)]
    assert not [
        n.attr for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)
    ]
