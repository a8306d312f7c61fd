"""Estimator's behaviour. Most tests run on both backends, so Google's code vouches for them."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    Spec,
    X,
    Y,
    batches,
    descend,
    descend_in_numpy,
    estimator,
    events,
    regression,
    rows,
    saved_steps,
    train_on_both,
    variables,
)

import tpu_compat

pytestmark = pytest.mark.xla


def test_steps_add_max_steps_is_absolute_and_input_restarts(backend, tmp_path):
    trainer = estimator(regression(), tmp_path, backend)
    assert trainer.train(rows(), steps=3) is trainer
    trainer.train(rows(), steps=2).train(rows(), max_steps=6)
    trainer.train(lambda: pytest.fail("input_fn was called"), max_steps=6)
    expected, _ = descend_in_numpy(batches(3) + batches(2) + batches(1))
    assert trainer.get_variable_value("global_step") == 6
    np.testing.assert_allclose(trainer.get_variable_value("w"), expected, 1e-5)


@pytest.mark.parametrize("length", [dict(steps=1, max_steps=1), dict(steps=0), dict(max_steps=-1)])
def test_bad_lengths(backend, tmp_path, length):
    with pytest.raises(ValueError, match="steps"):
        estimator(regression(), tmp_path, backend).train(rows(), **length)


def test_the_value_of_the_global_step_stops_training(backend, tmp_path):
    def twice(loss):
        return tf.group(descend(loss), tf.train.get_global_step().assign_add(1))

    estimator(regression(train_op=twice), tmp_path, backend).train(rows(), steps=5)
    assert variables(tmp_path)["global_step"] == 6
    np.testing.assert_allclose(variables(tmp_path)["w"], descend_in_numpy(batches(3))[0], 1e-5)


def test_end_of_input_with_a_ragged_last_batch(backend, tmp_path):
    def unordered_increment(loss):
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        return tf.group(update, tf.train.get_global_step().assign_add(1))

    trainer = estimator(regression(train_op=unordered_increment), tmp_path, backend)
    trainer.train(rows(21, repeat=False), steps=100)
    assert saved_steps(tmp_path) == [0, 3]
    expected, _ = descend_in_numpy([*batches(2), np.arange(16, 21)])
    np.testing.assert_allclose(variables(tmp_path)["w"], expected, 1e-5)


def test_empty_input_leaves_step_zero(backend, tmp_path):
    trainer = estimator(regression(), tmp_path, backend).train(rows(0, repeat=False))
    assert saved_steps(tmp_path) == [0]
    assert trainer.evaluate(rows(0, repeat=False))["loss"] == 0


def test_unused_input_cannot_end_training(backend, tmp_path):
    def model_fn(features, labels, mode):
        loss = tf.square(tf.get_variable("w", initializer=1.0))
        return Spec(mode, loss=loss, train_op=descend(loss))

    estimator(model_fn, tmp_path, backend).train(rows(8, repeat=False), steps=5)
    np.testing.assert_allclose(variables(tmp_path)["w"], 0.8**5, 1e-6)


def test_checkpoint_cadence_pruning_and_files(backend, tmp_path):
    config = dict(save_checkpoints_steps=3, keep_checkpoint_max=4)
    trainer = estimator(regression(), tmp_path, backend, config).train(rows(), steps=7)
    assert saved_steps(tmp_path) == [0, 3, 6, 7]
    trainer.train(rows(), steps=4)
    assert saved_steps(tmp_path) == [6, 7, 10, 11]
    names = {path.name for path in tmp_path.iterdir() if not path.name.startswith("events")}
    parts = ("index", "meta", "data-00000-of-00001")
    kept = {f"model.ckpt-{step}.{part}" for step in (6, 7, 10, 11) for part in parts}
    assert names == {"checkpoint", "graph.pbtxt", *kept}
    assert (
        (tmp_path / "checkpoint").read_text().startswith('model_checkpoint_path: "model.ckpt-11"')
    )


def test_no_cadence_saves_nothing(backend, tmp_path):
    config = dict(save_checkpoints_steps=None, save_checkpoints_secs=None)
    assert (
        not estimator(regression(), tmp_path, backend, config)
        .train(rows(), steps=2)
        .latest_checkpoint()
    )


@pytest.mark.parametrize("own_summary", [False, True])
def test_train_events(backend, tmp_path, own_summary):
    def train_op(loss):
        if own_summary:
            tf.summary.scalar("doubled", 2 * loss)
        # Google's hooks read the step while it is being raised, and under load log a step early.
        read = tf.get_collection("global_step_read_op_cache") if backend == "legacy" else []
        with tf.control_dependencies(read):
            return descend(loss)

    config = dict(save_summary_steps=3, log_step_count_steps=2)
    estimator(regression(train_op=train_op), tmp_path, backend, config).train(rows(), steps=9)
    found, losses = events(tmp_path), descend_in_numpy(batches(9))[1]
    expected = np.array([(step, losses[step - 1]) for step in (1, 4, 7)])
    np.testing.assert_allclose(found["loss"], expected, 1e-5)
    assert [step for step, _ in found["global_step/sec"]] == [3, 5, 7, 9]
    if own_summary:
        np.testing.assert_allclose(found["doubled"], expected * [1, 2], 1e-5)


def test_evaluate(backend, tmp_path):
    trainer = estimator(regression(), tmp_path, backend).train(rows(), steps=2)
    scores = trainer.evaluate(rows(10, batch=4, repeat=False), steps=50, name="dev")
    errors = (X[:10] @ trainer.get_variable_value("w") - Y[:10]) ** 2
    unweighted = np.mean([errors[:4].mean(), errors[4:8].mean(), errors[8:].mean()])
    np.testing.assert_allclose([scores["loss"], scores["mean"]], [unweighted, Y[:10].mean()], 1e-5)
    assert (scores["loss"].dtype, scores["global_step"].dtype) == (np.float32, np.int64)
    assert set(events(tmp_path / "eval_dev")) == {"loss", "mean", "checkpoint_path"}
    first = trainer.evaluate(rows(), steps=1, checkpoint_path=str(tmp_path / "model.ckpt-0"))
    np.testing.assert_allclose(
        [first["loss"], first["global_step"]], [np.mean(Y[:8] ** 2), 0], 1e-5
    )
    with pytest.raises(ValueError):
        trainer.evaluate(rows(), steps=1, checkpoint_path=str(tmp_path / "model.ckpt-77"))


def test_predict(backend, tmp_path):
    trainer = estimator(regression(), tmp_path, backend)
    assert next(trainer.predict(rows()))["guess"] == 0
    w = trainer.train(rows(), steps=2).get_variable_value("w")
    found = list(trainer.predict(rows(11, repeat=False), predict_keys=["guess", "unknown"]))
    np.testing.assert_allclose([each["guess"] for each in found], X[:11] @ w, 1e-5)
    whole = trainer.predict(rows(11, repeat=False), yield_single_examples=False)
    assert [len(batch["guess"]) for batch in whole] == [8, 3]
    lazy = trainer.predict(rows(), predict_keys=["unknown"])
    with pytest.raises(ValueError, match="at least one output"):
        next(lazy)


def test_nan_loss_ends_training_without_a_closing_checkpoint(backend, tmp_path):
    def forward(x, training):
        poison = tf.where(tf.train.get_global_step() >= 4, np.nan, 1.0)
        return poison * tf.linalg.matvec(x, tf.get_variable("w", [3]))

    trainer = estimator(regression(forward), tmp_path, backend, dict(save_checkpoints_steps=3))
    with pytest.raises(tf.train.NanLossDuringTrainingError):
        trainer.train(rows(), steps=20)
    assert saved_steps(tmp_path) == [0, 3]


def test_where_initial_values_come_from(backend, tmp_path):
    def weights_of(name, steps):
        return estimator(regression(), tmp_path / name, backend).train(rows(), steps=steps)

    def forward(x, training):
        w = tf.get_variable("w", [3])
        tf.train.init_from_checkpoint(pretrained.model_dir, {"w": "w"})
        return tf.linalg.matvec(x, w)

    pretrained, warm = weights_of("pretrained", 1), weights_of("warm", 2)
    for name, source, start in (("a", pretrained, None), ("b", warm, warm.model_dir)):
        estimator(regression(forward), tmp_path / name, backend, warm_start_from=start).train(
            rows(), steps=1
        )
        found = variables(tmp_path / name / "model.ckpt-0")
        np.testing.assert_array_equal(found["w"], source.get_variable_value("w"))


def test_init_fn_runs_only_when_nothing_is_restored(backend, tmp_path):
    calls = []

    def scaffold():
        w = tf.trainable_variables()[0]
        return tf.train.Scaffold(
            init_fn=lambda _, session: calls.append(w.load([1, 1, 1], session))
        )

    trainer = estimator(regression(scaffold=scaffold), tmp_path, backend)
    trainer.train(rows(), steps=1).train(rows(), steps=1)
    assert len(calls) == 1
    np.testing.assert_array_equal(variables(tmp_path / "model.ckpt-0")["w"], [1, 1, 1])


def test_a_variable_missing_from_the_checkpoint(backend, tmp_path):
    estimator(regression(), tmp_path, backend).train(rows(), steps=1)
    wider = regression(lambda x, _: tf.linalg.matvec(x, tf.get_variable("other", [3])))
    with pytest.raises(tf.errors.NotFoundError, match="other"):
        estimator(wider, tmp_path, backend).train(rows(), steps=1)


def test_a_variable_of_another_shape_in_the_checkpoint(backend, tmp_path):
    estimator(regression(), tmp_path, backend).train(rows(), steps=1)
    narrower = regression(lambda x, _: tf.reduce_sum(x * tf.get_variable("w", [1]), 1))
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match="shape"):
        estimator(narrower, tmp_path, backend).train(rows(), steps=1)


def test_tpu_estimator_on_cpu(backend, tmp_path):
    seen = []

    def model_fn(features, labels, mode, params):
        seen.append(params)
        spec = regression()(features, labels, mode, params)
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode,
            loss=spec.loss,
            train_op=spec.train_op,
            eval_metrics=(lambda y: {"mean": tf.metrics.mean(y)}, [labels]),
        )

    config = tf.estimator.tpu.RunConfig(model_dir=str(tmp_path), log_step_count_steps=2)
    trainer = tpu_compat.TPUEstimator(
        model_fn,
        config=config,
        use_tpu=False,
        train_batch_size=8,
        eval_batch_size=4,
        backend=backend,
    )
    scores = trainer.train(rows(), steps=5).evaluate(rows(), steps=3)
    assert seen == [dict(batch_size=8, use_tpu=False), dict(batch_size=4, use_tpu=False)]
    np.testing.assert_allclose([scores["mean"], scores["global_step"]], [Y[:12].mean(), 5], 1e-5)
    assert "examples/sec" in events(tmp_path)


def test_a_step_count_may_be_a_float():
    assert train_on_both(regression(), steps=7 / 2)["global_step"] == 4


def test_a_stock_hook_may_count_in_floats_too(tmp_path):
    hooks = [tf.train.StopAtStepHook(last_step=15 / 2), tf.train.StepCounterHook(7 / 2)]
    trained = estimator(regression(), tmp_path, "modern").train(rows(), hooks=hooks)
    assert trained.get_variable_value("global_step") == 8
