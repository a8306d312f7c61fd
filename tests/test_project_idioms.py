"""Habits of real projects that need something of the backends."""

import os
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from support import (
    Spec,
    X,
    batches,
    command,
    descend,
    descend_in_numpy,
    estimator,
    events,
    regression,
    rows,
    saved_steps,
    two_cpus,
    variables,
    write,
)
from test_replicas import on_cores, summed

import tpu_compat
from tpu_compat.checkpoints import state
from tpu_compat.cli.main import main
from tpu_compat.errors import CheckpointError, DeviceError

START = np.float32([1, 2, 3])


class Copies(tf.train.SessionRunHook):
    """Fills a working copy from the saved variable, and writes it back at the end."""

    def __init__(self, saved, working):
        self.fill, self.keep = working.assign(saved), saved.assign(working)
        self.result = saved

    def after_create_session(self, session, coord):
        session.run(self.fill)

    def end(self, session):
        session.run(self.keep)
        self.result = session.run(self.result)


@pytest.mark.parametrize("backend, replicas", [("legacy", 1), ("modern", 1), ("modern", 2)])
def test_a_hook_fills_a_variable_that_is_in_no_collection(backend, replicas, tmp_path):
    hooks = []

    def model_fn(features, labels, mode):
        working = tf.get_variable("working", [3], collections=[])
        hooks.append(Copies(tf.get_variable("saved", initializer=START), working))
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(features, working) - labels))
        return Spec(mode, loss=loss, train_op=descend(loss), training_hooks=hooks[-1:])

    config = dict(train_distribute=two_cpus()) if replicas > 1 else None
    estimator(model_fn, tmp_path, backend, config).train(rows(), steps=3)
    expected, _ = descend_in_numpy(batches(3, 8 * replicas), START)
    np.testing.assert_allclose(hooks[-1].result, expected, rtol=1e-5)


@pytest.mark.parametrize("replicas", [1, 2])
def test_soft_placement_trains_without_the_gpus_that_are_named(replicas, tmp_path):
    def forward(x, training):
        w = tf.get_variable("w", initializer=tf.zeros([3]))

        def one_row(row):
            with tf.device("/gpu:7"):
                return tf.reduce_sum(row * w)

        return tf.map_fn(one_row, x)

    def train(soft):
        gpus = [f"/gpu:{6 + index}" for index in range(replicas)]
        config = dict(
            train_distribute=tf.distribute.MirroredStrategy(gpus),
            session_config=tf.ConfigProto(allow_soft_placement=soft),
        )
        estimator(regression(forward), tmp_path, "modern", config).train(rows(), steps=3)

    tf.config.set_soft_device_placement(True)  # the default of a process that began eagerly
    with pytest.raises(DeviceError, match="GPU:6.*allow_soft_placement"):
        train(soft=False)
    train(soft=True)
    expected, _ = descend_in_numpy(batches(3, 8 * replicas))
    np.testing.assert_allclose(variables(tmp_path)["w"], expected, rtol=1e-5)


def test_a_summary_in_a_cond_is_written_when_its_branch_is_taken(backend, tmp_path):
    def forward(x, training):
        w = tf.get_variable("w", initializer=tf.zeros([3]))
        first = tf.reduce_all(tf.equal(x, X[:8]))

        def noting(name):
            tf.summary.scalar(name, x[0, 0])
            return tf.linalg.matvec(x, w)

        def nested():
            return tf.cond(first, lambda: noting("never"), lambda: noting("later"))

        return tf.cond(first, lambda: noting("first"), nested)

    config = dict(save_summary_steps=1)
    estimator(regression(forward), tmp_path, backend, config).train(rows(), steps=3)
    found = {tag: [x for _, x in each] for tag, each in events(tmp_path).items() if "cond" in tag}
    assert found == {"cond/first": [X[0, 0]], "cond/cond/later": [X[8, 0], X[16, 0]]}
    np.testing.assert_allclose(variables(tmp_path)["w"], descend_in_numpy(batches(3))[0], rtol=1e-5)


