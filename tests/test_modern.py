"""What makes modern modern, and the traps in cutting a TF1 graph."""

from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    Spec,
    Y,
    batches,
    descend,
    descend_in_numpy,
    estimator,
    regression,
    rows,
    train_on_both,
    variables,
)

import tpu_compat
from tpu_compat import internals
from tpu_compat.modern.captured.run import GraphRun


def test_no_session_is_opened(tmp_path):
    refuse = dict(side_effect=AssertionError("modern used a Session"))
    base = internals.session.BaseSession
    with mock.patch.object(base, "run", **refuse), mock.patch.object(base, "__init__", **refuse):
        trainer = estimator(regression(), tmp_path, "modern").train(rows(), steps=3)
        assert trainer.evaluate(rows(), steps=1)["global_step"] == 3
        assert len(list(trainer.predict(rows(5, repeat=False)))) == 5
        with pytest.raises(AssertionError, match="used a Session"):
            estimator(regression(), tmp_path, "legacy").train(rows(), steps=1)


def test_weights_follow_the_tapes_gradients(tmp_path):
    gradient = tf.GradientTape.gradient

    def halved(*args, **kwargs):
        return [0.5 * each for each in gradient(*args, **kwargs)]

    with mock.patch.object(tf.GradientTape, "gradient", halved):
        estimator(regression(), tmp_path, "modern").train(rows(), steps=4)
    expected, _ = descend_in_numpy(batches(4), rate=0.05)
    np.testing.assert_allclose(variables(tmp_path)["w"], expected, 1e-5)


def test_several_steps_a_call_under_a_strategy(tmp_path):
    distribute = tf.compat.v2.distribute.OneDeviceStrategy.experimental_distribute_dataset
    with (
        mock.patch.object(GraphRun, "advance", autospec=True, side_effect=GraphRun.advance) as run,
        mock.patch.object(
            tf.compat.v2.distribute.OneDeviceStrategy,
            "experimental_distribute_dataset",
            autospec=True,
            side_effect=distribute,
        ) as distributed,
    ):
        estimator(regression(), tmp_path, "modern", jit=False).train(rows(), steps=300)
    assert distributed.call_count == 1
    assert 1 < run.call_count < 30


def test_an_update_op_runs_once_a_step_and_a_forgotten_one_never():
    def train_op(loss):
        counted, forgotten = (tf.get_variable(n, initializer=0.0, trainable=False) for n in "cf")
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, forgotten.assign_add(1))
        with tf.control_dependencies([counted.assign_add(1)]):
            return descend(tf.identity(loss))

    found = train_on_both(regression(train_op=train_op), steps=5)
    assert (found["c"], found["f"]) == (5, 0)


def test_loss_and_update_see_one_dropout_mask(backend, tmp_path):
    def model_fn(features, labels, mode):
        w = tf.get_variable("w", initializer=tf.ones([200]))
        kept = tf.nn.dropout(w, rate=0.5)
        seen = tf.get_variable("seen", [200], trainable=False)
        loss = tf.reduce_sum(kept)
        return Spec(mode, loss=loss, train_op=tf.group(descend(loss), seen.assign(kept)))

    estimator(model_fn, tmp_path, backend, dict(tf_random_seed=None)).train(rows(), steps=1)
    found = variables(tmp_path)
    assert 50 < np.count_nonzero(found["seen"]) < 150
    np.testing.assert_allclose(found["w"], 1 - 0.1 * found["seen"], 1e-6)


def _looped_dropout(x):
    return tf.while_loop(
        lambda i, _: i < 2, lambda i, x: (i + 1, tf.nn.dropout(x, rate=0.2)), (0, x)
    )[1]


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: tf.nn.dropout(x, rate=0.3),
        lambda x: tf.keras.layers.Dropout(0.3)(x, training=True),
        lambda x: x + tf.random.normal(tf.shape(x)) + tf.random.truncated_normal([3]),
        lambda x: x * tf.cast(tf.random.uniform([], 1, 4, tf.int32), tf.float32),
        lambda x: x + tf.random.shuffle(tf.range(3.0)),
        _looped_dropout,
    ],
)
def test_seeded_draws_match_a_sessions_across_two_traces(noise):
    def forward(x, training):
        guess = tf.layers.dense(noise(x), 1)[:, 0]
        tf.summary.histogram("guess", guess)  # steps with summaries are traced separately
        return guess

    train_on_both(regression(forward), steps=7, config=dict(save_summary_steps=3))


