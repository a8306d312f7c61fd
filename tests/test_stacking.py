"""Taking many batches and steps at once changes nothing that a script can see."""

import itertools
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    X,
    Y,
    descend_in_numpy,
    estimator,
    events,
    regression,
    rows,
    saved_steps,
    train_on_both,
    variables,
)

from tpu_compat.modern.captured.run import GraphRun
from tpu_compat.modern.input import stacks

pytestmark = pytest.mark.xla


@pytest.fixture
def short_stacks():
    with mock.patch.object(stacks, "_MOST_BATCHES", 4):
        yield


@pytest.mark.parametrize("sizes", [[8] * 7, [8, 8, 3, 8, 8, 8, 8, 8, 5], [2, 9, 2, 2, 4, 9]])
def test_every_batch_is_taken_once_and_in_order(sizes, short_stacks, tmp_path):
    ends = np.cumsum(sizes)

    def input_fn():
        bounds = tf.data.Dataset.from_tensor_slices((ends - sizes, ends))
        return bounds.map(lambda start, end: (tf.constant(X)[start:end], tf.constant(Y)[start:end]))

    config = dict(save_checkpoints_steps=3, keep_checkpoint_max=9)
    estimator(regression(), tmp_path, "modern", config).train(input_fn)
    expected, _ = descend_in_numpy([np.arange(end - size, end) for size, end in zip(sizes, ends)])
    np.testing.assert_allclose(variables(tmp_path)["w"], expected, 1e-5)
    assert saved_steps(tmp_path) == [*range(0, len(sizes), 3), len(sizes)]


def test_the_batches_before_a_bad_one_still_count(backend, tmp_path):
    def input_fn():
        numbers = tf.data.Dataset.range(100)
        return numbers.map(lambda n: (tf.gather(X[:56].reshape(7, 8, 3), n), Y[:8]))

    trainer = estimator(regression(), tmp_path, backend, dict(save_checkpoints_steps=3))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"7 is not in \[0, 7\)"):
        trainer.train(input_fn, steps=50)
    assert saved_steps(tmp_path) == [0, 3, 6]


def test_a_generator_is_not_read_far_ahead(tmp_path):
    asked, seen = itertools.count(), []

    def input_fn():
        made = ((X[:8], Y[:8]) for _ in asked)
        return tf.data.Dataset.from_generator(lambda: made, (tf.float32,) * 2, ([None, 3], [None]))

    class Stop(tf.train.SessionRunHook):
        def after_run(self, context, values):
            seen.append(next(asked))
            context.request_stop()

    estimator(regression(), tmp_path, "modern").train(input_fn, hooks=[Stop()])
    assert seen[0] < 20


def test_a_stack_is_bounded_in_bytes():
    spec = tf.TensorSpec([32, 64, 64, 3])
    assert stacks._stack_size(spec) == 2
    assert stacks._stack_size(tf.TensorSpec([None, 64, 64, 3])) == 1


def test_a_seeded_sampler_keeps_its_stream_through_a_ragged_batch():
    def forward(x, training):
        return tf.layers.dense(x + tf.random.shuffle(tf.range(3.0)), 1)[:, 0]

    train_on_both(
        regression(forward), lambda params: rows(20, repeat=False)(params).repeat(), steps=7
    )


def test_stock_hooks_act_at_their_steps_and_sleep_between(tmp_path):
    def story(backend):
        folder, logged, asked = tmp_path / backend, [], []

        def hooks():
            step = tf.identity(tf.train.get_global_step().read_value())
            loss = tf.get_default_graph().get_tensor_by_name("mse:0")
            return [
                tf.train.LoggingTensorHook(
                    {"loss": loss}, 40, formatter=lambda v: logged.append(v["loss"])
                ),
                tf.train.SummarySaverHook(
                    70, output_dir=str(folder / "own"), summary_op=tf.summary.scalar("s", step, [])
                ),
                tf.train.CheckpointSaverHook(str(folder), save_steps=90),
                tf.train.NanTensorHook(loss),
                tf.train.StopAtStepHook(last_step=200),
            ]

        trainer = estimator(regression(training_hooks=hooks), folder, backend)
        early = tf.estimator.experimental.make_early_stopping_hook(
            trainer, lambda: asked.append(1), None, 60
        )
        trainer.train(rows(), hooks=[early])
        return (
            logged,
            len(asked),
            saved_steps(folder),
            [step for step, _ in events(folder / "own")["s"]],
        )

    with mock.patch.object(
        GraphRun, "advance", autospec=True, side_effect=GraphRun.advance
    ) as calls:
        found = story("modern")
    assert calls.call_count < 70
    assert found[1:] == (4, [0, 90, 180, 200], [1, 71, 141])
    np.testing.assert_allclose(found[0], story("legacy")[0], 1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: tf.data.Dataset.from_tensor_slices(x).batch(2).prefetch(1),
        lambda x: tf.data.Dataset.from_tensor_slices((x, x[:, 0])).batch(2, drop_remainder=True),
        lambda x: tf.data.Dataset.from_tensors(x),
        lambda x: tf.data.Dataset.from_tensor_slices(x).map(lambda row: row + 0).batch(2),
    ],
)
@pytest.mark.parametrize("reuse", [True, False])
def test_repeated_predict_calls_input_fn_once_each_time(make, reuse, tmp_path):
    trainer = estimator(regression(), tmp_path, "modern", jit=False, reuse_model=reuse)
    trainer.train(rows(), steps=2)
    questions = [X[:4], X[4:8], X[8:12], X[12:18], X[18:24]]
    waiting = iter(questions)
    for question in questions:
        found = [p["guess"] for p in trainer.predict(lambda: make(next(waiting)))]
        np.testing.assert_allclose(found, question @ variables(tmp_path)["w"], 1e-5)


def test_scalars_that_come_faster_than_they_are_written_all_reach_the_file(tmp_path):
    config = dict(save_summary_steps=1, log_step_count_steps=None)
    estimator(regression(), tmp_path, "modern", config).train(rows(), steps=40)
    assert [step for step, _ in events(tmp_path)["loss"]] == list(range(1, 41))
