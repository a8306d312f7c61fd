"""predict computes later batches early, but only where nobody can tell."""

import itertools
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import Spec, estimator

pytestmark = pytest.mark.xla

TABLE = np.arange(60, dtype=np.float32).reshape(20, 3)


def by_gather(ids):
    return tf.gather(tf.get_variable("table", initializer=TABLE), ids)


def by_product(ids):
    """Small enough to run inside the pipeline."""
    return tf.one_hot(ids, 20) @ tf.get_variable("table", initializer=TABLE)


def trained(body, folder):
    def model_fn(features, mode):
        rows = body(features)
        if mode == "infer":
            return Spec(mode, rows)
        return Spec(mode, loss=tf.zeros([]), train_op=tf.train.get_global_step().assign_add(1))

    return estimator(model_fn, folder, "modern").train(lambda: ids_of([0]), steps=1)


def ids_of(ids):
    return tf.data.Dataset.from_tensor_slices(np.array(ids, np.int32)).batch(2)


def workers():
    return [each for each in threading.enumerate() if each.name.startswith("tpu_compat_predict")]


@pytest.mark.parametrize("body", [by_gather, by_product])
def test_all_batches_come_in_order_and_those_before_a_bad_one_too(body, tmp_path):
    trainer, ids = trained(body, tmp_path / "a"), [*range(19, -1, -1), 3]
    unordered = tf.data.Options()
    unordered.deterministic = False
    found = list(trainer.predict(lambda: ids_of(ids).with_options(unordered)))
    np.testing.assert_array_equal(found, TABLE[ids])

    def broken():
        def checked(batch):
            with tf.control_dependencies([tf.assert_greater(batch, 9, message="bad record")]):
                return tf.identity(batch)

        return ids_of(ids).map(checked)

    rows = trained(body, tmp_path / "b").predict(broken)
    np.testing.assert_array_equal(list(itertools.islice(rows, 10)), TABLE[ids[:10]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad record"):
        next(rows)
    assert not workers()


def test_an_error_of_the_model_waits_for_its_turn(tmp_path):
    rows = trained(by_gather, tmp_path).predict(lambda: ids_of([1, 2, 3, 4, 5, 6, 99, 7, 8, 9]))
    np.testing.assert_array_equal(list(itertools.islice(rows, 6)), TABLE[1:7])
    assert workers()
    with pytest.raises(tf.errors.InvalidArgumentError, match="(?s)99.*test_read_ahead.py"):
        next(rows)
    assert not workers()


@pytest.mark.parametrize("place", ["input", "model", "model, said to be stateless"])
def test_python_is_called_only_for_the_batches_that_are_asked_for(place, tmp_path):
    seen = []

    def noted(ids):
        noting = tf.py_func(
            lambda ids: (seen.extend(ids), ids)[1], [ids], tf.int32, "," not in place
        )
        return tf.ensure_shape(noting, ids.shape)

    def input_fn():
        return ids_of(range(20)).map(noted) if place == "input" else ids_of(range(20))

    trainer = trained(lambda ids: by_gather(ids if place == "input" else noted(ids)), tmp_path)
    rows = trainer.predict(input_fn)
    assert len(list(itertools.islice(rows, 6))) == 6
    rows.close()
    assert seen == [*range(6)]


def test_large_results_are_the_callers_to_change(tmp_path):
    """They are handed over without a copy, unless something else holds them too."""
    wide = np.arange(80000, dtype=np.float32).reshape(2, -1)

    def model_fn(features, mode):
        variable = tf.get_variable("wide", initializer=wide)
        found = {"input": features, "variable": tf.identity(variable), "fixed": tf.constant(wide)}
        found.update(once=tf.abs(features), twice=tf.abs(features), folded=tf.abs(wide))
        found.update(flat=tf.reshape(tf.abs(features), [-1]), flat_fixed=tf.constant(wide.ravel()))
        count = tf.train.get_global_step().assign_add(1)
        return Spec(mode, found, loss=tf.zeros([]), train_op=count)

    def batches():
        return tf.data.Dataset.from_tensors(wide).cache().repeat(6)

    trainer = estimator(model_fn, tmp_path, "modern").train(batches, steps=1)
    for batch in trainer.predict(batches, yield_single_examples=False):
        for values in batch.values():
            assert not values.flags.owndata
            np.testing.assert_array_equal(values.ravel(), wide.ravel())
            values[:] = -1