@tf.custom_gradient
def _steep(x):
    return tf.identity(x), lambda upstream: 3 * upstream


def _straight_through(x):
    with tf.get_default_graph().gradient_override_map({"Sign": "Identity"}):
        return tf.sign(x)


@pytest.mark.parametrize("activation", [tf.nn.swish, _steep, _straight_through])
def test_custom_gradients(activation):
    """One step under XLA too: over six, the steep gradient lets its round-off grow."""

    def forward(x, training):
        return tf.layers.dense(activation(tf.layers.dense(x, 4)), 1)[:, 0]

    assert np.any(train_on_both(regression(forward), jit=False)["dense/bias"])
    train_on_both(regression(forward), steps=1, jit="auto")


def test_sparse_gradients_stay_sparse():
    def forward(x, training):
        ids = tf.cast(tf.abs(x[:, 0]) * 10, tf.int32)
        return tf.gather(tf.get_variable("table", [50]), ids)

    def momentum(loss):  # its sparse rule differs from its dense one
        return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())

    train_on_both(regression(forward, momentum))


def test_a_rate_is_read_before_an_unordered_step_increment(backend, tmp_path):
    def train_op(loss):
        step, w = tf.train.get_global_step(), tf.trainable_variables()[0]
        rate = 0.01 * tf.cast(step, tf.float32)
        return tf.group(w.assign_sub(rate * tf.gradients(loss, w)[0]), step.assign(step + 1))

    estimator(regression(train_op=train_op), tmp_path, backend).train(rows(), steps=20)
    w = np.zeros(3)
    for step, batch in enumerate(batches(20)):
        w, _ = descend_in_numpy([batch], w, 0.01 * step)
    np.testing.assert_allclose(variables(tmp_path)["w"], w, 1e-4)


def test_train_ops_without_one_gradient_call():
    def in_sequence(loss):
        w = tf.trainable_variables()[0]
        with tf.control_dependencies([descend(loss)]):
            second = tf.reduce_sum(tf.square(w.read_value()))
            return tf.train.AdamOptimizer(0.05).minimize(second)

    def no_gradient(loss):
        return tf.group(
            tf.trainable_variables()[0].assign_add([1, 1, 1]),
            tf.train.get_global_step().assign_add(1),
        )

    train_on_both(regression(train_op=in_sequence))
    np.testing.assert_array_equal(train_on_both(regression(train_op=no_gradient))["w"], [6, 6, 6])


def test_an_error_at_run_time_names_the_users_line(tmp_path):
    def forward(x, training):
        return tf.gather(tf.get_variable("table", [2]), tf.cast(x[:, 0] + 50, tf.int32))

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(
        tf.errors.InvalidArgumentError, match=rf"(?s)not in \[0, 2\).*test_modern.py:{line}"
    ):
        estimator(regression(forward), tmp_path, "modern").train(rows(), steps=1)


def test_session_only_ops_are_refused_before_training(tmp_path):
    def forward(x, training):
        x += tf.identity(tf.raw_ops.VariableV2(shape=[], dtype=tf.float32))
        return tf.linalg.matvec(x, tf.get_variable("w", [3]))

    with pytest.raises(tpu_compat.UnsupportedError, match=r"test_modern.py:\d+.*legacy backend"):
        estimator(regression(forward), tmp_path, "modern").train(rows(), steps=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_goes_to_stderr(tmp_path, capsys, terminal):
    with mock.patch("sys.stderr.isatty", return_value=terminal):
        estimator(regression(), tmp_path, "modern").train(rows(), steps=1)
    printed = capsys.readouterr()
    assert not printed.out
    assert f"loss {np.mean(Y[:8] ** 2):.3g}"[:-1] in printed.err
    assert ("━" in printed.err) == terminal != ("step 1/1" in printed.err)