def test_the_empty_tpu_name_means_this_machine_to_tf1_code(load, monkeypatch):
    monkeypatch.delenv("TPU_NAME", raising=False)
    module = load(
        """
        import tensorflow.compat.v1 as tf
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver("", zone=None, project=None)
        config = tf.estimator.tpu.RunConfig(cluster=resolver)
        """
    )
    assert module.config.master == "" and not module.config.cluster_spec


def test_one_core_for_each_replica_is_plain_replication(backend, tmp_path):
    def model_fn(features, labels, mode, params):
        assignment = params["context"].device_assignment
        assert [assignment.tpu_ordinal(replica) for replica in range(2)] == [0, 1]
        return regression(train_op=summed)(features, labels, mode, params)

    on_cores(model_fn, tmp_path, backend, num_cores_per_replica=1).train(rows(), steps=2)
    np.testing.assert_allclose(variables(tmp_path)["w"], descend_in_numpy(batches(2))[0], rtol=1e-5)


@pytest.mark.parametrize("cores, status", [("1", 0), ("flag", 0), ("2", 1)])
def test_check_refuses_only_several_cores_for_a_replica(cores, status, tmp_path):
    text = f"import tensorflow as tf\ntf.contrib.tpu.TPUConfig(num_cores_per_replica={cores})"
    assert main(["check", str(write(tmp_path / "model.py", text))]) == status


def single_file(folder, sharded=False):
    (folder / "old").mkdir()
    with tf.Graph().as_default(), tf.Session() as session:
        tf.get_variable("w", initializer=START)
        tf.train.create_global_step()
        session.run(tf.global_variables_initializer())
        saver = tf.train.Saver(write_version=1, sharded=sharded)
        return saver.save(session, str(folder / "old" / "net.ckpt"))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_single_file_checkpoint_is_read(backend, sharded, tmp_path):
    path = single_file(tmp_path, sharded)
    fresh = estimator(regression(), tmp_path / "new", backend)
    guesses = [row["guess"] for row in fresh.predict(rows(8, repeat=False), checkpoint_path=path)]
    np.testing.assert_allclose(guesses, X[:8] @ START, rtol=1e-5)
    expected, losses = descend_in_numpy(batches(1), START)
    assert fresh.evaluate(rows(), 1, checkpoint_path=path)["loss"] == pytest.approx(losses[0])
    estimator(regression(), tmp_path / "new", backend, warm_start_from=path).train(rows(), steps=1)
    estimator(regression(), tmp_path / "old", backend).train(rows(), steps=1)
    for folder in ("new", "old"):
        np.testing.assert_allclose(variables(tmp_path / folder)["w"], expected, rtol=1e-5)


def test_a_single_file_checkpoint_is_found_converted_and_compared(tmp_path):
    path = single_file(tmp_path)
    os.remove(tmp_path / "old" / "checkpoint")
    assert state.locate(tmp_path / "old") == state.locate(path + ".meta") == path
    task = tpu_compat.Task.from_model_fn(regression(), rows(), batch_size=8)
    model = tpu_compat.to_keras(task, checkpoint=path)
    np.testing.assert_allclose(model(X[:8])["guess"], X[:8] @ START, rtol=1e-5)
    model.set_weights([0 * START])
    tpu_compat.load_tf1_weights(model, path)
    np.testing.assert_array_equal(model.get_weights(), [START])
    tpu_compat.assert_parity(task, steps=1, checkpoint=path)
    os.truncate(path, 40)
    with pytest.raises(CheckpointError, match="whole single-file"):
        state.locate(path)


def test_a_saver_of_single_files_is_obeyed(tmp_path):
    def scaffold():
        return tf.train.Scaffold(saver=tf.train.Saver(write_version=1, max_to_keep=2))

    trainer = estimator(
        regression(scaffold=scaffold), tmp_path, "modern", dict(save_checkpoints_steps=1)
    )
    trainer.train(rows(), steps=3)
    assert saved_steps(tmp_path) == [2, 3] and not (tmp_path / "model.ckpt-1").exists()
    np.testing.assert_allclose(variables(tmp_path)["w"], descend_in_numpy(batches(3))[0], rtol=1e-5)


