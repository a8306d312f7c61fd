"""Parity runs the loop of many steps and the predictor, and grants XLA only what it can show."""

from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras
from models import original, port
from support import regression, rows, under_xla

import tpu_compat
from tpu_compat.modern import predictor, stacked_calls
from tpu_compat.modern.repeat import NEVER


def task(input_fn=None, **parts):
    return tpu_compat.Task.from_model_fn(regression(**parts), input_fn or rows(), batch_size=8)


def dropped_out(x, training):
    return tf.layers.dense(tf.layers.dropout(x, 0.3, training=training), 1)[:, 0]


def stale_batches():
    return mock.patch.object(stacked_calls, "_batch_at", lambda stacked, at: stacked[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: [task(forward=dropped_out)],
        pytest.param(lambda: [original(), port()], marks=pytest.mark.slow),
    ],
    ids=["model_fn with dropout", "native port"],
)
def test_a_fault_in_the_loop_alone_is_found(make):
    with stale_batches():
        report = tpu_compat.compare(*make(), steps=3)
    assert [name for name, stage in report.stages.items() if stage.different] == ["production"]
    assert not report.ok and "the training loop" in report.first_difference.cause


def test_a_loop_that_runs_past_its_last_step_is_found():
    repeat = stacked_calls.repeat

    def heedless(step, count, stop_at, read):
        return repeat(step, count, NEVER, read)

    with mock.patch.object(stacked_calls, "repeat", heedless):
        first = tpu_compat.compare(task(), steps=3).first_difference
    assert (first.stage, first.name) == ("production", "the step count")
    assert first.detail.startswith("3 single steps against 4")


def test_a_fault_in_the_predictor_alone_is_found():
    construct = predictor.Predictor.__init__

    def scaled(self, function, *more):
        construct(self, lambda batch: [1.01 * value for value in function(batch)], *more)

    with mock.patch.object(predictor.Predictor, "__init__", scaled):
        report = tpu_compat.compare(task(), steps=1)
    assert report.stages["predictions"].result == "same"
    assert report.first_difference.name == "guess of batch 0"
    assert "the predictor" in report.first_difference.cause


@pytest.mark.slow
def test_a_global_step_that_stands_still_ends_no_loop():
    still = task(train_op=lambda loss: tf.train.GradientDescentOptimizer(0.1).minimize(loss))
    report = tpu_compat.assert_parity(still, steps=3)
    assert report.production[0] == "3 steps in 2 calls of the training loop"


@pytest.mark.slow
def test_an_input_that_does_not_repeat_is_given_as_the_reason():
    def noisy():
        random = np.random.RandomState()
        while True:
            yield random.randn(8, 3), random.randn(8)

    def input_fn(params):
        return tf.data.Dataset.from_generator(noisy, (tf.float32, tf.float32), ([8, 3], [8]))

    report = tpu_compat.assert_parity(task(input_fn), steps=2)
    assert "w after the training loop: the input is random" in str(report.not_compared)


@pytest.mark.slow
def test_round_off_that_adam_magnifies_is_measured_and_is_no_alarm():
    def normalised(x, training):
        hidden = tf.layers.dense(x, 4, name="hidden")  # its bias has no effect, so no gradient
        hidden -= tf.reduce_mean(hidden, 0)
        return tf.layers.dense(hidden, 1)[:, 0]

    def adam(loss):
        return tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.get_global_step())

    def rounded_otherwise(stacked, at):
        return tf.gather(stacked, at) * (1 + 2**-23)

    with mock.patch.object(stacked_calls, "_batch_at", rounded_otherwise):
        report = tpu_compat.assert_parity(task(forward=normalised, train_op=adam), steps=3)
    [unsteady] = [item for item in report.not_compared if "last bits" in item]
    assert unsteady.startswith("hidden/bias") and "kernel" not in unsteady


ONE_UNIT_AT_ZERO = np.float32([[0, 1], [0, -1], [0, 2]])


def at_the_switch(x, training):
    weights = tf.get_variable("w", initializer=ONE_UNIT_AT_ZERO)
    return tf.reduce_sum(tf.nn.relu(tf.matmul(x, weights)), 1)


@pytest.mark.xla
@pytest.mark.parametrize(
    "make",
    [
        lambda: task(forward=at_the_switch),
        pytest.param(lambda: _native_at_the_switch(), marks=pytest.mark.slow),
    ],
    ids=["model_fn", "native"],
)
def test_a_relu_that_falls_the_other_way_is_shown_and_is_no_alarm(make):
    with under_xla("Relu", lambda x: x + 1e-9):
        report = tpu_compat.assert_parity(make(), steps=1)
    assert report.gradients_without_xla[0] == 0 and "on the other side" in report.summary()


def _native_at_the_switch():
    def model():
        dense = tf_keras.layers.Dense
        return tf_keras.Sequential(
            [
                dense(2, "relu", False, tf_keras.initializers.Constant(ONE_UNIT_AT_ZERO)),
                dense(1, bias_initializer="ones"),
            ]
        )

    return tpu_compat.Task(
        model=model,
        input_fn=rows(),
        loss=lambda y, guess: tf.square(guess[:, 0] - y),
        optimizer=lambda: tf_keras.optimizers.SGD(0.1),
        batch_size=8,
    )


@pytest.mark.xla
def test_a_compiled_gradient_that_is_half_a_percent_off_is_a_difference():
    with under_xla("ReluGrad", lambda slope: 1.005 * slope):
        first = tpu_compat.compare(task(forward=at_the_switch), steps=1).first_difference
    assert first.stage == "gradients" and "jit=False" in first.cause
