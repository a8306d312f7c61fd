"""The rules for metrics, inputs, gradients and optimizers."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from hypothesis import strategies as st
from support import Spec, X, Y, assert_same, batches, estimator, rows, variables
from tensorflow import contrib

from tpu_compat import scopes
from tpu_compat.porting import port_state
from tpu_compat.porting.lifting import table
from tpu_compat.porting.rules import datasets, losses, metrics, optimizers, training
from tpu_compat.task import custom_loop

from ..test_compiler import written
from . import test_layers, test_tensors  # noqa: F401 (their rules count as tested)
from .harness import (
    TESTED,
    Piece,
    arrays,
    assert_alike,
    noise,
    one_of,
    rule_test,
    same,
    same_dataset,
    same_metric,
)

train = tf.train


@rule_test(metrics._mean, metrics._precision_or_recall, metrics._auc, examples=25)
def test_metrics_with_any_weights(draw):
    rest = draw(one_of((), (1,), (2,)))
    kind = draw(one_of("mean", "accuracy", "precision", "recall", "ROC", "PR"))
    weighted = draw(one_of(None, 1.0, 2.0, "scalar", "each", "example"))

    def batch(size):
        shape = (size, *rest)
        weights = {"each": shape, "example": (size, 1)}.get(weighted, ())
        choices = ((shape, [0.0, 1.0]), (shape, [0.0, 0.25, 0.5, 1.0]), (weights, [0.0, 1.0, 3.0]))
        return [draw(arrays(own, "float32", elements)) for own, elements in choices]

    def build(labels, scores, weights):
        weights = weights if isinstance(weighted, str) else weighted
        if kind in ("ROC", "PR"):
            return tf.metrics.auc(labels, scores, weights, 11, curve=kind)
        return getattr(tf.metrics, kind)(*[labels] * (kind != "mean"), scores, weights=weights)

    same_metric(build, batch(3), batch(0), batch(1))


@rule_test(datasets._dataset, datasets._python, examples=5)
def test_datasets(draw):
    count, size, drops = draw(one_of(5, 0)), draw(one_of(2, 7)), draw(st.booleans())
    steps = [noise(3), noise(2)]

    def generate():
        yield from steps

    def build():
        numbers = tf.data.Dataset.range(count).filter(lambda n: n > 0).repeat(2)
        numbers = numbers.map(lambda n: tf.reshape(tf.py_func(np.square, [n], tf.int64), []))
        numbers = numbers.apply(
            tf.data.experimental.map_and_batch(lambda n: n + 1, size, None, drops)
        )
        words = tf.data.Dataset.from_tensor_slices({"word": ["a", "b", "c"]}).with_options(
            tf.data.Options()
        )
        words = words.filter_with_legacy_function(lambda row: tf.not_equal(row["word"], "b"))
        words = words.map_with_legacy_function(lambda row: row["word"] + "s", 2)
        fused = tf.data.experimental.map_and_batch_with_legacy_function
        words = words.apply(fused(tf.strings.length, size))
        return tf.data.Dataset.zip(
            (numbers, words.repeat(), tf.data.Dataset.range(9).padded_batch(2, []))
        )

    same_dataset(build)


@rule_test(training._gradients, training._clipped, training._norm, training._piecewise)
def test_a_gradient_penalty_and_clipping(draw):
    most = draw(one_of(0.1, 100.0))

    def build(a, step):
        [slopes] = tf.gradients(tf.layers.dense(tf.layers.dense(a, 3, tf.tanh), 1), a)
        clipped, _ = tf.clip_by_global_norm([slopes, a], most)
        return (
            clipped,
            tf.global_norm([slopes, a + 9]),
            train.piecewise_constant(step, [1, 3], [0.5, 0.2, 0.1]),
        )

    text = same(build, noise(draw(one_of(2, 1)), 2), np.int64(draw(st.integers(0, 4))))
    assert "tf.gradients" in text and "raw_ops" not in text


def assert_trains_alike(model_fn, folder):
    """Four steps of the written Trainer, against Google's Estimator."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    old = estimator(model_fn, folder / "old", "legacy").train(rows(), steps=4)
    written(model_fn, folder / "new")
    with scopes.tf2_behavior():
        port = custom_loop.build(port_state.load_task(folder / "new", 8), 0)
        step = tf.function(port.trainer.train_step)
        for each in batches(4):
            step(X[each], Y[each])
    found = {name: each.numpy() for name, each in port.variables.items()}
    assert_same(found, {name: variables(old.model_dir)[name] for name in found}, 2e-4, 1e-6)
    return (folder / "new" / "train.py").read_text()


def embedding_model(make, penalty):
    def model_fn(features, labels, mode):
        rows_ = tf.get_variable("table", initializer=noise(6, 3))
        hidden = tf.gather(rows_, tf.to_int32(features[:, 0] > 1.2) * 2) * features
        first = tf.constant_initializer(0.3)
        guess = tf.layers.dense(hidden, 1, kernel_initializer=first, kernel_regularizer=penalty)[
            :, 0
        ]
        if mode == "infer":
            return Spec(mode, guess)
        loss = tf.add_n(
            [tf.losses.mean_squared_error(labels, guess), *tf.losses.get_regularization_losses()]
        )
        return Spec(mode, loss=loss, train_op=make().minimize(loss, train.get_global_step()))

    return model_fn


@rule_test(optimizers._optimizer, training._gradients, losses._regularized, examples=1)
def test_every_optimizer_has_a_class(draw, tmp_path):
    """test_runtime.py draws their arguments."""
    for make, penalty in [
        (lambda: train.FtrlOptimizer(0.1, l1_regularization_strength=0.01), None),
        (lambda: contrib.opt.AdamWOptimizer(0.05, 0.1), None),
        (lambda: contrib.opt.LazyAdamOptimizer(0.1), tf.keras.regularizers.l2(0.1)),
    ]:
        assert "raw_ops" not in assert_trains_alike(embedding_model(make, penalty), tmp_path)


@rule_test(training._densified, training._summed, examples=2)
def test_a_sparse_gradient_is_made_dense_and_summed_over_the_one_replica(draw):
    ids = draw(arrays((3,), "int32", [0, 2]))

    def build(values, ids):
        dense = tf.convert_to_tensor(tf.IndexedSlices(values, ids, tf.constant([4, 2])))
        return tf.tpu.cross_replica_sum(dense, [[0]])

    piece = Piece(build, [noise(3, 2), ids])
    piece.write(lambda lift: [piece.result], lambda lift: lift.value(piece.result))
    with piece.loaded() as (function, _):
        assert_alike(function(noise(3, 2), ids), np.eye(4, dtype="f")[ids].T @ noise(3, 2))


def test_every_rule_has_a_test():
    rules = {
        rule
        for known in (table.FOR_OPS, table.FOR_CALLS)
        for each in known.values()
        for rule in each
    }
    assert not {f"{each.__module__}.{each.__name__}" for each in rules - TESTED}