@pytest.mark.parametrize("as_frame", [True, False])
def test_text_columns_of_current_pandas_are_fed(as_frame, backend, tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"word": ["a", "é"], "count": [1, 2]}, index=["x", "y"])
    if as_frame:
        input_fn = tf.estimator.inputs.pandas_input_fn(frame.convert_dtypes(), shuffle=False)
    else:
        arrays = {name: column.values for name, column in frame.items()}
        input_fn = tf.estimator.inputs.numpy_input_fn(arrays, shuffle=False)
    echo = estimator(lambda features, mode: Spec(mode, features), tmp_path, backend)
    assert list(echo.predict(input_fn)) == [
        {"word": b"a", "count": 1},
        {"word": "é".encode(), "count": 2},
    ]


def test_every_way_to_spell_compat_has_the_estimator():
    for outer in (tf, tf2, tf2.compat.v1, tf.compat.v2):
        assert outer.compat.v1.estimator.Estimator is tf.estimator.Estimator
        assert outer.compat.v2.estimator.Estimator is tf2.estimator.Estimator


def test_only_the_chief_runs_the_chiefs_hooks(tmp_path, capsys):
    chiefs, everyones = (
        mock.Mock(tf.train.SessionRunHook, wraps=tf.train.SessionRunHook()) for _ in "12"
    )
    model_fn = regression(training_chief_hooks=lambda: [chiefs], training_hooks=lambda: [everyones])
    with mock.patch.object(tf.estimator.RunConfig, "is_chief", False):
        estimator(model_fn, tmp_path, "modern").train(rows(), steps=1)
    assert everyones.after_run.called and not chiefs.mock_calls
    assert "saves nothing" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "role, config, arguments, phrase",
    [
        ("ps", {}, {}, "Please use tf.estimator.train_and_evaluate"),
        ("evaluator", {}, {}, "Train has been called wrong configuration"),
        ("worker", {}, dict(steps=0), "Must specify steps > 0"),
        ("worker", {}, dict(steps=1, max_steps=1), "Can not provide both steps and max_steps"),
        (
            "worker",
            dict(save_checkpoints_secs=None),
            dict(saving_listeners=[tf.train.CheckpointSaverListener()]),
            "CheckpointSaverHook to use saving_listeners",
        ),
    ],
)
def test_a_wrong_train_call_is_refused_in_estimators_words(
    role, config, arguments, phrase, backend, tmp_path
):
    trainer = estimator(regression(), tmp_path, backend, config)
    with mock.patch.object(tf.estimator.RunConfig, "task_type", role):
        with pytest.raises(ValueError, match=phrase):
            trainer.train(rows(8, repeat=False), **arguments)


@pytest.mark.parametrize(
    "evidence, is_tf2", [("tf.placeholder", False), ("tf.data.AUTOTUNE", True)]
)
def test_a_library_for_both_releases_takes_the_scripts_branch(tmp_path, evidence, is_tf2):
    write(tmp_path / "both.py", "from tensorflow.python import tf2\nIS_TF2 = tf2.enabled()\n")
    text = f"import tensorflow as tf, both\n{evidence}\nprint(both.IS_TF2)\n"
    assert command("run", write(tmp_path / "train.py", text)).stdout == f"{is_tf2}\n"


def test_an_old_library_is_shown_the_signatures_of_1_15(load):
    """TensorFlow Probability 0.7 compares them with its own. These are what 1.15.5 prints."""
    specs = load(
        """\
        import tensorflow as tf
        from tensorflow.python.util.tf_inspect import getfullargspec
        tf.placeholder
        shape, zeros = getfullargspec(tf.compat.v2.shape), getfullargspec(tf.zeros)
        """
    )
    assert specs.shape[0::3] == (["input", "out_type", "name"], (tf.int32, None), {})
    assert specs.zeros[0::3] == (["shape", "dtype", "name"], (tf.float32, None), {})


def test_a_variables_reference_is_read_anew_and_assigned_to():
    with tf.Graph().as_default(), tf.Session() as session:
        count = tf.get_variable("count", initializer=1.0)
        with tf.control_dependencies([tf.assign_add(count._ref(), 2.0)]):
            after = tf.identity(count._ref())
        session.run(count.initializer)
        assert session.run(after) == 3
