"""The rest of Estimator's surface. Google's code, on legacy, says what modern must do."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from support import (
    X,
    Y,
    assert_same,
    descend,
    estimator,
    events,
    regression,
    rows,
    saved_steps,
    train_on_both,
    variables,
)

import tpu_compat
from tpu_compat import options, scopes
from tpu_compat.tf1.names import lookup


class Diary(tf.train.SessionRunHook, tf.train.CheckpointSaverListener):
    def __init__(self, name, lines):
        self.note = lambda *what: lines.append((name, *what))

    def begin(self):
        self.note("begin")

    def after_create_session(self, session, coord):
        self.note("created", int(session.run("global_step/Read/ReadVariableOp:0")))

    def before_run(self, context):
        self.note("before")
        return tf.train.SessionRunArgs({"loss": "mse:0", "step": tf.train.get_global_step()})

    def after_run(self, context, values):
        self.note("after", round(float(values.results["loss"]), 4), int(values.results["step"]))

    def before_save(self, session, step):
        self.note("saving", int(step))

    def after_save(self, session, step):
        self.note("saved", int(step))

    def end(self, session, *step):
        self.note("end", *map(int, step))


def test_hooks_and_listeners_see_the_same_story(tmp_path):
    stories = {}
    for backend in options.BACKENDS:
        lines = stories[backend] = []
        model_fn = regression(
            training_hooks=lambda lines=lines: [Diary("spec", lines)],
            training_chief_hooks=lambda lines=lines: [Diary("chief", lines)],
        )
        trainer = estimator(model_fn, tmp_path / backend, backend, dict(save_checkpoints_steps=2))
        trainer.train(
            rows(24, repeat=False),
            [Diary("given", lines)],
            saving_listeners=[Diary("listener", lines)],
        )
        trainer.evaluate(rows(), 2, [Diary("eval", lines)])
    assert stories["modern"] == stories["legacy"] and len(stories["legacy"]) > 40


def test_feeds_stop_requests_and_early_stopping(backend, tmp_path):
    def train_op(loss):
        return descend(loss * tf.placeholder(tf.float32, [], "scale"))

    class StopAtThree(tf.train.SessionRunHook):
        def after_run(self, context, values):
            if context.session.run(tf.train.get_global_step()) == 3:
                context.request_stop()

    trainer = estimator(regression(train_op=train_op), tmp_path, backend)
    feed = tf.train.FeedFnHook(lambda: {"scale:0": 0.0})
    trainer.train(rows(), [feed, StopAtThree()])
    assert (saved_steps(tmp_path), variables(tmp_path)["w"].any()) == ([0, 3], False)
    trainer = estimator(regression(train_op=train_op), tmp_path / "early", backend)
    early = tf.estimator.experimental.make_early_stopping_hook(trainer, lambda: True, None, 2)
    assert trainer.train(rows(), [feed, early], steps=50).get_variable_value("global_step") == 1


def _partitioned(x, training):
    def doubled(getter, *args, **kwargs):
        return 2 * tf.convert_to_tensor(getter(*args, **kwargs))

    with tf.variable_scope(
        "parts", partitioner=tf.fixed_size_partitioner(2), custom_getter=doubled
    ):
        return tf.linalg.matvec(x, tf.get_variable("w", [3]))


def _sparse_ragged_and_python(x, training):
    ragged = tf.ragged.boolean_mask(x, x > 0)
    squares = tf.reshape(tf.py_func(np.square, [x], tf.float32), [-1, 3])
    product = tf.sparse.sparse_dense_matmul(
        tf.sparse.from_dense(squares), tf.get_variable("w", [3, 1])
    )
    return 0.1 * product[:, 0] + tf.reduce_sum(ragged, 1) * tf.get_variable("b", [])


def _control_flow(x, training):
    w = tf.get_variable("w", [3])
    total = tf.scan(lambda sum_, row: 0.5 * sum_ + row * w, x)
    return tf.cond(
        tf.train.get_global_step() < 2,
        lambda: total[:, 0],
        lambda: tf.map_fn(tf.reduce_mean, total),
    )


@pytest.mark.parametrize("forward", [_partitioned, _sparse_ragged_and_python, _control_flow])
def test_model_idioms_with_moving_averages(forward):
    def train_op(loss):
        averages = tf.train.ExponentialMovingAverage(0.5, tf.train.get_global_step())
        return tf.group(descend(loss), averages.apply([loss, *tf.trainable_variables()]))

    train_on_both(regression(forward, train_op))


INPUTS = {
    "constants": lambda: (tf.constant(X), tf.constant(Y)),
    "one-shot iterator": lambda: rows(20, repeat=False)({}).make_one_shot_iterator().get_next(),
    "queue": tf.estimator.inputs.numpy_input_fn(X[:20], Y[:20], 8, shuffle=False),
    "generator": lambda: tf.data.Dataset.from_generator(
        lambda: zip(X[:20], Y), (tf.float32,) * 2, ([3], [])
    ).batch(8),
    "shuffled": lambda: rows(batch=1)({}).unbatch().shuffle(30).batch(8),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_kinds_of_input(kind):
    assert train_on_both(regression(), INPUTS[kind])["global_step"] == (
        6 if kind in ("constants", "shuffled") else 3
    )


def test_sparse_and_ragged_features_and_a_table_shared_with_the_input():
    def input_fn():
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0]), 0.0
        )
        words = (
            tf.data.Dataset.from_tensor_slices(["a b", "b", "c a a"])
            .repeat()
            .map(lambda s: table.lookup(tf.strings.split([s]).values))
        )
        return words.ragged_batch(2).map(
            lambda r: ({"ragged": r, "sparse": r.to_sparse()}, [1.0, 0.0])
        )

    def forward(x, training):
        return tf.get_variable("w", []) * tf.reduce_mean(
            x["ragged"], 1
        ) + 0.1 * tf.sparse.reduce_sum(x["sparse"], 1)

    train_on_both(regression(forward), input_fn)


@pytest.mark.slow
def test_a_canned_estimator_under_train_and_evaluate_with_an_exporter(tmp_path):
    columns = tf.feature_column
    words = columns.categorical_column_with_vocabulary_list("word", ["a", "b"])
    features = [columns.numeric_column("x", 3), columns.embedding_column(words, 2)]
    serving = tf.estimator.export.build_parsing_serving_input_receiver_fn(
        columns.make_parse_example_spec(features)
    )

    def input_fn():
        return rows()({}).map(
            lambda x, y: (
                {"x": x, "word": tf.gather(["a", "b"], tf.cast(y > 0, tf.int32))},
                tf.cast(y > 0, tf.int32),
            )
        )

    found = {}
    for backend in options.BACKENDS:
        options.process_defaults["backend"] = backend
        config = tf.estimator.RunConfig(
            str(tmp_path / backend), tf_random_seed=1, save_checkpoints_steps=3
        )
        canned = tf.estimator.DNNLinearCombinedClassifier(
            None,
            [words],
            dnn_feature_columns=features,
            dnn_hidden_units=[4],
            dnn_dropout=0.2,
            config=config,
        )
        exporter = tf.estimator.FinalExporter("final", serving)
        scores, [exported] = tf.estimator.train_and_evaluate(
            canned,
            tf.estimator.TrainSpec(input_fn, 5),
            tf.estimator.EvalSpec(input_fn, 2, exporters=exporter, throttle_secs=0),
        )
        with scopes.building(tf.Graph()), tf.Session() as session:
            signatures = sorted(tf.saved_model.load(session, ["serve"], exported).signature_def)
        found[backend] = (
            scores,
            variables(tmp_path / backend),
            signatures,
            sorted(events(tmp_path / backend)),
        )
    assert found["modern"][2:] == found["legacy"][2:]
    for ours, theirs in zip(found["modern"][:2], found["legacy"]):
        assert_same(ours, theirs)


def test_a_host_call_writes_contrib_summaries(backend, tmp_path):
    summary = lookup.load("tensorflow.contrib.summary")

    def host_call(step, loss):
        with summary.create_file_writer(str(tmp_path / "host")).as_default():
            summary.scalar("unasked", loss[0], step=step[0])
            with summary.record_summaries_every_n_global_steps(2, step[0]):
                summary.scalar("loss", loss[0], step=step[0])
                return summary.all_summary_ops()

    def model_fn(features, labels, mode, params):
        sent = [tf.reshape(tf.train.get_global_step(), [1])]
        spec = regression()(features, labels, mode, params)
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode,
            loss=spec.loss,
            train_op=spec.train_op,
            host_call=(host_call, [*sent, spec.loss[None]]),
        )

    config = tf.estimator.tpu.RunConfig(model_dir=str(tmp_path))
    tpu_compat.TPUEstimator(
        model_fn, config=config, use_tpu=False, train_batch_size=8, backend=backend
    ).train(rows(), steps=5)
    assert {tag: [step for step, _ in each] for tag, each in events(tmp_path / "host").items()} == {
        "loss": [0, 2, 4]
    }


def test_a_transient_error_goes_back_to_the_last_checkpoint(backend, tmp_path):
    class Flaky(tf.train.SessionRunHook):
        runs = created = 0

        def after_create_session(self, session, coord):
            self.created += 1

        def before_run(self, context):
            self.runs += 1
            if self.runs == 4:
                raise tf.errors.UnavailableError(None, None, "planted")

    hook = Flaky()
    estimator(regression(), tmp_path, backend, dict(save_checkpoints_steps=2)).train(
        rows(), [hook], steps=5
    )
    assert (hook.created, hook.runs, saved_steps(tmp_path)[-1]) == (2, 7, 5)


def test_reuse_model_keeps_the_model_until_the_checkpoint_changes(tmp_path):
    built = []

    def model_fn(features, labels, mode, params):
        built.append(mode)
        return regression()(features, labels, mode, params)

    def guess(row):
        return next(trainer.predict(lambda: tf.data.Dataset.from_tensors(X[row : row + 1])))[
            "guess"
        ]

    trainer = estimator(model_fn, tmp_path, "modern", reuse_model=True)
    for _ in range(2):
        w = trainer.train(rows(), steps=1).get_variable_value("w")
        np.testing.assert_allclose([guess(row) for row in range(3)], X[:3] @ w, 1e-5)
    assert built == ["train", "infer"] * 2
    assert len(list(trainer.predict(rows(5, repeat=False)))) == 5  # another shape: built anew


def test_a_profiler_hook_is_refused_by_name(tmp_path):
    model_fn = regression(training_hooks=lambda: [tf.train.ProfilerHook(1, None, str(tmp_path))])
    with pytest.raises(tpu_compat.UnsupportedError, match="ProfilerHook"):
        estimator(model_fn, tmp_path, "modern").train(rows(), steps=1)
